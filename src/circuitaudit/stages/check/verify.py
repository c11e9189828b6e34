"""Runs a probe on a few prompts, on the incremental backend and through nnsight, and compares.

The probe has a claim's kinds of part and none of its parts, so one job serves all such claims.
The library holds the weights in the study's dtype, and computes in float32. Where that disagrees,
it computes in float64 as well, since some models' float32 runs differ by rounding alone.
Rounding can also flip a reply's token, so replies are decoded once, and teacher-forced on both.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import cycle, islice
from typing import TYPE_CHECKING, cast

import numpy as np
import pandas as pd

from circuitaudit.analysis.scores import Values, has_diverged
from circuitaudit.circuits.bases import Basis, Site
from circuitaudit.circuits.graph import all_nodes, source_index, sources_before
from circuitaudit.circuits.parts import PORTS, Circuit, Edge, Node
from circuitaudit.engine.intervention import (
    Addition,
    Intervention,
    Reply,
    intact,
    knockout,
    restoration,
)
from circuitaudit.errors import AuditError
from circuitaudit.jobs.files import stored_means, stored_prompts
from circuitaudit.jobs.measuring import ModelStage, scores_of
from circuitaudit.jobs.setup import ModelSetup, Units
from circuitaudit.jobs.stage import File, Job
from circuitaudit.methods import DONORS, METHODS, OPTIMAL, STRENGTHS
from circuitaudit.metrics import metric_named
from circuitaudit.models.config import Shape
from circuitaudit.stages.measure.ablate import ablations
from circuitaudit.stages.measure.cross_entropy import token_losses
from circuitaudit.stages.measure.nodes import backups
from circuitaudit.stages.measure.steer import on_task
from circuitaudit.stages.prepare.activations import BASELINES
from circuitaudit.storage import store
from circuitaudit.tasks.prompts import Prompts

if TYPE_CHECKING:
    from circuitaudit.engine.backend import Backend
    from circuitaudit.engine.libraries.nnsight_backend import NnsightBackend
    from circuitaudit.engine.runner import Runner


# As a share of the values' size, or of 1 if they are smaller.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.25}
# Stored values may lie this many times as far from float64's as the library's float32 ones do.
ROUNDING_FACTOR = 3
FROZEN = "knockout_frozen_norm"
LOSSES = ("ce_full", "ce_ablated")
REPLY_CE = "reply_ce"
# Runs of one kind round alike, so they pool their few rows. All others are the task's scores.
KINDS = {FROZEN: "frozen", "backup": "backup"} | dict.fromkeys([*LOSSES, REPLY_CE], "loss")
SAMPLE_ROWS = 4
SAMPLE_TOKENS = 2048  # fewer rows are taken where they would hold more
REPLY_ROWS, REPLY_TOKENS = 2, 8  # each token gives a number, as a row does elsewhere
PROBED_UNITS = 512  # of a dictionary, or of a layer's neurons
PROBED_ENDS = 24  # the heads and MLPs that a probe's edges join
Replies = Mapping[str, list[Reply]]  # by run, one for each row


@dataclass(frozen=True)
class Repeated:
    """A library's values, by run."""

    values: Mapping[str, Values]
    margins: Mapping[str, Values] = field(default_factory=dict)  # behind an accuracy


def compare(
    stored: Mapping[str, Values], single: Repeated, double: Repeated | None, tolerance: float
) -> pd.DataFrame:
    """One row for each run. `double`, the repeat in float64, decides where it is given."""
    judge = double or single
    rounding = _rounding(single.values, judge.values)
    margin_rounding = _rounding(single.margins, judge.margins)
    rows = []
    for run, found in judge.values.items():
        ours = stored[run]
        if run in judge.margins:
            # A near tie may fall either way; among donors it does not show in their mean.
            is_clear = np.abs(judge.margins[run]) > tolerance + margin_rounding[run]
            is_clear &= ~np.isclose(np.abs(ours - found), 1 / DONORS)
            ours, found, rounding[run] = ours[is_clear], found[is_clear], 0.0
        size = np.abs(found[np.isfinite(found)]).max(initial=1.0)
        has_gaps = (np.isfinite(ours) != np.isfinite(found)).any()
        difference = np.inf if has_gaps else _largest_difference(ours, found)
        allowed = tolerance * size + rounding[run]
        rows.append((run, difference, allowed, "float64" if double else "float32"))
    return pd.DataFrame(rows, columns=["run", "difference", "allowed", "precision"])


def disagreements(table: pd.DataFrame) -> pd.DataFrame:
    return table[table["difference"] > table["allowed"]]


