"""Generates replies under interventions, many rows and runs at a time.

An edit lasts through the reply. Where it takes values from another text, the intact model reads
that text followed by the edited run's reply so far, in step.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cache as memoise
from functools import partial
from itertools import groupby
from math import ceil, inf, nan
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from circuitaudit.digest import digest
from circuitaudit.engine import cache
from circuitaudit.engine.backend import (
    Edit,
    Index,
    Opening,
    Reading,
    SiteKey,
    SiteTensors,
    SiteVectors,
    node_sites,
)
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.edits.edit import edit_of
from circuitaudit.engine.edits.replacements import ReplacementValues
from circuitaudit.engine.edits.taps import edit_taps, relaid
from circuitaudit.engine.footprint import CACHED_BATCHES, LANES
from circuitaudit.engine.intervention import CLEAN, Intervention, Reply, Side
from circuitaudit.engine.lanes import run_in_lanes
from circuitaudit.engine.runner import Prepared, Preparing, Runner
from circuitaudit.methods import DONORS, METHODS
from circuitaudit.tasks.prompts import Generation, Prompt, Tokens

LOGIT_SHARE = 4  # a wave holds the logits of `batch_tokens` over this many tokens
FEW_SEQUENCES = 48  # with fewer, a step mostly waits for the weights, so lanes gain nothing
TOKENS_A_STEP = 128  # of given replies; more would be no faster, and often read in vain
SIDES: tuple[Side, Side] = ("prompt", "counterfactual")
# By run, row and sample. None stands for a reply whose logits were not finite.
Decoded = list[list[list[Tokens | None]]]


def generate(runner: Runner, interventions: Sequence[Intervention]) -> list[list[list[Reply]]]:
    """For each intervention and row, its samples: for one donor after another, if it has any."""
    replies = decode(runner, interventions)
    losses = cross_entropies(runner, interventions, replies)
    return [
        [
            [Reply(reply, losses.get((row, reply), nan)) for reply in own]
            for row, own in enumerate(run)
        ]
        for run in replies
    ]


def decode(runner: Runner, interventions: Sequence[Intervention]) -> Decoded:
    """As `generate`, the tokens alone."""
    replies: Decoded = [[[] for _ in runner.rows] for _ in interventions]
    runs = dict(enumerate(interventions))
    shuffled = {
        number: replace(runs.pop(number), values="resample")
        for number, intervention in enumerate(interventions)
        if intervention.values != CLEAN and METHODS[intervention.values].takes_donors
    }
    total, done = len(runner.rows) * (len(runs) + DONORS * len(shuffled)), 0

    def decode_wave(wave: Sequence[_Sequence]) -> None:
        nonlocal done
        _Wave(wave).decode()
        done += len(wave)
        runner.progress(done / (total * generation_of(runner).samples))

    for turn in range(-1, DONORS if shuffled else 0):
        on, chosen = (runner, runs) if turn < 0 else (with_donors(runner, turn), shuffled)
        for preparing in on.preparing():
            alike = _sequences(on, preparing, chosen)
            _in_waves(on, alike, decode_wave)
            for each in (each for sequences in alike for each in sequences):
                replies[each.number][each.row].append(each.reply)
    return replies


def generation_of(runner: Runner) -> Generation:
    assert runner.prompts.generation is not None
    return runner.prompts.generation


def reads_other_side(run: Intervention) -> bool:
    return run.values == CLEAN or METHODS[run.values].values == "paired"


def with_donors(runner: Runner, turn: int) -> Runner:
    """Each row has one of its donors as its counterfactual."""
    rows = [replace(row, counterfactual=runner.donors(row)[turn]) for row in runner.rows]
    sites = list(runner.recording.tables)
    recorded = cache.record(runner.backend, rows, SIDES, runner.batch_tokens, sites)
    return replace(runner, rows=rows, activations=recorded)


# Which sequences are read together.


@dataclass(eq=False)
class _Text:
    """A prompt of a batch, and its reply."""

    prepared: Prepared
    place: int  # in the batch
    reply: Tokens | None

    @property
    def row(self) -> int:
        return self.prepared.rows[self.place]

    @property
    def size(self) -> int:
        """The most tokens that it adds to key-value caches."""
        return len(self.prepared.batch.prompts[self.place].tokens) + len(self.reply or ())


@dataclass(eq=False)
class _Sequence(_Text):
    """One whose reply is yet to be generated."""

    number: int  # of its intervention
    intervention: Intervention
    sample: int
    other: Prepared | None  # the same rows on the other side, if its edit takes values from there

    @property
    def size(self) -> int:
        runner = self.prepared.runner
        row = runner.rows[self.row]
        readings = 1 + (self.other is not None) + self.intervention.frozen_norms
        longest = max(len(row.tokens), len(row.counterfactual))
        return readings * (longest + generation_of(runner).tokens)


T = TypeVar("T", bound=_Text)


def _sequences(
    runner: Runner, preparing: Preparing, runs: dict[int, Intervention]
) -> list[list[_Sequence]]:
    """In lists that can each share a forward pass."""
    batches, other_side = memoise(preparing), memoise(Prepared.other_side)
    alike = defaultdict[Hashable, list[_Sequence]](list)
    for number, run in runs.items():
        is_in_step = reads_other_side(run)
        for prepared in batches(run.on, run.rows):
            other = other_side(prepared) if is_in_step else None
            prepared.sources(run.values)  # made now, while all cores can work on them
            is_alone = run.circuit.is_edges or "link" in run.circuit.kinds
            apart = (number, prepared) if is_alone else None
            alike[is_in_step, run.frozen_norms, apart] += [
                _Sequence(prepared, place, None, number, run, sample, other)
                for place in range(len(prepared.rows))
                for sample in range(generation_of(runner).samples)
            ]
    # The runs on one batch come together, since they share what lies under their edits.
    return [sorted(each, key=lambda text: text.prepared.rows[0]) for each in alike.values()]


def _in_waves(
    runner: Runner, alike: Sequence[list[T]], read: Callable[[Sequence[T]], None]
) -> None:
    waves = [wave for texts in alike if texts for wave in _waves(runner, texts)]
    tasks = [partial(torch.no_grad()(read), wave) for wave in waves]
    if len(tasks) == 1:
        tasks[0]()  # with all threads
    else:
        run_in_lanes(tasks, runner.backend)


def _waves(runner: Runner, texts: list[T]) -> Iterator[list[T]]:
    """Runs of about equal size, whose caches fit. As batches, they do not depend on the cores."""
    budget = CACHED_BATCHES * runner.batch_tokens
    most = ceil(runner.batch_tokens / LOGIT_SHARE)
    sizes = [text.size for text in texts]
    count = ceil(max(len(texts) * max(sizes) / budget, len(texts) / most))
    if runner.backend.takes_lanes and len(texts) > FEW_SEQUENCES:
        count = LANES * ceil(count / LANES)
    if max(sizes) < 2 * min(sizes):
        most = ceil(len(texts) / count)
    start = longest = 0
    for index, size in enumerate(sizes):
        longest = max(longest, size)
        held = index - start
        if held and (held == most or held * longest > budget):
            yield texts[start:index]
            start, longest = index, size
    yield texts[start:]


def _places(texts: Sequence[_Text]) -> Index:
    return np.array([text.place for text in texts])


# Decoding.


class _Wave:
    """Sequences that take their steps together. Those of one run and batch are a group."""

    def __init__(self, sequences: Sequence[_Sequence]) -> None:
        self._sequences = sequences
        self._runner = sequences[0].prepared.runner
        self._generation = generation_of(self._runner)
        by_run = groupby(sequences, lambda each: (each.number, each.prepared))
        self._groups = [list(group) for _, group in by_run]
        self._group_of = np.repeat(range(len(self._groups)), list(map(len, self._groups)))
        self._live = np.arange(len(sequences))
        # A reply's token is at `end`, and is neither the first token nor at a named position.
        names = self._runner.rows[0].places
        self._reply_row = Prompt((0, 0), (0, 0), positions=dict.fromkeys(names, 0))

    def decode(self) -> None:
        """Gives each sequence its reply."""
        first, backend = self._sequences[0], self._runner.backend
        edited = self._begin(lambda each: each.prepared, is_edited=True)
        other = self._begin(lambda each: each.other or each.prepared) if first.other else None
        is_frozen, has_leaves = first.intervention.frozen_norms, bool(first.intervention.leaves)
        own = self._begin(lambda each: each.prepared) if is_frozen or has_leaves else None
        sites = self._replaced_sites() if other else []
        for each in self._sequences:
            each.reply = ()

        logits = edited.first_logits()
        for step in range(self._generation.tokens):
            tokens, going = self._choose(logits, step)
            if not len(going) or step + 1 == self._generation.tokens:
                return
            if len(going) < len(self._live):
                self._live = self._live[going]
                for reading in filter(None, (edited, other, own)):
                    reading.keep(going)
            values = other.watch(tokens, sites) if other else None
            scales = own.watch(tokens, backend.scales) if own and is_frozen else None
            edits = list(self._edits(values))
            if own and has_leaves:  # an edit of edges is alone in its wave
                seen = own.watch(tokens, node_sites(backend.shape))
                tables = {site: value.flatten(0, 1) for site, value in seen.items()}
                intact_values = SiteVectors(tables, np.arange(len(tokens))[:, None])
                edits = [replace(edit, intact=intact_values) for edit in edits]
            logits = edited.read(tokens, edits, scales)[:, 0]

    def _begin(self, on: Callable[[_Sequence], Prepared], is_edited: bool = False) -> Reading:
        openings = []
        for group in self._groups:
            prepared = on(group[0])
            edit = prepared.edits(group[0].intervention)[0] if is_edited else None
            openings.append(Opening(prepared.run(), _places(group), edit))
        return self._runner.backend.begin(openings, room=self._generation.tokens - 1)

    def _choose(self, logits: Tensor, step: int) -> tuple[Tensor, Index]:
        """Extends the replies. Returns the tokens, [B, 1], and places of those that go on."""
        live = [self._sequences[index] for index in self._live.tolist()]
        draws = [(self._runner.rows[each.row].tokens, each.sample, step) for each in live]
        best, chosen = preferences(logits.float(), self._generation, draws).max(-1)
        tokens = torch.where(best.isfinite(), chosen, -1).tolist()
        going = []
        for place, (each, token) in enumerate(zip(live, tokens, strict=True)):
            if token < 0:
                each.reply = None
            elif token not in self._generation.stop:
                each.reply = (*(each.reply or ()), token)
                going.append(place)
        return chosen[going, None], np.array(going, dtype=np.int64)

    def _edits(self, in_step: SiteTensors | None) -> Iterator[Edit]:
        """Of the next token, for each group that is left. `in_step` has the other texts' values."""
        read = {site: value.flatten(0, 1) for site, value in (in_step or {}).items()}
        groups = self._group_of[self._live]
        for number in np.unique(groups):
            first = self._groups[number][0]
            tables: SiteTensors = read
            rows = np.flatnonzero(groups == number)
            if in_step is None:
                (source,) = first.prepared.sources(first.intervention.values)
                tables, rows = source.tables, np.full(len(rows), source.in_reply)
            yield self._edit(first.intervention, tables, rows)

    def _edit(self, intervention: Intervention, tables: SiteTensors, rows: Index) -> Edit:
        """[B, 1], with the replacement values at these rows of the tables."""
        runner = self._runner
        batch = Batch([self._reply_row] * len(rows))
        values = SiteVectors(tables, np.stack([rows, rows], axis=1))
        codes = ReplacementValues(values, intervention.values)
        unchanged = np.zeros_like(batch.valid)
        circuit = intervention.circuit
        if drawn := [node for node in circuit.nodes if node.is_drawn]:  # among the prompt's tokens
            intervention = replace(intervention, circuit=circuit.without(drawn))
        edit = edit_of(intervention, batch, codes, unchanged, runner.coders, runner.backend.shape)
        return relaid(edit, 2 * np.arange(len(rows))[:, None] + 1)

    def _replaced_sites(self) -> list[SiteKey]:
        sites: set[SiteKey] = set()
        for group in self._groups:
            edit = self._edit(group[0].intervention, {}, np.zeros(1, dtype=np.int64))
            is_of_nodes = edit.edges is None
            sites.update(edit_taps(edit) if is_of_nodes else node_sites(self._runner.backend.shape))
            sites.update(edit.links.sites if edit.links else ())
        return sorted(sites)


