"""Activations of many prompts, as the tensors of one safetensors file.

A token's state depends only on the text up to it. So each site's table has one row for each
distinct start of a text, whichever prompts and counterfactuals share it.
"""

import threading
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import get_args

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor

from circuitaudit.engine.backend import (
    Backend,
    Index,
    LazySiteTensors,
    SiteKey,
    SiteVectors,
)
from circuitaudit.engine.batch import Batch, cut
from circuitaudit.engine.intervention import Side
from circuitaudit.engine.lanes import run_in_lanes
from circuitaudit.tasks.prompts import Prompt, alignment

Stored = Path | Mapping[str, Tensor]  # a file, or its tensors
Places = list[Index]  # for each sequence of a prompt, each token's row in the tables
ROWS = "rows."  # and a side: the places of all its tokens


def record(
    backend: Backend,
    prompts: Sequence[Prompt],
    sides: Sequence[Side],
    batch_tokens: int,
    sites: Sequence[SiteKey] = (),
) -> dict[str, Tensor]:
    """The values of all heads and MLPs, and those at `sites`."""
    places, passes = _planned(prompts, sides, batch_tokens, backend.shares_tokens)
    return places | _tables(backend, passes, sites)


@dataclass(frozen=True)
class _Pass:
    batch: Batch
    tokens: Index  # into its flattened [B, T]: those that no earlier pass has
    rows: range  # theirs in the tables


def _planned(
    prompts: Sequence[Prompt], sides: Sequence[Side], batch_tokens: int, shares_tokens: bool
) -> tuple[dict[str, Tensor], list[_Pass]]:
    """The places of each side's tokens, and the passes that give their values."""
    starts = Starts()
    by_side: dict[str, Tensor] = {}
    passes: list[_Pass] = []
    for side in sides:
        all_places: Places = []
        novel: list[tuple[Prompt, Places]] = []  # the rows that add a token
        for row in seen_from(side, prompts):
            known = len(starts)
            places = [starts.number(row.tokens + more) for more in row.continuations]
            all_places += places
            if len(starts) > known:
                novel.append((row, places))
        by_side[ROWS + side] = torch.from_numpy(np.concatenate(all_places))
        for batch, places_in_batch in _batches(novel, batch_tokens, shares_tokens) if novel else ():
            written = passes[-1].rows.stop if passes else 0
            rows, tokens = np.unique(places_in_batch, return_index=True)
            new = tokens[rows >= written]
            passes.append(_Pass(batch, new, range(written, written + len(new))))
    return by_side, passes


def _tables(
    backend: Backend, passes: Sequence[_Pass], sites: Sequence[SiteKey]
) -> dict[str, Tensor]:
    """Only the rows of these passes are written."""
    tables: dict[str, Tensor] = {}
    allocating = threading.Lock()  # the lanes share the tables

    def write(rows: range, tokens: Tensor, site: SiteKey, recorded: SiteVectors) -> None:
        values, name = recorded.take(site, tokens), name_of(site)
        with allocating:
            if name not in tables:
                tables[name] = values.new_empty(passes[-1].rows.stop, *values.shape[1:])
        tables[name][rows.start : rows.stop] = values

    def run(one: _Pass) -> None:
        sink = partial(write, one.rows, torch.from_numpy(one.tokens).to(backend.device))
        backend.record(one.batch.tokens(), one.batch.valid, sites, sink)

    run_in_lanes((partial(run, one) for one in passes), backend)
    return tables


def emptied(stored: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """Without the rows of its tables. What is left says how to record them again."""
    return {name: each if name.startswith(ROWS) else each[:0] for name, each in stored.items()}


def refilled(
    stored: Stored,
    backend: Backend,
    prompts: Sequence[Prompt],
    batch_tokens: int,
    only: Side | None = None,
) -> dict[str, Tensor]:
    """What `emptied` was given, on the CPU as a file's tensors are.

    With `only`, the other side has no places, so nothing can read the rows that were skipped.
    """
    tensors = dict(tensors_of(stored))
    sides = [side for side in get_args(Side) if ROWS + side in tensors]
    _, passes = _planned(prompts, sides, batch_tokens, backend.shares_tokens)
    if only:
        used = tensors[ROWS + only].numpy()
        passes = [one for one in passes if np.isin(one.rows, used).any()]
        for side in set(sides) - {only}:
            del tensors[ROWS + side]
    tensors |= _tables(backend, passes, list(tables_of(tensors)))
    return {name: tensor.cpu() for name, tensor in tensors.items()}


def _batches(
    novel: list[tuple[Prompt, Places]], budget: int, shares_tokens: bool
) -> Iterator[tuple[Batch, Index]]:
    for part in cut([row for row, _ in novel], budget, shares_tokens=shares_tokens):
        batch = Batch([row for row, _ in novel[part]])
        yield batch, batch.padded([sequence for _, places in novel[part] for sequence in places])


class Starts:
    """Numbers the distinct starts of texts, in the order that they first appear."""

    def __init__(self) -> None:
        self._numbers: dict[tuple[int, int], int] = {}  # by the shorter start and one more token

    def __len__(self) -> int:
        return len(self._numbers)

    def number(self, tokens: Sequence[int]) -> Index:
        """For each token, the number of the start that ends in it."""
        numbers = [-1]
        for token in tokens:
            numbers.append(self._numbers.setdefault((numbers[-1], token), len(self._numbers)))
        return np.array(numbers[1:], dtype=np.int64)


class Recording:
    """Reads what `record` gave for these prompts. A table moves to the device when it is used."""

    def __init__(self, stored: Stored, prompts: Sequence[Prompt], device: str | None) -> None:
        self.prompts = prompts
        self._tensors = tensors_of(stored)
        self._places: dict[Side, list[Places]] = {}
        tables = tables_of(self._tensors)
        self.tables = LazySiteTensors(tables, lambda site: tables[site].to(device))

    def places(self, side: Side) -> list[Places]:
        """By prompt."""
        if side not in self._places:
            rows = seen_from(side, self.prompts)
            lengths = [len(row.tokens) + len(more) for row in rows for more in row.continuations]
            flat = self._tensors[ROWS + side].numpy()
            sequences = iter(np.split(flat, np.cumsum(lengths)[:-1]))
            self._places[side] = [list(islice(sequences, len(row.continuations))) for row in rows]
        return self._places[side]

    def aligned(self, side: Side, run: Side) -> list[Places]:
        """The places of one side's values, for each token of the run on either side."""
        if side == run:
            return self.places(side)
        aligned = []
        for row, places in zip(seen_from(run, self.prompts), self.places(side), strict=True):
            aligned.append(
                [
                    sequence[alignment(row.tokens, row.counterfactual, len(more))]
                    for sequence, more in zip(places, row.continuations, strict=True)
                ]
            )
        return aligned


def seen_from(side: Side, prompts: Sequence[Prompt]) -> Sequence[Prompt]:
    return prompts if side == "prompt" else [row.mirrored for row in prompts]


def name_of(site: SiteKey) -> str:
    return f"{site[0]}.{site[1]}"


def tensors_of(stored: Stored) -> Mapping[str, Tensor]:
    """A file is mapped, so only what is read takes memory."""
    return load_file(stored) if isinstance(stored, Path) else stored


def tables_of(tensors: Mapping[str, Tensor]) -> dict[SiteKey, Tensor]:
    tables = {}
    for name, tensor in tensors.items():
        if not name.startswith(ROWS):
            kind, _, number = name.rpartition(".")
            tables[kind, int(number)] = tensor
    return tables
