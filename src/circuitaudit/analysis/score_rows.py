"""The published table of per-prompt scores."""

from collections.abc import Iterator, Mapping

import numpy as np
import pandas as pd

from circuitaudit.analysis.independence import units
from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scores import RANDOM, Mask, Scores, Values
from circuitaudit.storage.schema import frame


def score_rows(sample: Sample, runs: Mapping[str, Scores]) -> pd.DataFrame:
    """`runs` is by method. Each random circuit is added, on the rows that it was scored on."""
    methods, names, scores, scored = zip(*_columns(sample, runs), strict=True)
    column_of_cell, row_of_cell = np.nonzero(scored)
    prompts = sample.prompts[["prompt", "template"]].assign(
        prompt_id=sample.prompts.index, unit=units(sample.prompts), kept=sample.kept
    )
    table = prompts.iloc[row_of_cell].assign(
        run=pd.array(names, dtype="str").take(column_of_cell),
        method=pd.array(methods, dtype="str").take(column_of_cell),
        score=np.array(scores)[column_of_cell, row_of_cell],
    )
    return frame("prompt_scores", table)


def _columns(sample: Sample, runs: Mapping[str, Scores]) -> Iterator[tuple[str, str, Values, Mask]]:
    every_row = np.ones(len(sample.prompts), dtype=bool)
    for method, scores in runs.items():
        for run, values in scores.items():
            yield method, run, values, every_row
    for method, draws in sample.draws.items():
        for index, number in enumerate(draws.numbers):
            yield method, f"{RANDOM}{number}", draws.scores[:, index], draws.scored[:, index]
