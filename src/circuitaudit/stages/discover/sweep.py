"""Fits a direction at each block's input, and measures each on the discovery rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import compress, product, starmap
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import pandas as pd

from circuitaudit.analysis.scope import necessity, restoration
from circuitaudit.analysis.scores import Mask, Scores
from circuitaudit.analysis.steering import TIED_DIGITS
from circuitaudit.circuits.bases import Basis, Site, found_basis
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.engine import intervention
from circuitaudit.errors import AuditError
from circuitaudit.jobs.files import stored_prompts
from circuitaudit.jobs.measuring import scores_of
from circuitaudit.jobs.stage import File, Job, Record
from circuitaudit.jobs.trials import Kept, TrialStage, offset_on
from circuitaudit.models.config import Shape
from circuitaudit.stages.prepare.activations import BASELINES
from circuitaudit.storage import store
from circuitaudit.storage.parquet import read_cached
from circuitaudit.storage.schema import frame

if TYPE_CHECKING:
    from torch import Tensor

    from circuitaudit.engine.cache import Recording
    from circuitaudit.engine.gradients.das import Alignment
    from circuitaudit.engine.runner import Runner

SHORTLIST = 3  # of the candidates that a stand-in ranks highest, for the judge to choose from
DAS_PASSES = 10  # for each candidate, roughly
LayerAndPosition = tuple[int, str]


class Candidate(Record):
    layer: int
    position: str
    everywhere: bool
    vectors: list[list[float]]

    @property
    def name(self) -> str:
        return f"{self.layer} {self.position}"

    def basis(self, shape: Shape) -> Basis:
        return found_basis(self.layer, len(self.vectors), self.everywhere, shape)


def stored_candidates(path: str) -> list[Candidate]:
    """The best first."""
    return list(map(Candidate.model_validate, store.read_json(Path(path))))


class Sweep(TrialStage):
    outputs = {
        "sweep": "measurements/sweep/{key}.parquet",
        "candidates": "measurements/sweep/{key}.json",
    }

    by: str
    rank: int
    layers: list[int]
    everywhere: bool
    other_set: list[tuple[int, int, File]]  # its shards' rows and caches, for a task of two sets
    seed: int  # of DAS

    def passes(self) -> float:
        return 2 * len(self.layers) * (1 + DAS_PASSES * (self.by == "das"))

    def run(self, job: Job) -> None:
        sweeper = Sweeper(
            prompts=read_cached(self.prompts),
            runners=partial(self.runners, job),
            other_set=self._recordings_of_other_set(),
            method=self.method,
            by=self.by,
            rank=self.rank,
            layers=self.layers,
            everywhere=self.everywhere,
            seed=self.seed,
        )
        table, ranked = sweeper.sweep()
        job.write_json("candidates", [each.model_dump() for each in ranked[:SHORTLIST]])
        job.write_tables(sweep=table)

    def _recordings_of_other_set(self) -> Iterator["Recording"]:
        from circuitaudit.engine.cache import Recording
        from circuitaudit.jobs.resident import RESIDENT

        texts = stored_prompts(self.prompts).other_set.rows
        for start, stop, path in self.other_set:
            rows = texts[start:stop]
            yield Recording(RESIDENT.recorded(self.model, rows, path, "prompt"), rows, "cpu")


@dataclass(frozen=True)
class Sweeper:
    """The stage's work, on rows that need not be in files."""

    prompts: pd.DataFrame
    runners: Callable[[], Iterable[Kept]]
    other_set: Iterable["Recording"]  # read once
    method: str
    by: str
    rank: int
    layers: list[int]
    everywhere: bool
    seed: int

    def sweep(self) -> tuple[pd.DataFrame, list[Candidate]]:
        """The table `sweep`, and the candidates with the best first."""
        pairs = self._pairs()
        fitted = self._das(pairs) if self.by == "das" else self._contrasts(pairs)
        candidates = [
            Candidate(
                layer=layer, position=position, everywhere=self.everywhere, vectors=found.tolist()
            )
            for (layer, position), found in fitted.items()
        ]
        if not candidates:
            raise AuditError(
                "on the discovery rows, the prompts and their counterfactuals have the same mean "
                "at every layer that was searched, as when each pair is also listed swapped. Put "
                "all prompts of one kind on one side, search later `layers`, or use `by: das`."
            )
        means = self._means(candidates)
        if pairs.runner.prompts.generation:
            # A judge gives the counterfactuals about 0, and the stand-in far less.
            table = measured(candidates, means, means["counterfactual"].item(), "stand_in")
        else:
            table = measured(candidates, means, offset_on(self.prompts, self.runners()), "metric")
        ranked = [candidates[number] for number in best_first(table)]
        if self.by == "das":
            table = table.merge(self._beside_shuffled(pairs, ranked[0], means), how="left")
        return sweep_table(table), ranked

    def _pairs(self) -> "_Pairs":
        import torch

        from circuitaudit.engine.directions import compared_positions, on_both_sides

        def of_shard(runner: "Runner", kept: Mask) -> _Pairs:
            by_place = {}
            for layer, position in product(self.layers, compared_positions(runner.prompts)):
                vectors = on_both_sides(runner.recording, Site("stream", layer), position)
                by_place[layer, position] = vectors[:, np.flatnonzero(kept).tolist()]
            rows = list(compress(runner.rows, kept))
            return _Pairs(replace(runner, rows=rows, activations={}), by_place)

        shards = list(starmap(of_shard, self.runners()))
        rows = [row for shard in shards for row in shard.runner.rows]
        if not rows:
            raise AuditError(
                "the model gets no discovery row right, so `keep: correct` leaves none to find a "
                "direction on. Remove `keep`."
            )
        joined = {
            place: torch.cat([shard.vectors[place] for shard in shards], 1)
            for place in shards[0].vectors
        }
        return _Pairs(replace(shards[0].runner, rows=rows), joined)

    def _contrasts(self, pairs: "_Pairs") -> dict[LayerAndPosition, "Tensor"]:
        """Of two sets, each text of the other counts once, whether or not it was paired."""
        import torch

        from circuitaudit.engine.directions import mean_difference, probe, vectors_at

        fit = probe if self.by == "probe" else mean_difference
        others: dict[LayerAndPosition, list[Tensor]] = {place: [] for place in pairs.vectors}
        for shard in self.other_set:
            for (layer, position), vectors in others.items():
                vectors.append(vectors_at(shard, "prompt", Site("stream", layer), position))
            del shard  # the next may have to be computed
        fitted = {}
        for place, (prompts, counterfactuals) in pairs.vectors.items():
            fitted[place] = fit(prompts, torch.cat(others[place] or [counterfactuals]))
        return {place: found for place, found in fitted.items() if found is not None}

    def _das(self, pairs: "_Pairs") -> dict[LayerAndPosition, "Tensor"]:
        from circuitaudit.engine.gradients.das import Interchange

        interchanges = {
            place: Interchange(*place, prompts)
            for place, (prompts, counterfactuals) in pairs.vectors.items()
            if not prompts.equal(counterfactuals)
        }
        if not interchanges:
            return {}
        subspaces = pairs.alignment().fit(list(interchanges.values()), self.rank, self.seed)
        return dict(zip(interchanges, subspaces, strict=True))

    def _beside_shuffled(self, pairs: "_Pairs", best: Candidate, means: Scores) -> pd.DataFrame:
        """What training reaches at that one token: on the pairs, and with the prompts shuffled."""
        import torch

        from circuitaudit.engine.gradients.das import Interchange

        alignment = pairs.alignment()
        sources, _ = pairs.vectors[best.layer, best.position]
        order = np.random.default_rng([self.seed, 6]).permutation(len(sources))
        paired = Interchange(best.layer, best.position, sources)
        shuffled = replace(paired, sources=sources[torch.from_numpy(order)])
        (of_shuffled,) = alignment.fit([shuffled], self.rank, self.seed)
        scores = {
            "fitted_restoration": alignment.mean_score(paired, torch.tensor(best.vectors)),
            "shuffled_restoration": alignment.mean_score(shuffled, of_shuffled),
        }
        restored = {name: restoration(np.array([score]), means) for name, score in scores.items()}
        return pd.DataFrame({"layer": best.layer, "position": best.position} | restored)

    def _means(self, candidates: Sequence[Candidate]) -> Scores:
        from circuitaudit.engine.teacher_forcing import stand_in

        def of_shard(runner: "Runner", kept: Mask) -> pd.DataFrame:
            scorer = stand_in(runner)
            scores = scores_of(scorer, BASELINES) | trials(scorer, candidates, self.method)
            return pd.DataFrame(scores)[kept]

        return means_of(pd.concat(starmap(of_shard, self.runners())))


