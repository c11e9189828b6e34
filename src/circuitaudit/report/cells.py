"""Tables of plain text, which each format escapes in its own way."""

from collections.abc import Mapping
from dataclasses import dataclass
from math import isinf
from typing import Any

import pandas as pd

from circuitaudit.analysis.estimates import Estimate
from circuitaudit.wording import interval, number


@dataclass(frozen=True)
class Grid:
    header: list[str]
    rows: list[list[str]]


def shown(estimate: Estimate, beside: float | None = None) -> str:
    """A value with its interval, never rounded to the threshold that it stands beside."""
    if estimate.low == estimate.high == estimate.value and isinf(estimate.value):
        return number(estimate.value)
    bounds = interval(estimate.low, estimate.high, beside)
    bounds = f"({bounds})" if bounds[:1].isalpha() else bounds
    return f"{number(estimate.value, beside)} {bounds}".strip()


def text(cell: Any) -> str:
    return "" if pd.isna(cell) else str(cell)


def estimate_in(row: Mapping[Any, Any]) -> Estimate:
    return Estimate(row["estimate"], row["ci_low"], row["ci_high"])


def outcome_in(row: Mapping[Any, Any]) -> str:
    """The row's verdict, unless its evidence is too thin to rest on."""
    return "inconclusive" if row["decisive"] is False else row["verdict"]
