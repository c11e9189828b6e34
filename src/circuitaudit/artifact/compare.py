"""The differences between two runs of one study."""

import numpy as np
import pandas as pd

from circuitaudit.analysis.estimates import MAY_BE_INFINITE
from circuitaudit.storage.tables import Tables

TOLERANCE = 1e-4
KEY = ["claim", "quantity", "method", "scope"]


def compare(packed: Tables, rerun: Tables) -> tuple[pd.DataFrame, pd.DataFrame]:
    """Every estimate with its difference, and the verdicts that differ.

    Specificity is judged by its two necessities, since a ratio over a small one is unstable.
    """
    both = _side_by_side(packed, rerun, "estimates", KEY, "estimate")
    same = (both["packed"] == both["rerun"]) | both[["packed", "rerun"]].isna().all(axis=1)
    difference = (both["packed"] - both["rerun"]).abs().fillna(np.inf).mask(same, 0.0)
    difference = difference.where(both["_merge"] == "both", np.inf)
    is_ratio = both["quantity"].isin(MAY_BE_INFINITE) & (both["_merge"] == "both")
    estimates = both.assign(difference=difference, agrees=(difference <= TOLERANCE) | is_ratio)
    verdicts = _side_by_side(packed, rerun, "scorecard", ["claim", "criterion"], "verdict")
    verdicts = verdicts[verdicts["packed"] != verdicts["rerun"]]
    return estimates.drop(columns="_merge"), verdicts.drop(columns="_merge")


def _side_by_side(
    packed: Tables, rerun: Tables, table: str, key: list[str], column: str
) -> pd.DataFrame:
    left, right = (
        tables[table][[*key, column]].rename(columns={column: name})
        for name, tables in (("packed", packed), ("rerun", rerun))
    )
    return left.merge(right, on=key, how="outer", indicator=True)
