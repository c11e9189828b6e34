"""The table of estimates, and the way to look one up."""

from dataclasses import dataclass
from math import isnan, nan

import numpy as np
import pandas as pd

from circuitaudit.analysis.bootstrap import interval
from circuitaudit.analysis.scores import Values
from circuitaudit.storage.schema import frame

NO_METHOD = "none"
MAY_BE_INFINITE = ("specificity", "specificity_normalized")
DIGITS = 12


def for_comparison(derived: float) -> float:
    """A difference or ratio of estimates, without the error that their own rounding adds."""
    return round(derived, DIGITS - 2)


@dataclass(frozen=True)
class Estimate:
    value: float = nan
    low: float = nan
    high: float = nan
    n: int = 0

    @property
    def is_missing(self) -> bool:
        return isnan(self.value)

    @property
    def is_above_zero(self) -> bool:
        """With its whole interval."""
        return self.value > 0 and self.low > 0

    def is_clear_of(self, threshold: float) -> bool:
        return self.low > threshold or self.high < threshold


class Estimates:
    def __init__(self, table: pd.DataFrame | None = None) -> None:
        self._rows: dict[tuple[str, str, str], Estimate] = {}
        for row in [] if table is None else table.to_dict("records"):
            self._rows[row["quantity"], row["method"], row["scope"]] = Estimate(
                row["estimate"], row["ci_low"], row["ci_high"], row["n"]
            )

    def add(
        self, quantity: str, method: str, scope: str, statistic: Values | float, n: int
    ) -> None:
        """A float has no interval."""
        if (quantity, method, scope) in self._rows:
            raise ValueError(f"{quantity}, {method}, {scope} is estimated twice")
        values = np.atleast_1d(statistic).astype(float)
        if np.isinf(values[0]) and quantity not in MAY_BE_INFINITE:
            values[0] = nan
        # Ratios of counts often equal a threshold, and rounding error must not pick the side.
        value, low, high = (float(f"{x:.{DIGITS}g}") for x in (values[0], *interval(values)))
        self._rows[quantity, method, scope] = Estimate(value, low, high, n)

    def get(self, quantity: str, method: str = NO_METHOD, scope: str = "all") -> Estimate:
        """All NaN if it was not measured."""
        return self._rows.get((quantity, method, scope), Estimate())

    def scoped(self, quantity: str, method: str, kind: str) -> dict[str, Estimate]:
        """By name, for the scopes `kind:name`."""
        return {
            key[2].removeprefix(f"{kind}:"): estimate
            for key, estimate in self._rows.items()
            if key[:2] == (quantity, method) and key[2].startswith(f"{kind}:")
        }

    def does_the_task(self, scope: str = "all") -> bool:
        return all(self.get(name, NO_METHOD, scope).is_above_zero for name in ("baseline", "gap"))

    def table(self) -> pd.DataFrame:
        rows = [(*key, e.value, e.low, e.high, e.n) for key, e in self._rows.items()]
        return frame("estimates", rows)