def _rounding(single: Mapping[str, Values], double: Mapping[str, Values]) -> dict[str, float]:
    """What rounding alone may explain in each run."""
    largest: dict[str, float] = {}
    for run in single:
        kind = KINDS.get(run, "score")
        largest[kind] = max(largest.get(kind, 0.0), _largest_difference(single[run], double[run]))
    largest["frozen"] = max(largest.get("frozen", 0.0), largest.get("score", 0.0))
    return {run: ROUNDING_FACTOR * largest[KINDS.get(run, "score")] for run in single}


def _largest_difference(first: Values, second: Values) -> float:
    both = np.isfinite(first) & np.isfinite(second)
    return float(np.abs(first[both] - second[both]).max(initial=0.0))


def sample_of(prompts: Prompts, rows: tuple[int, int]) -> list[int]:
    """Spread over a shard. Its last row is always taken, since it lies deepest in the tables."""
    start, stop = rows
    longest = max(len(row.tokens) for row in prompts.rows[start:stop])
    most = REPLY_ROWS if prompts.generation else SAMPLE_ROWS
    count = min(most, SAMPLE_TOKENS // longest)
    return sorted({*np.linspace(start, stop - 1, count).astype(int).tolist()[:-1], stop - 1})


class Verify(ModelStage):
    outputs = {"differences": "measurements/verify/{key}.parquet"}

    checked: ModelSetup  # `model` is the library's
    rows: tuple[int, int]
    sample: list[int]  # those of them that are compared
    activations: File
    kinds: list[str]  # of those that need no basis
    bases: list[Basis]
    intact_below: int
    complement: str
    units: Units
    method: str
    means: File | None  # under optimal ablation, those that stand in for fitted constants
    seed: int
    has_scores: bool  # False if cross-entropy runs alone
    is_graded: bool = False
    is_steered: bool = False

    def passes(self) -> float:
        return 20

    def share_of_rows(self) -> float:
        return len(self.sample) / len(range(*self.rows))

    def check_unchanged(self) -> None:
        super().check_unchanged()
        self.units.check_unchanged()

    def run(self, job: Job) -> None:
        from circuitaudit.jobs.resident import RESIDENT

        replies = self._replies()
        ours = self._by_incremental(replies)
        if FROZEN in ours and has_diverged(ours[FROZEN], ours["intact"], near=True):
            del ours[FROZEN]  # there, rounding is amplified without bound
        tolerance = TOLERANCES[self.model.dtype]
        RESIDENT.drop_runner()
        library = cast("NnsightBackend", RESIDENT.backend(self.model))
        single = self._by_library(library, "float32", list(ours), replies)
        table = compare(ours, single, None, tolerance)
        if not disagreements(table).empty:
            double = self._by_library(library, "float64", list(ours), replies)
            table = compare(ours, single, double, tolerance)
        if not disagreements(table).empty:
            worst = disagreements(table).iloc[0]
            raise AuditError(
                f"the incremental backend and nnsight disagree on the run '{worst['run']}' by "
                f"{worst['difference']:.3g}, where {worst['allowed']:.3g} is allowed, so the claim "
                "gets no numbers. Set `engine: {backend: nnsight, dtype: float32}`; if the dtype "
                "was float32 already, please report this."
            )
        job.write_tables(differences=table)

    def _replies(self) -> Replies:
        """The incremental backend's. Any task that is scored without replies has none."""
        from circuitaudit.engine.replies import generate
        from circuitaudit.jobs.resident import RESIDENT

        if not (self.has_scores and stored_prompts(self.prompts).generation):
            return {}
        runner, runs = self._for_replies(self._sample_runner(RESIDENT.backend(self.checked)))
        by_run = zip(runs, generate(runner, list(runs.values())), strict=True)
        return {name: [samples[0] for samples in rows] for name, rows in by_run}

    def _for_replies(self, runner: "Runner") -> tuple["Runner", dict[str, Intervention]]:
        """With one short reply for each row, and so with one donor."""
        from circuitaudit.engine.replies import generation_of, with_donors

        generation = generation_of(runner)
        short = replace(generation, tokens=min(generation.tokens, REPLY_TOKENS), samples=1)
        runs = self._runs(runner)
        if METHODS[self.method].takes_donors:
            runner = with_donors(runner, 0)
            own = [name for name, run in runs.items() if run.values == self.method]
            runs |= {name: replace(runs[name], values="resample") for name in own}
        return runner.using(prompts=replace(runner.prompts, generation=short)), runs

    def _teacher_forced(
        self, runner: "Runner", replies: Replies, is_ours: bool
    ) -> dict[str, Values]:
        """The lead of our best token at each step, or of the decoded one in the library."""
        from circuitaudit.engine.teacher_forcing import leads, reply_cross_entropies

        runner, runs = self._for_replies(runner)
        tokens = {name: [reply.tokens or () for reply in rows] for name, rows in replies.items()}
        values = {name: leads(runner, runs[name], tokens[name], is_ours) for name in replies}
        if is_ours:
            return values | {
                REPLY_CE: np.array([each.cross_entropy for each in replies["knockout"]])
            }
        return values | {REPLY_CE: reply_cross_entropies(runner, tokens["knockout"])}

    def _by_incremental(self, replies: Replies) -> dict[str, Values]:
        """The scores come from the stored shard, as a claim's do."""
        from circuitaudit.jobs.resident import RESIDENT

        if replies:
            runner = self._sample_runner(RESIDENT.backend(self.checked))
            return self._teacher_forced(runner, replies, is_ours=True) | self._other_outcomes(
                runner
            )
        on_shard = RESIDENT.runner(self.checked, self.prompts, self.rows, self.activations)
        rows = [row - self.rows[0] for row in self.sample]
        planned = self._runs(on_shard)
        on_sample = {name: replace(run, rows=frozenset(rows)) for name, run in planned.items()}
        scores = scores_of(self._prepared(on_shard), on_sample)
        values = {name: found[rows] for name, found in scores.items()}
        del on_shard
        RESIDENT.drop_runner()  # a few long prompts are as large as the shard
        return values | self._other_outcomes(self._sample_runner(RESIDENT.backend(self.checked)))

    def _by_library(
        self, library: "NnsightBackend", precision: str, names: list[str], replies: Replies
    ) -> Repeated:
        with library.computing_in(precision):
            runner = self._sample_runner(library)
            if replies:
                compared = {name: replies[name] for name in replies if name in names}
                values = self._teacher_forced(runner, compared, is_ours=False)
                return Repeated(values | self._other_outcomes(runner))
            runs = self._runs(runner)
            planned = {name: run for name, run in runs.items() if name in names}
            values = scores_of(runner, planned) | self._other_outcomes(runner)
            margin = metric_named(runner.prompts.metric).sign_of
            if margin is None:
                return Repeated(values)
            by_margin = replace(runner, prompts=replace(runner.prompts, metric=margin))
            return Repeated(values, scores_of(by_margin, planned))

    def _sample_runner(self, backend: "Backend") -> "Runner":
        """On activations that the backend records itself."""
        from circuitaudit.engine import cache
        from circuitaudit.engine.runner import Runner

        prompts = stored_prompts(self.prompts)
        rows = [prompts.rows[index] for index in self.sample]
        sites = self.units.sites(backend.shape)
        recorded = cache.record(
            backend, rows, ["prompt", "counterfactual"], self.model.batch_tokens, sites
        )
        return self._prepared(
            Runner(backend, prompts, rows, recorded, batch_tokens=self.model.batch_tokens)
        )

    def _prepared(self, runner: "Runner") -> "Runner":
        from circuitaudit.jobs.constants import unfitted

        device = runner.backend.device
        runner = runner.using(seed=self.seed, coders=self.units.coders(device))
        if self.method == OPTIMAL and self.means:
            constants = unfitted(store.verified(self.means), device)
            return runner.using(constants=lambda _: constants)
        return runner.using(means=stored_means(self.method, self.means))

    def _runs(self, runner: "Runner") -> dict[str, Intervention]:
        if not self.has_scores:
            return {}
        prompts = runner.prompts
        method, probe = self.method, self._probe(runner.backend.shape, prompts)
        planned = {"intact": intact()}
        if prompts.has_counterfactuals:
            planned = BASELINES | {"restoration": restoration(probe)}
        planned |= islice(ablations(probe, method, self.complement).items(), 2)
        planned[FROZEN] = knockout(probe, method, frozen_norms=True)
        # Most of the model is skipped around one node.
        node = probe.touched[len(probe.touched) // 2]
        planned["node"] = knockout(Circuit.of([node], bases=probe.bases), method)
        if probe.positions:
            on_all_tokens = ablations(probe.everywhere, method, self.complement)
            planned |= {f"{name}_everywhere": run for name, run in islice(on_all_tokens.items(), 2)}
        if self.is_graded:
            planned["strength"] = replace(knockout(probe, method), strength=STRENGTHS[1])
        if self.is_steered:
            planned["dose"] = on_task(self._additions, 1, prompts)
        return planned

    @cached_property
    def _additions(self) -> list[Addition]:
        """Sized once, by the stored shard, so that both backends get the same."""
        from circuitaudit.engine import cache
        from circuitaudit.engine.edits.shifts import Steerable
        from circuitaudit.jobs.resident import RESIDENT

        runner = RESIDENT.runner(self.checked, self.prompts, self.rows, self.activations)
        shape = runner.backend.shape
        probe = self._probe(shape, runner.prompts)
        coders = self.units.coders(runner.backend.device)
        tables = cache.tables_of(cache.tensors_of(runner.activations))
        return Steerable(shape, coders, Site("stream", shape.layers // 2)).probe(
            probe.nodes, tables
        )

    def _other_outcomes(self, runner: "Runner") -> dict[str, Values]:
        probe = self._probe(runner.backend.shape, runner.prompts)
        losses = token_losses(runner, probe.everywhere, self.method, self.sample)
        values = {loss: losses[loss].to_numpy() for loss in LOSSES}
        if self.has_scores and (changes := backups(runner, probe, self.method)):
            values["backup"] = np.concatenate(list(changes.values()))
        return values

    def _probe(self, shape: Shape, prompts: Prompts) -> Circuit:
        """Large enough to move the scores, and spread over all of the task's positions."""
        names = sorted(prompts.positions)
        if "edge" in self.kinds:
            edges = _probed_edges(shape)
            if "leaves" in self.kinds:
                edges = _as_paths(edges)
            if "positions" in self.kinds:
                spread = cycle([[], *([name] for name in names), names])
                edges = [edge.at(next(spread)) for edge in edges]
            return Circuit.of(edges)
        places = cycle(place for name in names for place in ([name], {name, "end"}))
        nodes = [node.at(next(places)) for node in _probed_nodes(shape, self.kinds, self.bases)]
        heads = [node for node in all_nodes(shape) if node.is_head][1::3]
        routes = zip(heads, cycle(self.units.routes))
        nodes += [head.at(queries).reading(keys) for head, (queries, keys) in routes]
        if self.units.streams:
            taken = {site for basis in self.bases for site in basis.sites}
            free = [at for at in range(shape.layers + 1) if Site("stream", at) not in taken]
            nodes.append(Node.stream(free[len(free) // 2]).at(next(places)))
        bases = {basis.name: basis for basis in self.bases}
        return Circuit.of(nodes, bases=bases, intact_below=self.intact_below)


def _probed_nodes(shape: Shape, kinds: list[str], bases: list[Basis]) -> list[Node]:
    """No two are in different bases of one site."""
    taken = {site for basis in bases for site in basis.written}

    def free_layers(*sites: str) -> list[int]:
        layers = range(shape.layers)
        return [layer for layer in layers if taken.isdisjoint(Site(s, layer) for s in sites)]

    nodes = []
    if "head" in kinds:
        heads = [Node(layer, head) for layer in free_layers("heads") for head in range(shape.heads)]
        nodes += heads[::3]
    if "mlp" in kinds:
        layers = free_layers("mlp", "neurons")
        nodes.append(Node(layers[len(layers) // 2]))
        taken.add(Site("neurons", nodes[-1].layer))
    if "neuron" in kinds:
        units = _spaced(shape.mlp_width, PROBED_UNITS)
        nodes += [Node.neuron(layer, u) for layer in free_layers("neurons")[::3] for u in units]
    for basis in bases:
        if basis.kind == "direction":
            nodes.append(Node.direction(basis.name))
        else:
            nodes += [Node.feature(basis.name, unit) for unit in _spaced(basis.size, PROBED_UNITS)]
            nodes.append(Node.error(basis.name))
    return nodes


def _as_paths(edges: list[Edge]) -> list[Edge]:
    """Less those from the input, and those into every other port, which becomes a leaf."""
    ports = list(dict.fromkeys((edge.target, edge.port) for edge in edges if edge.target))
    leaves = set(ports[::2])
    return [edge for edge in edges if edge.source and (edge.target, edge.port) not in leaves]


def _probed_edges(shape: Shape) -> list[Edge]:
    """Two in three of those among some heads, some MLPs, the input and the logits."""
    nodes = all_nodes(shape)
    ends = [nodes[index] for index in _spaced(len(nodes), PROBED_ENDS)]
    ends += [node for node in nodes if node.is_mlp][::3]
    edges = [
        Edge(source, target, port)
        for target in [*dict.fromkeys(ends), None]
        for port in (PORTS if target and target.is_head else [""])
        for source in [None, *dict.fromkeys(ends)]
        if source_index(source, shape) < sources_before(target, shape)
    ]
    return [edge for number, edge in enumerate(edges) if number % 3 != 1]


def _spaced(count: int, most: int) -> range:
    """Every other index, or fewer."""
    return range(0, count, max(2, count // most))
