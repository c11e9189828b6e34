"""Mean activations. Each token belongs to one slot, and takes the mean over that slot."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import cached_property, partial
from types import MappingProxyType

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine import cache
from circuitaudit.engine.backend import EMBEDDINGS, Index, SiteKey, SiteTensors, is_scale
from circuitaudit.engine.intervention import Side
from circuitaudit.methods import METHODS
from circuitaudit.tasks.prompts import Prompt, Prompts, Tokens, alignment, shared_length

CHUNK = 256  # tokens converted to float64 at a time
# Computes other values of some tokens, given a function that gives their vectors at a site.
Derived = Callable[[Callable[[SiteKey], Tensor]], Tensor]
NOTHING_DERIVED: Mapping[SiteKey, Derived] = MappingProxyType({})


class Slots:
    """A slot is a position in a group of prompts. Groups share the slots of a common start."""

    def __init__(self, prompts: Prompts, method: str) -> None:
        self.is_global = not METHODS[method].is_grouped
        is_corpus = prompts.is_corpus and not prompts.generation  # whatever metric stands in
        over_prompts = not METHODS[method].reads_counterfactuals or is_corpus
        self.side: Side = "prompt" if over_prompts else "counterfactual"
        # Then the prompts' positions take their means from the whole other set.
        self.other_set = () if over_prompts else prompts.others
        self._group = prompts.mean_group if self.other_set else lambda row: row.group
        self._one_of_each: list[Prompt] = []  # of the groups
        self._count = 2  # under mean_global: the first position, and all others
        self._starts: dict[object, Tokens] = {}  # by group, what its averaged texts begin with
        self._slots: dict[tuple[object, bool], Index] = {}  # by group, for answers and for foils
        if not self.is_global:
            self._number(prompts.rows)
        self.in_reply: int | None = None  # the one slot of all the tokens of replies
        if prompts.generation:
            self.in_reply = 1 if self.is_global else int(self._new_slots(1)[0])

    def __len__(self) -> int:
        return self._count

    def of(self, row: Prompt) -> cache.Places:
        """The slot of each token."""
        places = []
        group = self._group(row)
        for is_foil, more in _branches(row):
            length = len(row.tokens) + len(more)
            if self.is_global:
                places.append(np.minimum(np.arange(length), 1))
            elif self.in_reply is not None:
                in_prompt = self._slots[group, False]
                places.append(np.pad(in_prompt, (0, len(more)), constant_values=self.in_reply))
            else:
                places.append(self._slots[group, is_foil][:length])
        return places

    def unchanged(self, row: Prompt) -> int:
        """How many of the row's first tokens have their own values as their means."""
        return shared_length(row.tokens, self._starts.get(self._group(row), ()))

    def members(self, recording: cache.Recording) -> Iterator[tuple[Index, Index]]:
        """The slots and the recorded rows of the tokens that enter a mean."""
        if self.is_global:
            rows = cache.seen_from(self.side, recording.prompts)
            for row, places in zip(rows, recording.places(self.side), strict=True):
                yield self.of(row)[0][: len(row.tokens)], places[0][: len(row.tokens)]
            return
        aligned = recording.aligned(self.side, run="prompt")
        for row, places in zip(recording.prompts, aligned, strict=True):
            for number, (slots, sequence) in enumerate(zip(self.of(row), places, strict=True)):
                # Each further sequence repeats the prompt, which must count once.
                first = len(row.tokens) if number or self.other_set else 0
                yield slots[first:], sequence[first:]

    def members_of_other_set(self, recording: cache.Recording) -> Iterator[Index]:
        """For each group in turn, a column for each token: its slot, and its recorded row."""
        texts = [row.tokens for row in recording.prompts]
        places = [sequences[0] for sequences in recording.places("prompt")]
        if self.is_global:
            slots = [np.minimum(np.arange(len(text)), 1) for text in texts]
            yield np.stack([np.concatenate(slots), np.concatenate(places)])
        for row in self._one_of_each:
            own = self.of(row)[0][: len(row.tokens)]
            aligned = [
                rows[alignment(row.tokens, text)] for text, rows in zip(texts, places, strict=True)
            ]
            yield np.stack([np.tile(own, len(texts)), np.concatenate(aligned)])

    def _number(self, rows: Sequence[Prompt]) -> None:
        groups = defaultdict[tuple[int, object], list[Prompt]](list)
        for row in rows:
            groups[self._group(row)].append(row)
        self._one_of_each = [members[0] for members in groups.values()]
        starts = cache.Starts()
        shared: dict[object, Index] = {}
        for group, members in groups.items():
            texts = [self._unshifted(row) for row in members]
            self._starts[group] = min(texts)[: shared_length(min(texts), max(texts))]
            shared[group] = starts.number(self._starts[group])
        self._count = len(starts)
        for group, members in groups.items():
            in_prompt = [shared[group], self._new_slots(group[0] - len(shared[group]))]
            branches = [branch for row in members for branch in _branches(row)]
            for is_foil in (False, True):
                lengths = [len(more) for of_foil, more in branches if of_foil == is_foil]
                after = self._new_slots(max(lengths, default=0))
                self._slots[group, is_foil] = np.concatenate([*in_prompt, after])

    def _unshifted(self, row: Prompt) -> Tokens:
        """The averaged text, as far as alignment leaves its tokens where they are."""
        if self.side == "prompt":
            return row.tokens
        if self.other_set:
            return row.tokens[: shared_length(row.tokens[:-1], self._start_of_other_set)]
        if len(row.counterfactual) == len(row.tokens):
            return row.counterfactual
        return row.counterfactual[: row.shared_start]

    @cached_property
    def _start_of_other_set(self) -> Tokens:
        starts = [text[:-1] for text in self.other_set]
        return min(starts)[: shared_length(min(starts), max(starts))]

    def _new_slots(self, count: int) -> Index:
        self._count += count
        return np.arange(self._count - count, self._count)


