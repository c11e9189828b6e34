"""Where each ablation method finds the values that it writes."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from circuitaudit.engine import cache
from circuitaudit.engine.backend import Activations, Backend, Mask, Tables
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.cache import Places, Recording
from circuitaudit.engine.intervention import Side
from circuitaudit.engine.means import Slots
from circuitaudit.engine.tables import LazyTables
from circuitaudit.tasks.prompts import Prompt, Tokens


@dataclass(frozen=True)
class Source:
    """Replacement values for every token of a runner's rows."""

    tables: Tables
    places: Sequence[Places]  # by row
    unchanged: Sequence[int]  # by row: how many first tokens would get their own intact values

    def values(self, batch: Batch, rows: Sequence[int]) -> Activations:
        sequences = [sequence for row in rows for sequence in self.places[row]]
        return Activations(self.tables, batch.padded(sequences))

    def unchanged_tokens(self, batch: Batch, rows: Sequence[int]) -> Mask:
        counts = [self.unchanged[row] for row in rows for _ in self.places[row]]
        return np.arange(batch.length) < np.array(counts)[:, None]


def recorded(recording: Recording, side: Side, run: Side) -> Source:
    """One side's intact values, for the run on either side."""
    unchanged = [row.shared_start for row in recording.prompts]
    return Source(recording.tables, recording.aligned(side, run), unchanged)


def zeros(recording: Recording, run: Side) -> Source:
    like = recording.tables
    tables = LazyTables(like, lambda site: torch.zeros_like(like[site][:1]))
    places = [[np.zeros_like(sequence) for sequence in row] for row in recording.places(run)]
    return Source(tables, places, [0] * len(places))


def means(stored: cache.Stored, slots: Slots, rows: Sequence[Prompt], device: str) -> Source:
    """Holds only the slots that these rows use, since a task's may be many."""
    places = [slots.of(row) for row in rows]
    used = np.unique(np.concatenate([sequence for row in places for sequence in row]))
    renumbered = [[np.searchsorted(used, sequence) for sequence in row] for row in places]
    whole = cache.tables_of(cache.tensors_of(stored))
    index = torch.from_numpy(used).to(next(iter(whole.values())).device)
    tables = LazyTables(whole, lambda site: whole[site].index_select(0, index).to(device))
    return Source(tables, renumbered, [slots.unchanged(row) for row in rows])


def donated(
    backend: Backend,
    recording: Recording,
    donors: Callable[[Prompt], list[Tokens]],
    batch_tokens: int,
) -> list[Source]:
    """One source for each turn of donors.

    They are recorded here, since a donor is followed by this row's answer and not by its own.
    """
    rows = recording.prompts
    pairs = [replace(row, counterfactual=donor) for row in rows for donor in donors(row)]
    sites = list(recording.tables)
    stored = cache.record(backend, pairs, ["counterfactual"], batch_tokens, sites)
    every = recorded(Recording(stored, pairs, backend.device), "counterfactual", run="prompt")
    turns = len(pairs) // len(rows)
    return [
        Source(every.tables, every.places[turn::turns], every.unchanged[turn::turns])
        for turn in range(turns)
    ]
