"""The measurements of one model on one set of prompts."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from circuitaudit.analysis.bootstrap import Bootstrap
from circuitaudit.analysis.scores import Scores, read_scores
from circuitaudit.storage.parquet import read_cached


def bootstrap_of(prompts: pd.DataFrame, settings: Mapping[str, Any], stream: str) -> Bootstrap:
    """Over clusters, or over prompts where there are none or, as within a template, only one."""
    clustered = prompts["cluster"].nunique() > 1
    units = list(prompts["cluster"]) if clustered else range(len(prompts))
    return Bootstrap(units, settings["bootstrap"], settings["seed"], stream)


@dataclass(frozen=True)
class Sample:
    prompts: pd.DataFrame
    baseline: Scores
    runs: dict[str, Scores]  # by method, each with the baseline's too

    @classmethod
    def read(cls, inputs: Mapping[str, Any], draws: int = 0) -> "Sample":
        baseline = read_scores(inputs["baseline"])
        runs = {
            method: baseline | read_scores(own, draws) for method, own in inputs["runs"].items()
        }
        return cls(read_cached(inputs["prompts"]), baseline, runs)

    def only(self, rows: NDArray[np.bool_]) -> "Sample":
        def cut(scores: Scores) -> Scores:
            return {run: values[rows] for run, values in scores.items()}

        runs = {method: cut(scores) for method, scores in self.runs.items()}
        return Sample(self.prompts[rows], cut(self.baseline), runs)
