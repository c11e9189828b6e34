"""Repeats a sample of a claim's stored runs through nnsight, on activations of its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice

import numpy as np
import pandas as pd

from circuitaudit.analysis.scores import has_diverged, read_scores
from circuitaudit.circuits.parts import Circuit
from circuitaudit.engine import cache
from circuitaudit.engine.readers import Values
from circuitaudit.engine.runner import Runner
from circuitaudit.errors import AuditError
from circuitaudit.job import Job
from circuitaudit.methods import DONORS
from circuitaudit.stages import ablate, confounds, cross_entropy, nodes, random_baseline, restore
from circuitaudit.stages.activations import BASELINES
from circuitaudit.stages.measuring import (
    Planner,
    job_backend,
    job_circuit,
    job_means,
    job_prompts,
    scores_of,
)
from circuitaudit.storage.parquet import read_cached, write_outputs

SAMPLE_ROWS = 4
# As a share of the values' size, or of 1 if they are smaller. The library always runs in float32.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.25}
PLANNERS: dict[str, tuple[Planner, int]] = {  # and how many of its runs to repeat
    "baseline": (lambda *_: BASELINES, 2),
    "ablate": (ablate.interventions, 2),
    "restore": (restore.interventions, 1),
    "confounds": (confounds.interventions, 1),
    "nodes": (nodes.interventions, 1),
    "random": (random_baseline.interventions, 1),
}
Comparison = tuple[str, Values, Values]  # a run's name, its stored values, the library's


def run(job: Job) -> None:
    prompts, (start, stop) = job_prompts(job), job.settings["rows"]
    ids = np.unique(np.linspace(start, stop - 1, SAMPLE_ROWS).astype(int)).tolist()
    rows, tolerance = [prompts.rows[index] for index in ids], TOLERANCES[job.settings["checked"]]
    with job_backend(job) as library:
        own = cache.record(library, rows, ["prompt", "counterfactual"], job.local["batch_tokens"])
        runner = Runner(library, prompts, rows, own, job_means(job), job.settings["seed"])
        comparisons = list(_compare(job, runner, job_circuit(job), ids, tolerance))
    table = pd.DataFrame(
        [(name, *_difference(stored, found, tolerance)) for name, stored, found in comparisons],
        columns=["run", "difference", "allowed"],
    )
    if not (wrong := table[table["difference"] > table["allowed"]]).empty:
        worst = wrong.iloc[0]
        raise AuditError(
            f"the incremental backend and nnsight disagree on the run '{worst['run']}' by "
            f"{worst['difference']:.3g}, where {worst['allowed']:.3g} is allowed, so the claim "
            "gets no numbers. Set `engine: {backend: nnsight, dtype: float32}`; if the dtype was "
            "float32 already, please report this."
        )
    write_outputs(job, differences=table)


def _difference(stored: Values, found: Values, tolerance: float) -> tuple[float, float]:
    """Infinite where only one side is a number."""
    both = np.isfinite(stored) & np.isfinite(found)
    allowed = tolerance * np.abs(found[both]).max(initial=1.0)
    if (np.isfinite(stored) != np.isfinite(found)).any():
        return np.inf, allowed
    return np.abs(stored - found)[both].max(initial=0.0), allowed


def _compare(
    job: Job, runner: Runner, circuit: Circuit, ids: list[int], tolerance: float
) -> Iterator[Comparison]:
    method, tables = job.settings["method"], job.inputs["tables"]
    stored = read_scores([tables[name] for name in PLANNERS if name in tables])
    planned = {
        name: intervention
        for table, (planner, count) in PLANNERS.items()
        if table in tables
        for name, intervention in islice(
            planner(circuit, job.settings, runner.backend.shape).items(), count
        )
    }
    if planned and has_diverged(stored["knockout_frozen_norm"], stored["intact"], near=True):
        del planned["knockout_frozen_norm"]  # there, rounding is amplified without bound
    repeated_scores = scores_of(runner, planned)
    if runner.prompts.metric == "accuracy":
        # A near tie may fall either way; among donors it does not show in their mean margin.
        margins = scores_of(
            replace(runner, prompts=replace(runner.prompts, metric="logit_diff")), planned
        )
        for name, found in repeated_scores.items():
            one_donor = np.isclose(np.abs(stored[name][ids] - found), 1 / DONORS)
            clear = (np.abs(margins[name]) > tolerance) & ~one_donor
            yield name, stored[name][ids][clear], found[clear]
    else:
        yield from ((name, stored[name][ids], found) for name, found in repeated_scores.items())
    if "nodes" in tables and (backups := nodes.backups(runner, circuit, method)):
        ours = np.concatenate([stored[name][ids] for name in backups])
        yield "backup", ours, np.concatenate(list(backups.values()))
    tokens = read_cached(tables["cross_entropy"])
    repeated = cross_entropy.measure(runner, circuit, method, ids)
    for column in ("ce_full", "ce_ablated"):
        sample = tokens.loc[tokens["prompt_id"].isin(ids), column]
        yield column, sample.to_numpy(), repeated[column].to_numpy()
