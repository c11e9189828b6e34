"""Lets a pass compute only some tokens of a batch, and each distinct token once.

Such a pass holds one row for each token that it computes, in ascending order of the tokens.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuitaudit.engine.backend import Index, Links, Mask, SiteKey, SiteVectors
from circuitaudit.engine.model.forward import attend, attend_linked, with_start
from circuitaudit.engine.model.layers import repeat_heads
from circuitaudit.engine.model.transformer import Block

Sent = Callable[[], Tensor]  # gives the array on the device, as integers
LONG_START = 8  # a shorter shared start is cheaper to copy for each sequence than to keep apart
NO_TOKENS: Index = np.zeros(0, dtype=np.int64)


class Parcel:
    """All that was added leaves together, when the first of it is asked for."""

    def __init__(self, device: str) -> None:
        self._device = device
        self._waiting: list[NDArray[Any]] = []
        self._arrived: list[Tensor] = []

    def add(self, array: NDArray[Any]) -> Sent:
        number = len(self._arrived) + len(self._waiting)
        self._waiting.append(array)

        def sent() -> Tensor:
            if number >= len(self._arrived):
                self._send()
            return self._arrived[number].view(array.shape)

        return sent

    def _send(self) -> None:
        flat = np.concatenate([array.ravel() for array in self._waiting], dtype=np.int64)
        sizes = [array.size for array in self._waiting]
        self._arrived += torch.from_numpy(flat).to(self._device).split(sizes)
        self._waiting = []


class SharedStarts:
    """Finds the tokens that repeat the one above: up to them, the two sequences are alike.

    Prompts are sorted, so those with a common start are neighbours.
    """

    def __init__(self, valid: Mask, *traits: Index | Mask) -> None:
        """`traits`, each [B, T], hold all that can make two tokens' states differ."""
        sequences, self.length = valid.shape
        alike = valid[1:] & valid[:-1]
        for trait in traits:
            alike &= trait[1:] == trait[:-1]
        repeats = np.zeros_like(valid)
        repeats[1:] = np.logical_and.accumulate(alike, axis=1)
        owner = np.maximum.accumulate(np.where(repeats, 0, np.arange(sequences)[:, None]), axis=0)
        self.original: Index = owner * self.length + np.arange(self.length)  # [B, T]
        shared = int((owner[-1] == 0).sum())
        self.start = shared if shared >= LONG_START else 0  # positions common to all sequences

    def distinct(self, mask: Mask) -> Index:
        """The tokens that stand for those of the mask."""
        return np.unique(self.original[mask])


class Selection:
    """Gathers the rows of some tokens from a tensor that has rows for the `held` tokens."""

    def __init__(self, tokens: Index, held: Index, parcel: Parcel) -> None:
        places = np.searchsorted(held, tokens).clip(max=len(held) - 1)
        self.is_held: Mask = held[places] == tokens if len(held) else np.zeros(len(tokens), bool)
        self._is_whole = np.array_equal(tokens, held)
        self.tokens = parcel.add(tokens)
        self.places = parcel.add(places)
        self._targets = parcel.add(np.flatnonzero(self.is_held))
        self._sources = parcel.add(places[self.is_held])

    def of(self, held: Tensor) -> Tensor:
        """A token that is not held gets the row of another."""
        return held if self._is_whole else held.index_select(0, self.places())

    def or_intact(self, held: Tensor | None, intact: SiteVectors, site: SiteKey) -> Tensor:
        """A token that is not held gets its intact value."""
        if held is not None and self.is_held.all():
            return self.of(held)
        rows = intact.take(site, self.tokens()).float()
        if held is None or not self.is_held.any():
            return rows
        return self.written_over(rows, held)

    def written_over(self, rows: Tensor, held: Tensor) -> Tensor:
        """Writes the held tokens' rows into `rows`, which has one for every token."""
        return rows.index_copy_(0, self._targets(), held.index_select(0, self._sources()))


class PackedAttention:
    """Attention of the `queries`, given the projections of the `projected` tokens, which hold them.

    The memory of any other token is the intact one.
    """

    def __init__(
        self,
        grid: SharedStarts,
        projected: Index,
        queries: Index,
        intact: SiteVectors | None,
        parcel: Parcel,
        links: Links | None = None,
    ) -> None:
        self._intact = intact
        # The shared start belongs to the first sequence, so its tokens are their own positions.
        in_start, later = queries[queries < grid.start], queries[queries >= grid.start]
        seen = grid.start if len(later) else in_start[-1] + 1
        self._start = Selection(np.arange(seen), projected, parcel) if grid.start else None
        self._in_start = (
            _Window(grid, projected, in_start, parcel, links) if len(in_start) else None
        )
        self._later = _Window(grid, projected, later, parcel, links) if len(later) else None

    def __call__(self, block: Block, queries: Tensor, memory: Tensor) -> Tensor:
        def recalled(tokens: Selection) -> Tensor:
            if self._intact is None or tokens.is_held.all():
                return tokens.of(memory)
            intact = self._intact.take(("memory", block.layer), tokens.tokens())
            # Under an edit of edges, each query head has a memory of its own.
            return tokens.written_over(repeat_heads(intact, memory.shape[1]), memory)

        start = recalled(self._start) if self._start else None
        found = []
        if self._in_start and start is not None:
            found.append(self._in_start.attend(block, queries, start[: self._in_start.stop], None))
        if self._later:
            found.append(self._later.attend(block, queries, recalled(self._later.seen), start))
        return found[0] if len(found) == 1 else torch.cat(found)


class _Window:
    """The smallest rectangle of sequences and positions that holds some queries."""

    def __init__(
        self,
        grid: SharedStarts,
        projected: Index,
        queries: Index,
        parcel: Parcel,
        links: Links | None,
    ) -> None:
        sequence, position = np.divmod(queries, grid.length)
        sequences, row = np.unique(sequence, return_inverse=True)
        first = int(position.min())
        self.stop = int(position.max()) + 1
        self._sequences = len(sequences)
        tokens = grid.original[sequences]
        self._links = links and links.relaid(tokens[:, : self.stop])
        self.seen = Selection(tokens[:, grid.start : self.stop].ravel(), projected, parcel)
        self._asking = Selection(tokens[:, first : self.stop].ravel(), projected, parcel)
        self._queries = parcel.add(row * (self.stop - first) + position - first)

    def attend(self, block: Block, queries: Tensor, seen: Tensor, start: Tensor | None) -> Tensor:
        by_sequence = (self._sequences, -1)
        asking = self._asking.of(queries).unflatten(0, by_sequence)
        memory = seen.unflatten(0, by_sequence)
        if self._links and block.layer in self._links.layers:
            heads = attend_linked(block, asking, with_start(memory, start), self._links)
        else:
            heads = attend(block, asking, memory, start)
        return heads.flatten(0, 1).index_select(0, self._queries())


def at_or_before(mask: Mask) -> Mask:
    return np.logical_or.accumulate(mask[:, ::-1], axis=1)[:, ::-1]


def at_or_after(mask: Mask) -> Mask:
    return np.logical_or.accumulate(mask, axis=1)
