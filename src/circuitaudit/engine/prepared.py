"""One batch of a runner's rows, ready for any number of interventions."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, TypeVar

import numpy as np

from circuitaudit.engine.backend import Activations, Edit, Intact, Run, Tables
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.cache import seen_from
from circuitaudit.engine.codes import Codes
from circuitaudit.engine.intervention import Intervention, Side
from circuitaudit.engine.masks import constant_edit, edit_of
from circuitaudit.engine.readers import Reader, Values
from circuitaudit.engine.replacements import Source

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner

R = TypeVar("R", bound=Reader)


class Prepared:
    """Its run, its readers and its replacement values are each made when first needed."""

    def __init__(
        self,
        runner: "Runner",
        rows: Sequence[int],
        side: Side,
        intact: Callable[[Side], Intact],
        sources: Callable[[str, Side], list[Source]],
    ) -> None:
        self.runner = runner
        self.rows = rows  # as indices into the runner's
        self.batch = Batch(seen_from(side, [runner.rows[row] for row in rows]), side)
        self._intact, self._sources = intact, sources
        self._run: Run | None = None
        self._readers: dict[type[Reader], Reader] = {}
        self._values: dict[str, list[Activations]] = {}
        self._codes: dict[str, list[Codes]] = {}

    def intact_values(self) -> Activations:
        recording = self.runner.recording
        places = recording.places(self.batch.side)
        sequences = [sequence for row in self.rows for sequence in places[row]]
        return Activations(recording.tables, self.batch.padded(sequences))

    def replacements(self, method: str) -> list[Activations]:
        """Results are averaged over these."""
        if method not in self._values:
            sources = self._sources(method, self.batch.side)
            self._values[method] = [source.values(self.batch, self.rows) for source in sources]
        return self._values[method]

    def codes(self, method: str) -> list[Codes]:
        """As `replacements`, with what dictionaries make of them."""
        if method not in self._codes:
            self._codes[method] = [Codes(values, method) for values in self.replacements(method)]
        return self._codes[method]

    def edits(self, intervention: Intervention) -> list[Edit]:
        batch, runner = self.batch, self.runner
        sources = self._sources(intervention.values, batch.side)
        edits = []
        for source, codes in zip(sources, self.codes(intervention.values), strict=True):
            unchanged = source.unchanged_tokens(batch, self.rows)
            edits.append(
                edit_of(intervention, batch, codes, unchanged, runner.coders, runner.backend.shape)
            )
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
        self, intervention: Intervention, kind: type[Reader], constants: Tables | None = None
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


def _run_on(
    runner: "Runner",
    rows: Sequence[int],
    intact: Callable[[Side], Intact],
    sources: Callable[[str, Side], list[Source]],
    side: Side,
) -> tuple[Batch, Run]:
    prepared = Prepared(runner, rows, side, intact, sources)
    return prepared.batch, prepared.run()
