"""Runs a list of interventions on a backend, batch by batch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache as memoise
from functools import cached_property

import numpy as np
import torch

from circuitaudit.engine import cache
from circuitaudit.engine.backend import Activations, Backend, Run
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.intervention import CLEAN, Intervention, Side
from circuitaudit.engine.lanes import map_batches
from circuitaudit.engine.means import Slots
from circuitaudit.engine.readers import Reader, Score, Values
from circuitaudit.methods import family
from circuitaudit.tasks.donors import Donors
from circuitaudit.tasks.prompts import Prompt, Prompts, Tokens


@dataclass
class Runner:
    backend: Backend
    prompts: Prompts  # the whole task, over which means and donors range
    rows: Sequence[Prompt]  # those to run
    activations: cache.Stored  # of `rows`
    means: dict[str, cache.Stored] = field(default_factory=dict)  # by method
    seed: int = 0
    batch_tokens: int = 1024
    progress: Callable[[float], None] = lambda share: None

    def measure(
        self, interventions: Sequence[Intervention], reader: type[Reader] = Score
    ) -> list[Values]:
        """One array for each intervention."""
        slots = {method: Slots(self.prompts, method) for method in self.means}
        done = 0

        @torch.inference_mode()
        def measure_batch(batch: Batch) -> list[Values]:
            nonlocal done
            prepared, results = _Prepared(self, batch, slots), []
            reading = reader(batch, self.prompts.metric, self.backend, prepared.run)
            for intervention in interventions:
                results.append(prepared.measure(intervention, reading))
                done += len(batch.prompts)
                self.progress(done / (len(interventions) * len(self.rows)))
            return results

        by_batch = map_batches(measure_batch, self.backend, self.rows, self.batch_tokens)
        results = [np.concatenate(parts) for parts in zip(*by_batch, strict=True)]
        for intervention, values in zip(interventions, results, strict=True):
            if intervention.rows is not None:
                values[sorted(set(range(len(self.rows))) - intervention.rows)] = np.nan
        return results

    def donors(self, row: Prompt) -> list[Tokens]:
        return self._donors.of(row)

    @cached_property
    def _donors(self) -> Donors:
        return Donors(self.prompts, self.seed)


class _Prepared:
    """One batch's runs and replacement values, each made when it is first needed."""

    def __init__(self, runner: Runner, batch: Batch, slots: dict[str, Slots]) -> None:
        self.runner, self.batch, self.slots = runner, batch, slots
        self._runs: dict[Side, Run] = {}
        self._values: dict[str, list[Activations]] = {}
        self._recorded = memoise(lambda side: cache.of_batch(runner.activations, side, batch))

    def run(self, side: Side) -> tuple[Batch, Run]:
        backend, batch = self.runner.backend, self.batch
        if side not in self._runs:
            self._runs[side] = backend.start(batch.tokens(side), batch.valid, self._recorded(side))
        return batch, self._runs[side]

    def measure(self, intervention: Intervention, reader: Reader) -> Values:
        backend = self.runner.backend
        batch, run = self.run(intervention.on)
        if intervention.values not in self._values:
            self._values[intervention.values] = self._replacements(intervention.values)
        edits = [
            batch.edit(intervention, values, backend.shape)
            for values in self._values[intervention.values]
        ]
        return np.mean([reader.read(run, edit) for edit in edits], axis=0)

    def _replacements(self, source: str) -> list[Activations]:
        """Results are averaged over these."""
        runner, batch = self.runner, self.batch
        if source == CLEAN:
            return [self._recorded("prompt")]
        if source == "zero":
            like = self._recorded("prompt").tensors().values()
            return [Activations(*(t.new_zeros(t.shape[2:]).expand(t.shape) for t in like))]
        if family(source) == "mean":
            index = cache.padded_index(batch, self.slots[source].of(batch.prompts))
            return [cache.gather(runner.means[source], "mean", index)]
        if source == "resample":
            return [self._recorded("counterfactual")]
        if source == "resample_shuffled":
            # Recorded here, since a donor is followed by this row's answer, not by its own.
            turns = zip(*map(runner.donors, batch.prompts), strict=True)
            return [runner.backend.record(batch.continued(turn), batch.valid) for turn in turns]
        raise ValueError(f"unknown ablation method {source}")
