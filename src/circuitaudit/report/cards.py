"""A claim's scorecard as plain text."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import pandas as pd

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.report.cells import Grid, estimate_in, shown, text
from circuitaudit.report.findings import dissociation_findings, findings
from circuitaudit.storage.tables import Tables
from circuitaudit.wording import CRITERIA, counted, number

THRESHOLDS = {
    "I1": "necessity",
    "random": "random",
    "I2": "sufficiency",
    "I3": "specificity",
    "I5": "method_spread",
}
Limits = dict[str, float]


@dataclass(frozen=True)
class Card:
    claim: str
    about: str
    summary: str
    cautions: list[str]
    verdicts: Grid
    methods: Grid
    cross_entropy: Grid
    contexts: Grid
    matches: Grid
    findings: list[str]
    provenance: list[str]


def card(tables: Tables, name: str) -> Card:
    claim, scorecard = tables.of(name, "claims").iloc[0], tables.of(name, "scorecard")
    estimates, methods = Estimates(tables.of(name, "estimates")), claim["methods"].split()
    limits = {criterion: tables.study["thresholds"][name] for criterion, name in THRESHOLDS.items()}
    size = counted(len(claim["circuit"].split()), "edge" if claim["is_edges"] else "node")
    about = (
        f"{size}{' (proposed)' if claim['proposed'] else ''} in {claim['model']}, on "
        f"{counted(claim['prompts'], 'prompt')} of {claim['task']}. The {claim['metric']} is "
        f"{shown(estimates.get('baseline'))}, and {shown(estimates.get('counterfactual'))} on the "
        "counterfactuals."
    )
    return Card(
        name,
        about,
        scorecard["summary"].iloc[0],
        scorecard["cautions"].iloc[0].splitlines(),
        _verdicts(scorecard, limits),
        _methods(tables.of(name, "method_verdicts"), estimates, methods, limits),
        cross_entropy_grid(tables, name),
        _contexts(tables.of(name, "contexts"), estimates, methods[0], limits),
        _matches(tables.of(name, "matches")),
        [*findings(estimates, methods[0]), *dissociation_findings(tables.of(name, "dissociation"))],
        list(_provenance(claim)),
    )


def _verdicts(scorecard: pd.DataFrame, limits: Limits) -> Grid:
    rows = []
    for row in scorecard.to_dict("records"):
        estimate = estimate_in(row)
        value = "" if estimate.is_missing else shown(estimate, limits.get(row["criterion"]))
        if value and row["criterion"] in ("I4", "I5"):
            value = (
                f"{estimate.value:.0f} of 3 axes" if row["criterion"] == "I4" else f"spread {value}"
            )
        remarks = [text(row["band"]), "not decisive" if row["decisive"] is False else ""]
        verdict = f"{row['verdict']} ({', '.join(filter(None, remarks))})".removesuffix(" ()")
        criterion = f"{row['criterion']} {CRITERIA[row['criterion']]}"
        rows.append([criterion, verdict, value, row["method"], row["reason"]])
    return Grid(["Criterion", "Verdict", "Estimate [95%]", "Method", "Why"], rows)


def _methods(
    verdicts: pd.DataFrame, estimates: Estimates, methods: list[str], limits: Limits
) -> Grid:
    rows = []
    for method in methods:
        i1, i2, i3 = (
            f"{row['verdict']}: {shown(estimate_in(row), limits[row['criterion']])}".removesuffix(
                ": n/a"
            )
            for row in verdicts[verdicts["method"] == method].to_dict("records")
        )
        random = shown(estimates.get("random_necessity", method), limits["random"])
        empty = shown(estimates.get("empty_sufficiency", method), limits["I2"])
        frozen = estimates.get("necessity_frozen_norm", method)
        rows.append(
            [method, i1, random, "diverged" if frozen.is_missing else shown(frozen), i2, empty, i3]
        )
    header = ["Method", "I1 necessity", "Random", "Frozen norms", "I2 R", "Empty R", "I3 ratio"]
    return Grid(header, rows)


def cross_entropy_grid(tables: Tables, name: str) -> Grid:
    estimates, rows = Estimates(tables.of(name, "estimates")), []
    for row in tables.of(name, "cross_entropy").to_dict("records"):
        method, scope = row["method"], row["scope"]
        deltas = [
            f"{shown(estimates.get(quantity, method, scope))} {row[band]}"
            if text(row[band])
            else "n/a"
            for quantity, band in (("ce_delta", "band"), ("ce_delta_answer", "answer_band"))
        ]
        rows.append(["prompts" if scope == "all" else scope, method, *deltas, row["flags"]])
    return Grid(["Text", "Method", "All tokens (nats)", "Answer (nats)", "Flags"], rows)


def _contexts(contexts: pd.DataFrame, estimates: Estimates, method: str, limits: Limits) -> Grid:
    rows = []
    for row in contexts.to_dict("records"):
        scope = f"{row['axis']}:{row['context']}"
        quantities = {"necessity": "I1", "random_necessity": "random", "sufficiency": "I2"}
        values = [shown(estimates.get(q, method, scope), limits[c]) for q, c in quantities.items()]
        outcome = (
            f"I1 {row['I1']}, I2 {row['I2']}"
            if row["counted"]
            else f"left out: {row['left_out_because']}"
        )
        gap = shown(estimates.get("gap", scope=scope))
        rows.append([scope, str(row["prompts"]), text(row["origin"]), gap, *values, outcome])
    return Grid(
        ["Context", "Prompts", "Circuit", "Gap", "Necessity", "Random", "R", "Outcome"], rows
    )


def _matches(matches: pd.DataFrame) -> Grid:
    rows = [
        [
            row["seed"],
            row["head"],
            row["matched"],
            number(row["similarity"]),
            number(row["runner_up"]),
        ]
        for row in matches.to_dict("records")
    ]
    return Grid(["Seed", "Head", "Matched to", "Shared attention", "Best other head"], rows)


def _provenance(claim: Any) -> Iterator[str]:
    revision = f", revision {claim['revision'][:12]}" if text(claim["revision"]) else ""
    verified = claim["verified_within"]
    check = "" if pd.isna(verified) else f"; a sample matched nnsight within {verified:.1e}"
    yield f"Measured by the {claim['backend']} backend in {claim['dtype']}{revision}{check}."
    if text(claim["source"]):
        yield f"Circuit: {claim['source']}"
    yield from claim["notes"].splitlines()


def circuit_by_task_grid(tables: Tables) -> Grid:
    """Empty where no claim was measured on another task."""
    cells = tables["circuit_by_task"]
    tasks, rows = list(cells["task"].unique()), []
    for name in tables.claims if (cells["role"] != "task").any() else []:
        own = {
            row["task"]: shown(estimate_in(row)) + ("*" if row["everywhere"] else "")
            for row in tables.of(name, "circuit_by_task")[::-1].to_dict("records")
        }
        rows.append([name, *(own.get(task, "") for task in tasks)])
    return Grid(["Circuit", *tasks], rows)
