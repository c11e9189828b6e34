"""The raw tables of the model jobs, as one array over prompts for each run."""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from circuitaudit.errors import AuditError
from circuitaudit.storage.parquet import read_cached

Values = NDArray[np.float64]
Scores = dict[str, Values]

# How many times the intact run's largest score a frozen-norm run may reach.
DIVERGED, NEAR_DIVERGING = 100, 3


def read_scores(paths: Iterable[str], draws: int | None = None) -> Scores:
    """A cached range of random circuits may go past `draws`; the rest is not the study's."""
    if not (listed := list(paths)):
        return {}
    table = read_cached(listed)
    count, scores = table["prompt_id"].nunique(), {}
    for run, rows in table.groupby("run", sort=False):
        kind, _, number = str(run).partition(":")
        if kind == "random" and draws is not None and int(number) >= draws:
            continue
        ordered = rows.sort_values("prompt_id")
        if not np.array_equal(ordered["prompt_id"], np.arange(count)):
            raise AuditError(f"the run '{run}' does not have one score for each prompt.")
        scores[str(run)] = ordered["score"].to_numpy()
    return scores


def named(scores: Scores, prefix: str) -> Scores:
    """The runs whose names start with `prefix`, by the rest of their names."""
    return {run.removeprefix(prefix): own for run, own in scores.items() if run.startswith(prefix)}


def has_diverged(frozen: Values, intact: Values, near: bool = False) -> bool:
    bound = (NEAR_DIVERGING if near else DIVERGED) * np.abs(intact).max(initial=1.0)
    return not (np.abs(frozen) <= bound).all()
