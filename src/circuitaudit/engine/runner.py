"""Runs a list of interventions on a backend, batch by batch."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache as memoise
from functools import cached_property, partial
from typing import Any, TypeVar

import numpy as np
import torch

from circuitaudit.engine import cache
from circuitaudit.engine.backend import Backend, Edit, Intact, Run, SiteTensors, SiteVectors
from circuitaudit.engine.batch import Batch, cut
from circuitaudit.engine.cache import seen_from
from circuitaudit.engine.edits import replacements
from circuitaudit.engine.edits.bases import LoadedBasis
from circuitaudit.engine.edits.edit import constant_edit, edit_of
from circuitaudit.engine.edits.means import Slots
from circuitaudit.engine.edits.replacements import Replacement, ReplacementValues
from circuitaudit.engine.footprint import INTACT_BYTES, LANES, intact_bytes_per_token
from circuitaudit.engine.intervention import CLEAN, Intervention, Side
from circuitaudit.engine.lanes import run_in_lanes
from circuitaudit.engine.outcomes import Outcome, Score, Values
from circuitaudit.methods import METHODS, OPTIMAL
from circuitaudit.tasks.prompts import Donors, Prompt, Prompts, Tokens, unshared_sizes

R = TypeVar("R", bound=Outcome)


class Prepared:
    """Its run, its readers and its replacement values are each made when first needed."""

    def __init__(
        self,
        runner: "Runner",
        rows: Sequence[int],
        side: Side,
        intact: Callable[[Side], Intact],
        sources: Callable[[str, Side], list[Replacement]],
    ) -> None:
        self.runner = runner
        self.rows = rows  # as indices into the runner's
        self.batch = Batch(seen_from(side, [runner.rows[row] for row in rows]), side)
        self._intact, self._sources = intact, sources
        self._run: Run | None = None
        self._readers: dict[type[Outcome], Outcome] = {}
        self._values: dict[str, list[SiteVectors]] = {}
        self._codes: dict[str, list[ReplacementValues]] = {}

    def intact_values(self) -> SiteVectors:
        recording = self.runner.recording
        places = recording.places(self.batch.side)
        sequences = [sequence for row in self.rows for sequence in places[row]]
        return SiteVectors(recording.tables, self.batch.padded(sequences))

    def other_side(self) -> "Prepared":
        side: Side = "counterfactual" if self.batch.side == "prompt" else "prompt"
        return Prepared(self.runner, self.rows, side, self._intact, self._sources)

    def sources(self, method: str) -> list[Replacement]:
        return self._sources(method, self.batch.side)

    def replacements(self, method: str) -> list[SiteVectors]:
        """Results are averaged over these."""
        if method not in self._values:
            sources = self.sources(method)
            self._values[method] = [source.values(self.batch, self.rows) for source in sources]
        return self._values[method]

    def codes(self, method: str) -> list[ReplacementValues]:
        """As `replacements`, with what dictionaries make of them."""
        if method not in self._codes:
            self._codes[method] = [
                ReplacementValues(values, method) for values in self.replacements(method)
            ]
        return self._codes[method]

    def edits(self, intervention: Intervention) -> list[Edit]:
        batch, runner = self.batch, self.runner
        sources = self.sources(intervention.values)
        edits = []
        for source, codes in zip(sources, self.codes(intervention.values), strict=True):
            unchanged = source.unchanged_tokens(batch, self.rows)
            edits.append(
                edit_of(intervention, batch, codes, unchanged, runner.coders, runner.backend.shape)
            )
        if intervention.leaves:
            return [replace(edit, intact=self.intact_values()) for edit in edits]
        return edits

    def run(self) -> Run:
        if self._run is None:
            batch = self.batch
            self._run = self._intact(batch.side).start(
                batch.tokens(), batch.valid, self.intact_values()
            )
        return self._run

    def reader(self, kind: type[R]) -> R:
        runner = self.runner
        # Not a method of this object: a cycle would keep the batch's tensors after their use.
        runs = partial(_run_on, runner, self.rows, self._intact, self._sources)
        return kind(self.batch, runner.prompts.metric, runner.backend, runs)

    def measure(
        self, intervention: Intervention, kind: type[Outcome], constants: SiteTensors | None = None
    ) -> Values:
        """`constants` are those of optimal ablation."""
        if kind not in self._readers:
            self._readers[kind] = self.reader(kind)
        reader = self._readers[kind]
        if constants is not None:
            shape = self.runner.backend.shape
            return reader.read(
                self.run(), constant_edit(intervention, self.batch, constants, shape)
            )
        return np.mean([reader.read(self.run(), edit) for edit in self.edits(intervention)], axis=0)


# Some rows of a span, or else all of them, in batches on one side.
Preparing = Callable[[Side, frozenset[int] | None], list[Prepared]]


def _run_on(
    runner: "Runner",
    rows: Sequence[int],
    intact: Callable[[Side], Intact],
    sources: Callable[[str, Side], list[Replacement]],
    side: Side,
) -> tuple[Batch, Run]:
    prepared = Prepared(runner, rows, side, intact, sources)
    return prepared.batch, prepared.run()


@dataclass
class _Kept:
    """What is dear to make, and so outlives a call. It depends on no setting but the seed."""

    recording: cache.Recording | None = None
    intact: dict[range, Intact] = field(default_factory=dict)  # of one span at most
    donated: dict[int, list[Replacement]] = field(default_factory=dict)  # by seed, for one at most


@dataclass(frozen=True)
class Runner:
    """It keeps the intact run between calls.

    Rows whose intact run would take more than `intact_bytes` are taken in spans that each fit.
    """

    backend: Backend
    prompts: Prompts  # the whole task, over which means and donors range
    rows: Sequence[Prompt]  # those to run
    activations: cache.Stored  # of `rows`
    means: Mapping[str, cache.Stored] = field(default_factory=dict)  # by method
    seed: int = 0
    batch_tokens: int = 1024
    progress: Callable[[float], None] = lambda share: None
    intact_bytes: int = INTACT_BYTES
    coders: Mapping[str, LoadedBasis] = field(default_factory=dict)  # dictionaries and directions
    constants: Callable[[Intervention], SiteTensors] | None = None  # those of optimal ablation

    _kept: _Kept = field(default_factory=_Kept, init=False, repr=False)

    def using(self, **settings: Any) -> "Runner":
        """One that shares the intact run, with other means, seed, coders, constants or progress."""
        other = replace(self, **settings)
        object.__setattr__(other, "_kept", self._kept)
        return other

    @property
    def recording(self) -> cache.Recording:
        if self._kept.recording is None:
            self._kept.recording = cache.Recording(self.activations, self.rows, self.backend.device)
        return self._kept.recording

    def measure(
        self, interventions: Sequence[Intervention], reader: type[Outcome] = Score
    ) -> list[Values]:
        """One array for each intervention."""
        sources = memoise(self._sources)
        constants: dict[int, SiteTensors] = {}
        alike = defaultdict[tuple[Side, frozenset[int] | None], list[int]](list)
        for number, intervention in enumerate(interventions):
            alike[intervention.on, intervention.rows].append(number)
            # Values are made now, while all cores can work on them.
            if intervention.values == OPTIMAL:
                assert self.constants is not None
                constants[number] = self.constants(intervention)
            else:
                sources(intervention.values, intervention.on)
        total = sum(len(self.rows if run.rows is None else run.rows) for run in interventions)
        results: list[dict[int, Values]] = [{} for _ in interventions]  # by a batch's first row
        done = 0

        @torch.no_grad()
        def measure_one(prepared: Prepared, number: int) -> None:
            nonlocal done
            values = prepared.measure(interventions[number], reader, constants.get(number))
            results[number][prepared.rows[0]] = values
            done += len(prepared.rows)
            self.progress(done / total)

        def tasks(span: range) -> Iterator[Callable[[], None]]:
            intact = memoise(partial(self._intact_of, span))
            for side in {side for side, _ in alike}:
                intact(side)  # likewise
            for (side, rows), numbers in alike.items():
                for batch in self._batches(span, side, rows):
                    prepared = Prepared(self, batch, side, intact, sources)
                    yield from (partial(measure_one, prepared, number) for number in numbers)

        for span in self._spans:
            run_in_lanes(tasks(span), self.backend)
        return [
            self._joined(parts, run.rows) for parts, run in zip(results, interventions, strict=True)
        ]

    def prepared(self, side: Side = "prompt") -> Iterator[Prepared]:
        """All rows in order, in batches that a pass over all of [B, T] can take."""
        sources = memoise(self._sources)
        for span in self._spans:
            intact = memoise(partial(self._intact_of, span))
            for part in cut(cache.seen_from(side, self._rows_of(span)), self.batch_tokens):
                yield Prepared(self, span[part], side, intact, sources)

    def preparing(self) -> Iterator[Preparing]:
        """For each span in turn."""
        sources = memoise(self._sources)

        def batches(
            span: range, intact: Callable[[Side], Intact], side: Side, rows: frozenset[int] | None
        ) -> list[Prepared]:
            intact(side)  # made now, while all cores can work on it
            parts = self._batches(span, side, rows)
            return [Prepared(self, part, side, intact, sources) for part in parts]

        for span in self._spans:
            yield partial(batches, span, memoise(partial(self._intact_of, span)))

    def donors(self, row: Prompt) -> list[Tokens]:
        return self._donors.of(row)

    @cached_property
    def _donors(self) -> Donors:
        return Donors(self.prompts, self.seed)

    @property
    def _intact_tokens(self) -> int:
        fitting = self.intact_bytes // intact_bytes_per_token(self.backend.shape)
        return max(fitting, self.batch_tokens)

    @cached_property
    def _spans(self) -> list[range]:
        every = range(len(self.rows))
        if not self.backend.shares_tokens:
            return [every]  # a library keeps nothing of the intact run
        return [every[part] for part in cut(self.rows, self._intact_tokens, shares_tokens=True)]

    def _batches(self, span: range, side: Side, chosen: frozenset[int] | None) -> list[list[int]]:
        rows = [row for row in span if chosen is None or row in chosen]
        if not rows:
            return []
        # Rounding follows the batches, so they must not depend on the cores. Runs on a few rows
        # come many at a time, and fill the lanes without being cut.
        multiple = LANES if self.backend.takes_lanes and chosen is None else 1
        prompts = cache.seen_from(side, self._rows_of(rows))
        parts = cut(prompts, self.batch_tokens, multiple, self.backend.shares_tokens)
        return [rows[part] for part in parts]

    def _rows_of(self, indices: Sequence[int]) -> list[Prompt]:
        return [self.rows[index] for index in indices]

    def _intact_of(self, span: range, side: Side) -> Intact:
        def resumed() -> Intact:
            places = self.recording.places(side)
            sequences = [sequence for row in span for sequence in places[row]]
            return self.backend.resume(self.recording.tables, sequences)

        if side == "counterfactual":
            if 2 * sum(unshared_sizes(self._rows_of(span))) > self._intact_tokens:
                self._kept.intact.clear()  # there is no room for both
            return resumed()  # few jobs run on it
        if span not in self._kept.intact:
            self._kept.intact.clear()
            self._kept.intact[span] = resumed()
        return self._kept.intact[span]

    def _sources(self, method: str, run: Side) -> list[Replacement]:
        if method == CLEAN:
            return [replacements.recorded(self.recording, "prompt", run)]
        values = METHODS[method].values
        if values == "zeros":
            return [replacements.zeros(self.recording, run)]
        if values == "mean":
            slots, device = Slots(self.prompts, method), self.backend.device
            means = replacements.means(self.means[method], slots, self.rows, device)
            return [means if run == "prompt" else means.mirrored(self.rows)]
        if run != "prompt":
            raise ValueError(f"{method} has no values for a run on the counterfactual")
        if values == "paired":
            return [replacements.recorded(self.recording, "counterfactual", run)]
        if values == "donors":
            if self.seed not in self._kept.donated:
                self._kept.donated.clear()
                self._kept.donated[self.seed] = replacements.donated(
                    self.backend, self.recording, self.donors, self.batch_tokens
                )
            return self._kept.donated[self.seed]
        raise ValueError(f"{method} has no values until they are fitted")

    def _joined(self, by_first_row: dict[int, Values], rows: frozenset[int] | None) -> Values:
        parts = [by_first_row[row] for row in sorted(by_first_row)]
        if rows is None:
            return np.concatenate(parts)
        values = np.concatenate(parts or [np.zeros(0)])
        joined = np.full((len(self.rows), *values.shape[1:]), np.nan)
        joined[sorted(rows)] = values
        return joined
