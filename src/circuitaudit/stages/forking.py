"""Cautions a claim whose test rows have been used to choose among many circuits."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from circuitaudit.digest import digest
from circuitaudit.storage.history import count_scored

MANY_CIRCUITS = 5


def with_forking_cautions(frames: Mapping[str, pd.DataFrame], results: Path) -> pd.DataFrame:
    """Records this run's circuits in the results folder, and returns its scorecard."""
    scores = frames["prompt_scores"]
    intact = scores[scores["run"] == "intact"]
    # By their text, since another metric or counterfactual makes no fresh test of them.
    rows = {claim: digest(sorted(set(texts))) for claim, texts in intact.groupby("claim")["prompt"]}
    models = dict(zip(frames["claims"]["claim"], frames["claims"]["model_digest"], strict=True))
    scored = [
        (rows[claim], digest(models[claim], circuit))
        for table in (frames["claims"], frames["found_circuits"])
        for claim, circuit in zip(table["claim"], table["circuit"], strict=True)
    ]
    counts = count_scored(results, scored)

    scorecard = frames["scorecard"].copy()
    for claim, its_rows in rows.items():
        if counts[its_rows] >= MANY_CIRCUITS:
            caution = (
                f"{counts[its_rows]} different circuits have been scored on these test rows in "
                "this results folder, and the best of many looks better than it is. Iterate with "
                "--on discovery, and report on fresh prompts."
            )
            its = scorecard["claim"] == claim
            scorecard.loc[its, "cautions"] = (
                scorecard["cautions"][its] + f"\n{caution}"
            ).str.lstrip()
    return scorecard
