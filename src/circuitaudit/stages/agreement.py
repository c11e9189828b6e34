"""Decides whether stored values agree with a library's, for `verify`."""

from collections.abc import Mapping
from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from circuitaudit.methods import DONORS
from circuitaudit.stages.measuring import Values

# As a share of the values' size, or of 1 if they are smaller.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.25}
# Stored values may lie this many times as far from float64's as the library's float32 ones do.
ROUNDING_FACTOR = 3
FROZEN = "knockout_frozen_norm"
# Runs of one kind round alike, so they pool their few rows. All others are the task's scores.
KINDS = {FROZEN: "frozen", "backup": "backup", "ce_full": "loss", "ce_ablated": "loss"}


@dataclass(frozen=True)
class Repeated:
    """A library's values, by run."""

    values: Mapping[str, Values]
    margins: Mapping[str, Values] = field(default_factory=dict)  # behind an accuracy


def compare(
    stored: Mapping[str, Values], single: Repeated, double: Repeated | None, tolerance: float
) -> pd.DataFrame:
    """One row for each run. `double`, the repeat in float64, decides where it is given."""
    judge = double or single
    rounding = _rounding(single.values, judge.values)
    margin_rounding = _rounding(single.margins, judge.margins)
    rows = []
    for run, found in judge.values.items():
        ours = stored[run]
        if run in judge.margins:
            # A near tie may fall either way; among donors it does not show in their mean.
            is_clear = np.abs(judge.margins[run]) > tolerance + margin_rounding[run]
            is_clear &= ~np.isclose(np.abs(ours - found), 1 / DONORS)
            ours, found, rounding[run] = ours[is_clear], found[is_clear], 0.0
        size = np.abs(found[np.isfinite(found)]).max(initial=1.0)
        has_gaps = (np.isfinite(ours) != np.isfinite(found)).any()
        difference = np.inf if has_gaps else _largest_difference(ours, found)
        allowed = tolerance * size + rounding[run]
        rows.append((run, difference, allowed, "float64" if double else "float32"))
    return pd.DataFrame(rows, columns=["run", "difference", "allowed", "precision"])


def disagreements(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["difference"] > table["allowed"]]


def _rounding(single: Mapping[str, Values], double: Mapping[str, Values]) -> dict[str, float]:
    """What rounding alone may explain in each run."""
    largest: dict[str, float] = {}
    for run in single:
        kind = KINDS.get(run, "score")
        largest[kind] = max(largest.get(kind, 0.0), _largest_difference(single[run], double[run]))
    largest["frozen"] = max(largest.get("frozen", 0.0), largest.get("score", 0.0))
    return {run: ROUNDING_FACTOR * largest[KINDS.get(run, "score")] for run in single}


def _largest_difference(first: Values, second: Values) -> float:
    both = np.isfinite(first) & np.isfinite(second)
    return float(np.abs(first[both] - second[both]).max(initial=0.0))
