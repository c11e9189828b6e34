"""The differences between two runs of one study."""

from dataclasses import dataclass

import numpy as np
import pandas as pd

from circuitaudit.analysis.estimates import MAY_BE_INFINITE
from circuitaudit.criteria.rules import corrections_since
from circuitaudit.storage.tables import Tables

TOLERANCE = 1e-4
KEY = ["claim", "quantity", "method", "scope"]
TOKEN_TABLES = ("ce_tokens", "corpus_tokens")
COMPARED = ("estimates", "scorecard", *TOKEN_TABLES)


@dataclass(frozen=True)
class Comparison:
    estimates: pd.DataFrame  # every one that the archive has, with its difference
    new_estimates: int  # those that only the rerun has, which are no difference
    differing_verdicts: pd.DataFrame
    corrections: list[str]  # of the rules, since the archive, that bear on those verdicts
    retokenised: list[str]  # the claims whose text now has other tokens

    @property
    def differing_estimates(self) -> pd.DataFrame:
        return self.estimates[~self.estimates["agrees"]].drop(columns="agrees")


def compare(packed: Tables, rerun: Tables) -> Comparison:
    both = _side_by_side(packed, rerun, "estimates", KEY, "estimate")
    is_new = both["_merge"] == "right_only"
    verdicts = _side_by_side(packed, rerun, "scorecard", ["claim", "criterion"], "verdict")
    changed = verdicts[verdicts["packed"] != verdicts["rerun"]].drop(columns="_merge")
    corrections = [
        correction
        for criterion in sorted(set(changed["criterion"]))
        for correction in corrections_since(packed.rules_version, criterion)
    ]
    return Comparison(
        estimates=_with_differences(both[~is_new]),
        new_estimates=int(is_new.sum()),
        differing_verdicts=changed,
        corrections=list(dict.fromkeys(corrections)),
        retokenised=[
            name for name in packed.claims if _tokens(packed, name) != _tokens(rerun, name)
        ],
    )


def _with_differences(both: pd.DataFrame) -> pd.DataFrame:
    """Specificity is judged by its two necessities, since a ratio over a small one is unstable."""
    is_in_both = both["_merge"] == "both"
    is_same = (both["packed"] == both["rerun"]) | both[["packed", "rerun"]].isna().all(axis=1)
    difference = (both["packed"] - both["rerun"]).abs().fillna(np.inf)
    difference = difference.mask(is_same, 0.0).where(is_in_both, np.inf)
    is_ratio = both["quantity"].isin(MAY_BE_INFINITE) & is_in_both
    agrees = (difference <= TOLERANCE) | is_ratio
    return both.assign(difference=difference, agrees=agrees).drop(columns="_merge")


def _tokens(tables: Tables, claim: str) -> list[list[list[str]]]:
    return [
        tables.of(claim, name)[["first_token", "token"]].to_numpy().tolist()
        for name in TOKEN_TABLES
    ]


def _side_by_side(
    packed: Tables, rerun: Tables, table: str, key: list[str], column: str
) -> pd.DataFrame:
    left = packed[table][[*key, column]].rename(columns={column: "packed"})
    right = rerun[table][[*key, column]].rename(columns={column: "rerun"})
    return left.merge(right, on=key, how="outer", indicator=True)
