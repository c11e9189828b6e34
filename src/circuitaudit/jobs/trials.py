"""What the stages share that measure one circuit after another on all the discovery rows."""

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import starmap
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from circuitaudit.analysis.bootstrap import offset_of, units
from circuitaudit.analysis.scores import Mask, Values
from circuitaudit.engine.intervention import Intervention, intact
from circuitaudit.jobs.measuring import Measurement, ModelStage
from circuitaudit.jobs.stage import Job
from circuitaudit.storage.parquet import read_cached

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner

Kept = tuple["Runner", Mask]  # a shard, and the rows of it that count


class TrialStage(ModelStage):
    shards: list[Measurement]  # each with the method, and the circuit to start from
    keeps_correct: bool
    complement: str

    @property
    def method(self) -> str:
        return self.shards[0].method

    def runners(self, job: Job) -> Iterator[Kept]:
        """Go through them with `starmap`: a loop would hold one shard while the next is made."""
        quiet = replace(job, progress=lambda share: None)  # no one trial tells how much is left

        def opened(shard: Measurement) -> Kept:
            runner = shard.runner(quiet)
            return runner, kept_rows(runner, self.keeps_correct)

        return map(opened, self.shards)

    def offset(self, job: Job) -> float:
        """The discovery rows' `score_offset`."""
        return offset_on(read_cached(self.prompts), self.runners(job))

    def shares(self, job: Job, interventions: Sequence[Intervention], offset: float = 0) -> Values:
        """F under each intervention, over F of the intact model, both less the offset."""

        def summed(runner: "Runner", kept: Mask) -> list[float]:
            measured = runner.measure([intact(), *interventions])
            return [(scores[kept] - offset).sum() for scores in measured]

        totals = np.sum(list(starmap(summed, self.runners(job))), axis=0)
        with np.errstate(all="ignore"):
            return np.asarray(totals[1:] / totals[0])


def offset_on(prompts: pd.DataFrame, runners: Iterable[Kept]) -> float:
    """The `score_offset` of a table of prompts, from its shards."""
    if not prompts["has_counterfactual"].all():
        return 0.0
    runs = [intact(), intact("counterfactual")]
    shards = list(starmap(lambda runner, kept: (runner.measure(runs), kept), runners))
    full, floor = np.hstack([np.array(scores)[:, kept] for scores, kept in shards])
    kept = np.concatenate([kept for _, kept in shards])
    return offset_of(full, floor, units(prompts[kept]))


def kept_rows(runner: "Runner", keeps_correct: bool) -> Mask:
    """The rows that count, as the task's `keep` says."""
    from circuitaudit.engine.outcomes import Correct

    if not keeps_correct:
        return np.ones(len(runner.rows), dtype=bool)
    (correct,) = runner.measure([intact()], Correct)
    return np.not_equal(correct, 0)


def kept_of(batches: Iterator[Values], kept: Mask) -> Iterator[Values]:
    first = 0
    for scores in batches:
        yield scores[kept[first : first + len(scores)]]
        first += len(scores)
