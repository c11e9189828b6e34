"""What differs between two claims or two runs, as plain text for the terminal and for a page."""

from collections.abc import Iterator
from dataclasses import dataclass

import pandas as pd

from circuitaudit.analysis.bootstrap import Resampling
from circuitaudit.analysis.comparison import COMPARED, PairedRows
from circuitaudit.analysis.estimates import NO_METHOD, Estimates
from circuitaudit.report.cells import Grid, outcome_in, shown, text
from circuitaudit.report.labels import run_labels
from circuitaudit.storage.tables import Tables
from circuitaudit.wording import CRITERIA, counted, number

TABLES_READ = ("claims", "scorecard", "estimates", "prompt_scores")
SETTINGS = "model revision task metric prompts methods complement draws backend dtype"
DIGESTS = {"model_digest": "model's weights", "task_digest": "task's rows"}
SHOWN_OF_A_DIGEST = 12


@dataclass(frozen=True)
class Side:
    """One claim of one run."""

    label: str
    tables: Tables
    claim: str

    def __getitem__(self, table: str) -> pd.DataFrame:
        return self.tables.of(self.claim, table)

    @property
    def row(self) -> pd.Series:
        return self["claims"].iloc[0]


@dataclass(frozen=True)
class Comparison:
    """Of a first claim, A, with a second, B."""

    first: str
    second: str
    labels: list[str]
    removed: list[str]  # the parts that only A has
    added: list[str]
    shared: int
    settings: Grid
    verdicts: Grid
    estimates: Grid
    notes: list[str]  # on the estimates


def compare(first: Side, second: Side) -> Comparison:
    before = first.row["circuit"].split()
    after = second.row["circuit"].split()
    shared = set(before) & set(after)
    labels = [
        f"{letter}: {label}"
        for letter, side in (("A", first), ("B", second))
        for label in run_labels(side.tables)
    ]
    estimates, notes = _estimates(first, second)
    return Comparison(
        first=first.label,
        second=second.label,
        labels=labels,
        removed=[part for part in before if part not in shared],
        added=[part for part in after if part not in shared],
        shared=len(shared),
        settings=Grid(["Setting", "A", "B"], list(_changed_settings(first, second))),
        verdicts=Grid(["Verdict", "A", "B", "Why, in B"], list(_changed_verdicts(first, second))),
        estimates=estimates,
        notes=notes,
    )


def _changed_settings(first: Side, second: Side) -> Iterator[list[str]]:
    before = _settings(first)
    after = _settings(second)
    for name in before:
        if name in after and before[name] != after[name]:
            yield [name, before[name], after[name]]


def _settings(side: Side) -> dict[str, str]:
    settings = {name: text(side.row[name]) for name in SETTINGS.split()}
    settings |= {title: side.row[name][:SHOWN_OF_A_DIGEST] for name, title in DIGESTS.items()}
    thresholds = side.tables.study["thresholds"]
    settings |= {f"threshold {name}": str(value) for name, value in thresholds.items()}
    return settings | {"seed": str(side.tables.study["seed"])}


def _changed_verdicts(first: Side, second: Side) -> Iterator[list[str]]:
    before, after = (
        {row["criterion"]: row for row in side["scorecard"].to_dict("records")}
        for side in (first, second)
    )
    for criterion, name in CRITERIA.items():
        outcomes = [outcome_in(before[criterion]), outcome_in(after[criterion])]
        if outcomes[0] != outcomes[1]:
            yield [f"{criterion} {name}", *outcomes, after[criterion]["reason"]]


def _estimates(first: Side, second: Side) -> tuple[Grid, list[str]]:
    methods = [
        name for name in second.row["methods"].split() if name in first.row["methods"].split()
    ]
    notes = [] if methods else ["A and B have no ablation method in common."]
    if first.row["metric"] != second.row["metric"]:
        notes.append("A and B have different metrics, so their baselines are on different scales.")
    paired = PairedRows(first["prompt_scores"], second["prompt_scores"])
    if not paired:
        notes.append(
            "A and B share no prompt, so each has its own 95% interval, and none is paired."
        )
        return _side_by_side(first, second, methods), notes

    study = second.tables.study
    rows = [
        [each.quantity, each.method, number(each.first), number(each.second), shown(each.change)]
        for each in paired.differences(methods, Resampling(study["bootstrap"], study["seed"]))
    ]
    notes.append(
        f"All three columns are taken on the {counted(len(paired), 'prompt')} that A and B share, "
        "and the interval resamples those prompts in pairs."
    )
    if not paired.knows_clusters:
        notes.append("These results do not record clusters, so each prompt counts as independent.")
    return Grid(["Quantity", "Method", "A", "B", "B - A [95%]"], rows), notes


def _side_by_side(first: Side, second: Side, methods: list[str]) -> Grid:
    keys = [("baseline", NO_METHOD)]
    keys += [(quantity, method) for method in methods for quantity in COMPARED]
    both = [Estimates(side["estimates"]) for side in (first, second)]
    rows = [[*key, *(shown(estimates.get(*key)) for estimates in both)] for key in keys]
    return Grid(["Quantity", "Method", "A [95%]", "B [95%]"], rows)
