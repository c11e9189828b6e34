"""Where each ablation method finds the values that it writes, those of features included.

They are those of intact runs: the mean of a feature, never the feature of a mean.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine import cache
from circuitaudit.engine.backend import (
    Backend,
    LazySiteTensors,
    Mask,
    SiteKey,
    SiteTensors,
    SiteVectors,
)
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.cache import Places, Recording
from circuitaudit.engine.edits.bases import Dictionary, Known, LoadedBasis
from circuitaudit.engine.edits.means import Derived, Slots
from circuitaudit.engine.intervention import Side
from circuitaudit.methods import family
from circuitaudit.tasks.prompts import Prompt, Tokens, alignment

CHUNK = 256  # tokens whose features are held dense at a time
FEATURES = "features"
WRITTEN = "written"  # the sum of the features' rows
ERROR = "error"
Take = Callable[[SiteKey], Tensor]  # some tokens' vectors at a site


@dataclass(frozen=True)
class Replacement:
    """Replacement values for every token of a runner's rows."""

    tables: SiteTensors
    places: Sequence[Places]  # by row
    unchanged: Sequence[int]  # by row: how many first tokens would get their own intact values
    in_reply: int = 0  # the row for all tokens of a reply, where those have one value

    def values(self, batch: Batch, rows: Sequence[int]) -> SiteVectors:
        sequences = [sequence for row in rows for sequence in self.places[row]]
        return SiteVectors(self.tables, batch.padded(sequences))

    def mirrored(self, rows: Sequence[Prompt]) -> "Replacement":
        """The prompts' replacements, aligned for the run on the counterfactuals."""
        places = [
            [
                sequence[alignment(row.counterfactual, row.tokens, len(more))]
                for sequence, more in zip(own, row.continuations, strict=True)
            ]
            for row, own in zip(rows, self.places, strict=True)
        ]
        shared = zip(self.unchanged, (row.shared_start for row in rows), strict=True)
        return replace(self, places=places, unchanged=[min(pair) for pair in shared])

    def unchanged_tokens(self, batch: Batch, rows: Sequence[int]) -> Mask:
        counts = [self.unchanged[row] for row in rows for _ in self.places[row]]
        return np.arange(batch.length) < np.array(counts)[:, None]


def recorded(recording: Recording, side: Side, run: Side) -> Replacement:
    """One side's intact values, for the run on either side."""
    unchanged = [row.shared_start for row in recording.prompts]
    return Replacement(recording.tables, recording.aligned(side, run), unchanged)


def zeros(recording: Recording, run: Side) -> Replacement:
    like = recording.tables
    tables = LazySiteTensors(like, lambda site: torch.zeros_like(like[site][:1]))
    places = [[np.zeros_like(sequence) for sequence in row] for row in recording.places(run)]
    return Replacement(tables, places, [0] * len(places))


def means(stored: cache.Stored, slots: Slots, rows: Sequence[Prompt], device: str) -> Replacement:
    """Holds only the slots that these rows use, since a task's may be many."""
    places = [slots.of(row) for row in rows]
    sequences = [sequence for row in places for sequence in row]
    used = np.union1d(np.concatenate(sequences), [slots.in_reply or 0])
    renumbered = [[np.searchsorted(used, sequence) for sequence in row] for row in places]
    whole = cache.tables_of(cache.tensors_of(stored))
    index = torch.from_numpy(used).to(next(iter(whole.values())).device)

    def table(site: SiteKey) -> Tensor:
        uses_all = len(used) == len(whole[site])
        return (whole[site] if uses_all else whole[site].index_select(0, index)).to(device)

    tables = LazySiteTensors(whole, table)
    in_reply = int(np.searchsorted(used, slots.in_reply or 0))
    return Replacement(tables, renumbered, [slots.unchanged(row) for row in rows], in_reply)


def donated(
    backend: Backend,
    recording: Recording,
    donors: Callable[[Prompt], list[Tokens]],
    batch_tokens: int,
) -> list[Replacement]:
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
        Replacement(every.tables, every.places[turn::turns], every.unchanged[turn::turns])
        for turn in range(turns)
    ]