def _branches(row: Prompt) -> Iterator[tuple[bool, Tokens]]:
    """Whether each continuation is a foil's, and its tokens."""
    for number, more in enumerate(row.continuations):
        yield number >= len(row.answer_continuations), more


def compute_means(
    prompts: Prompts,
    method: str,
    shards: Iterable[tuple[Sequence[Prompt], cache.Stored]],
    derived: Mapping[SiteKey, Derived] = NOTHING_DERIVED,
    read_in_replies: Iterable[tuple[SiteTensors, Index]] = (),
    other_set: Iterable[tuple[Sequence[Prompt], cache.Stored]] = (),
) -> dict[str, Tensor]:
    """Of every recorded site, and of each of `derived`. `other_set` has the shards of that set.

    Sums in float64, so that batches and shards change nothing that float32 can show.
    """
    slots = Slots(prompts, method)
    sums: dict[SiteKey, Tensor] = {}
    counts = np.zeros(len(slots))

    def add(tables: SiteTensors, members: Index) -> None:
        """`members` has a column for each token: its slot, and its row of the tables."""
        nonlocal counts
        counts += np.bincount(members[0], minlength=len(slots))
        pairs, repeats = np.unique(members, axis=1, return_counts=True)
        device = tables[EMBEDDINGS].device
        for chunk in torch.from_numpy(np.vstack([pairs, repeats])).to(device).split(CHUNK, dim=1):
            slot, row, weight = chunk
            for site, values in _values(tables, row, derived):
                if site not in sums:
                    sums[site] = values.new_zeros(len(slots), values.shape[1], dtype=torch.float64)
                sums[site].index_add_(0, slot, values.double() * weight[:, None])

    for rows, stored in () if slots.is_global and slots.other_set else shards:
        recording = cache.Recording(stored, rows, device=None)
        add(recording.tables, np.hstack([np.stack(pair) for pair in slots.members(recording)]))
        del stored, recording  # the next shard may have to be computed
    averaged = 0
    for rows, stored in other_set if slots.other_set else ():
        recording = cache.Recording(stored, rows, device=None)
        averaged += len(rows)
        for of_group in slots.members_of_other_set(recording):
            add(recording.tables, of_group)
        del stored, recording
    if averaged != len(slots.other_set):
        raise ValueError("these means are over the whole other set, and need all its shards")
    for tables, read in read_in_replies:
        beside = {site: table.to(sums[EMBEDDINGS].device) for site, table in tables.items()}
        add(beside, np.stack([np.full_like(read, slots.in_reply), read]))
    divisor = torch.from_numpy(counts[:, None]).to(sums[EMBEDDINGS].device)
    return {cache.name_of(site): total.div_(divisor).float() for site, total in sums.items()}


def _values(
    tables: SiteTensors, rows: Tensor, derived: Mapping[SiteKey, Derived]
) -> Iterator[tuple[SiteKey, Tensor]]:
    take = partial(_take, tables, rows)
    yield from ((site, take(site)) for site in tables if not is_scale(site))
    yield from ((site, derive(take)) for site, derive in derived.items())


def _take(tables: SiteTensors, rows: Tensor, site: SiteKey) -> Tensor:
    return tables[site].index_select(0, rows)