def preferences(
    logits: Tensor, generation: Generation, draws: Sequence[tuple[Tokens, int, int]]
) -> Tensor:
    """What decoding takes the largest of. A draw is a row's prompt, a sample's number and a step.

    Sampling adds Gumbel noise, so rounding changes a token only in a near tie, as when greedy.
    """
    if not generation.temperature:
        return logits
    noise = {}
    for draw in set(draws):
        rng = np.random.default_rng(list(digest(generation.seed, *draw).encode()))
        # Minus the log of an exponential number is a Gumbel one.
        noise[draw] = torch.from_numpy(rng.standard_exponential(logits.shape[-1])).float().log_()
    logs = torch.stack([noise[draw] for draw in draws]).to(logits.device)
    return logits - generation.temperature * logs


# How likely the intact model finds a reply.


@dataclass(eq=False)
class _Scored(_Text):
    enough: float  # the reading stops once its mean loss is sure to be over this


def cross_entropies(
    runner: Runner, interventions: Sequence[Intervention], decoded: Decoded
) -> dict[tuple[int, Tokens | None], float]:
    """By row and reply: the mean, after the prompt or the counterfactual, whichever is lower."""
    given_on: dict[tuple[int, Tokens | None], Side] = {}
    for run, rows in zip(interventions, decoded, strict=True):
        given_on |= {(row, reply): run.on for row, own in enumerate(rows) for reply in own if reply}
    lowest = dict.fromkeys(given_on, inf)
    for preparing in runner.preparing():
        # The text that gave a reply mostly fits it better, so the other is seldom read to the end.
        for is_own in (True, False) if runner.prompts.has_contrast else (True,):
            texts: dict[tuple[Tokens, Tokens | None], _Scored] = {}
            asked = {}
            for side in SIDES:
                replies = defaultdict[int, list[Tokens | None]](list)
                for row, reply in (key for key, on in given_on.items() if (on == side) == is_own):
                    replies[row].append(reply)
                for prepared in preparing(side, frozenset(replies)) if replies else ():
                    for place, row in enumerate(prepared.rows):
                        for reply in replies[row]:
                            key = prepared.batch.prompts[place].tokens, reply
                            text = texts.setdefault(key, _Scored(prepared, place, reply, 0.0))
                            text.enough = max(text.enough, lowest[row, reply])
                            asked[row, reply] = text
            losses = _mean_losses(runner, list(texts.values()))
            lowest |= {key: min(losses[text], lowest[key]) for key, text in asked.items()}
    return lowest