def table_of(what: str, dictionary: Dictionary) -> SiteKey:
    return f"{what} of {dictionary.basis.name}", 0


def averaged_features(coders: Iterable[LoadedBasis]) -> dict[SiteKey, Derived]:
    """What `compute_means` must average for these, beside the sites' own vectors."""
    derived: dict[SiteKey, Derived] = {}
    known: Callable[[Take], Known] = lru_cache(1)(lambda take: {})  # of the last chunk
    for coder in coders:
        if isinstance(coder, Dictionary):
            encoded = _OncePerChunk(coder, known)
            for what in (FEATURES, WRITTEN, ERROR):
                derived[table_of(what, coder)] = partial(encoded.get, what)
    return derived


class _OncePerChunk:
    def __init__(self, dictionary: Dictionary, known: Callable[[Take], Known]) -> None:
        self._dictionary, self._known = dictionary, known
        self._waiting: dict[str, Tensor] = {}

    def get(self, what: str, take: Take) -> Tensor:
        if what not in self._waiting:
            self._waiting = _encoded(self._dictionary, take, self._known(take))
        return self._waiting.pop(what)


def _encoded(dictionary: Dictionary, take: Take, known: Known) -> dict[str, Tensor]:
    read = take(dictionary.input_site).float()
    features = dictionary.encode(read)
    written = dictionary.written(features)
    error = dictionary.error_in(take, written, known)
    return {FEATURES: features, WRITTEN: written, ERROR: error}


class ReplacementValues:
    """For one batch under one method. Recorded vectors are encoded when first needed."""

    def __init__(self, vectors: SiteVectors, method: str) -> None:
        self.vectors = vectors
        self._is_zero = family(method) == "zero"
        self._is_mean = family(method) == "mean"
        self._encoded: dict[str, SiteVectors] = {}
        self._known = defaultdict[int, Known](dict)  # by chunk

    def features(self, dictionary: Dictionary, units: Tensor | None, tokens: Tensor) -> Tensor:
        """[tokens, units], or of all features."""
        if self._is_zero:
            size = dictionary.basis.size if units is None else len(units)
            return torch.zeros(len(tokens), size, device=dictionary.device)
        if not self._is_mean and (dictionary.is_pointwise or units is None):
            read = self.vectors.take(dictionary.input_site, tokens)
            return dictionary.encode(read.float(), units)
        site = table_of(FEATURES, dictionary)
        stored = self._stored(dictionary)
        if units is None:
            return stored.take(site, tokens)
        columns = stored.tables[site].index_select(1, units).to_dense()
        return SiteVectors({site: columns}, stored.rows).take(site, tokens)

    def vector(self, what: str, dictionary: Dictionary, tokens: Tensor) -> Tensor:
        """`what` is WRITTEN or ERROR."""
        if self._is_zero:
            width = dictionary.written_width if what == WRITTEN else dictionary.width
            return torch.zeros(len(tokens), width, device=dictionary.device)
        return self._stored(dictionary).take(table_of(what, dictionary), tokens)

    def _stored(self, dictionary: Dictionary) -> SiteVectors:
        if self._is_mean:
            return self.vectors
        if dictionary.basis.name not in self._encoded:
            self._encoded[dictionary.basis.name] = self._encode(dictionary)
        return self._encoded[dictionary.basis.name]

    @torch.no_grad()
    def _encode(self, dictionary: Dictionary) -> SiteVectors:
        _, first, rows = np.unique(self.vectors.rows, return_index=True, return_inverse=True)
        chunks = []
        for at, tokens in enumerate(torch.from_numpy(first).to(dictionary.device).split(CHUNK)):
            take = partial(self.vectors.take, tokens=tokens)
            encoded = _encoded(dictionary, take, self._known[at])
            features = encoded.pop(FEATURES)
            if not dictionary.is_pointwise:  # it has k features a token, found only among all
                encoded[FEATURES] = features.to_sparse()
            chunks.append(encoded)
        tables = {
            table_of(what, dictionary): torch.cat([chunk[what] for chunk in chunks])
            for what in chunks[0]
        }
        return SiteVectors(tables, rows.reshape(self.vectors.rows.shape))