@dataclass(frozen=True)
class _Pairs:
    runner: "Runner"  # its rows are all that count, and it has no activations
    vectors: dict[LayerAndPosition, "Tensor"]  # each [2, rows, width]

    def alignment(self) -> "Alignment":
        from circuitaudit.engine.gradients.das import Alignment

        runner = self.runner
        return Alignment(runner.backend, runner.rows, runner.prompts.metric, runner.batch_tokens)


def trials(runner: "Runner", candidates: Sequence[Candidate], method: str) -> Scores:
    """Each candidate's knockout and restoration, at all positions."""
    from circuitaudit.engine.edits.bases import load_found

    coders = {}
    planned = {}
    for candidate in candidates:
        name = candidate.name
        basis = replace(candidate.basis(runner.backend.shape), name=name)
        coders[name] = load_found(basis, candidate.vectors, runner.backend.device)
        circuit = Circuit.of([Node.direction(name)], bases={name: basis})
        planned[f"knockout:{name}"] = intervention.knockout(circuit, method)
        planned[f"restoration:{name}"] = intervention.restoration(circuit)
    return scores_of(runner.using(coders=coders), planned)


def means_of(scores: pd.DataFrame) -> Scores:
    """From a column for each run."""
    return {run: np.array([scores[run].mean(skipna=False)]) for run in scores.columns}


def measured(
    candidates: Sequence[Candidate], means: Scores, offset: float, scored_by: str
) -> pd.DataFrame:
    """`means` are those of `trials` and of the intact runs."""
    rows = [
        {
            "layer": each.layer,
            "position": each.position,
            "scored_by": scored_by,
            "necessity": necessity(
                means[f"knockout:{each.name}"] - offset, means["intact"] - offset
            ).item(),
            "restoration": restoration(means[f"restoration:{each.name}"], means).item(),
        }
        for each in candidates
    ]
    return pd.DataFrame(rows)


def best_first(table: pd.DataFrame) -> list[int]:
    """By the sum of necessity and restoration, each capped at 1. Of equals, the earlier row."""
    both = table[["necessity", "restoration"]].to_numpy()
    sums = np.where(np.isfinite(both), np.minimum(both, 1), -np.inf).sum(1)
    sums = sums.round(TIED_DIGITS)
    return list(map(int, np.argsort(-sums, kind="stable")))


def sweep_table(table: pd.DataFrame) -> pd.DataFrame:
    """With every column, and nothing chosen yet."""
    return frame("sweep", table.reindex(columns=frame("sweep").columns).assign(chosen=False))