def _mean_losses(runner: Runner, texts: list[_Scored]) -> dict[_Scored, float]:
    losses: dict[_Scored, float] = {}

    def read(wave: Sequence[_Scored]) -> None:
        losses.update(zip(wave, _read_wave(runner, wave), strict=True))

    _in_waves(runner, [sorted(texts, key=lambda text: text.prepared.rows[0])], read)
    return losses


def _read_wave(runner: Runner, wave: Sequence[_Scored]) -> list[float]:
    lengths = np.array([len(text.reply or ()) for text in wave])
    is_token = np.arange(lengths.max()) < lengths[:, None]
    replies = np.zeros(is_token.shape, dtype=np.int64)
    replies[is_token] = np.concatenate([text.reply or () for text in wave])
    openings = [
        Opening(prepared.run(), _places(list(group)))
        for prepared, group in groupby(wave, lambda text: text.prepared)
    ]
    reading = runner.backend.begin(openings, room=int(lengths.max()) - 1)
    losses = np.zeros(replies.shape)
    losses[:, :1] = _losses(reading.first_logits()[:, None], replies[:, :1])
    most = runner.batch_tokens / LOGIT_SHARE
    enough = lengths * [text.enough for text in wave]
    live, done = np.arange(len(wave)), 1
    while len(going := np.flatnonzero(((lengths > done) & (losses.sum(1) <= enough))[live])):
        if len(going) < len(live):
            reading.keep(going)
            live = live[going]
        # No further than the shortest, which may end where the model's context does.
        stop = min(done + ceil(min(most, TOKENS_A_STEP) / len(live)), lengths[live].min())
        logits = reading.read(torch.from_numpy(replies[live, done - 1 : stop - 1]))
        losses[live, done:stop] = _losses(logits, replies[live, done:stop])
        done = stop
    means: list[float] = (losses.sum(1) / lengths).tolist()
    return means


def _losses(logits: Tensor, tokens: Index) -> NDArray[np.float32]:
    picked = torch.from_numpy(tokens[..., None]).to(logits.device)
    return -logits.float().log_softmax(-1).gather(-1, picked)[..., 0].cpu().numpy()
