"""Repeats a sample of a claim's stored runs through nnsight, on activations of its own."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING, Self

import numpy as np
import pandas as pd

from circuitaudit.analysis.scores import has_diverged
from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.random import can_draw
from circuitaudit.engine.intervention import Intervention, knockout, restoration
from circuitaudit.errors import AuditError
from circuitaudit.methods import DONORS
from circuitaudit.models.shape import Shape
from circuitaudit.stages.ablate import ablations
from circuitaudit.stages.activations import BASELINES
from circuitaudit.stages.circuit import stored_circuit
from circuitaudit.stages.cross_entropy import TokenLosses, token_losses
from circuitaudit.stages.measuring import ModelStage, Values, scores_of, stored_prompts
from circuitaudit.stages.nodes import backups, single_knockouts
from circuitaudit.stages.random_baseline import random_knockout
from circuitaudit.stages.stage import File, Job
from circuitaudit.storage import store
from circuitaudit.storage.parquet import read_cached

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner
    from circuitaudit.pipeline.claim_plan import ClaimPlan

SAMPLE_ROWS = 4
# As a share of the values' size, or of 1 if they are smaller. The library always runs in float32.
TOLERANCES = {"float32": 2e-3, "bfloat16": 0.25}
Comparison = tuple[str, Values, Values]  # a run's name, its stored values, the library's


class Verify(ModelStage):
    outputs = {"differences": "measurements/verify/{key}.parquet"}

    circuit: File
    means: File | None
    scores: list[File]  # the first shard's tables; none if cross-entropy runs alone
    tokens: File
    rows: tuple[int, int]
    checked_dtype: str
    method: str
    complement: str
    seed: int
    match: str

    @classmethod
    def for_claim(cls, claim: "ClaimPlan") -> Self:
        main = claim.main
        scores = []
        if not claim.study.only:
            tables = [main.baseline, claim.restoration(), *claim.runs(claim.primary).values()]
            scores = [shards[0] for shards in tables if shards]
        return cls(
            model=main.setup(backend="nnsight", dtype="float32"),
            prompts=main.prompts,
            circuit=claim.circuit,
            means=main.means(claim.primary),
            scores=scores,
            tokens=main.measure(TokenLosses, claim.circuit, claim.primary)[0],
            rows=main.shards[0].rows,
            checked_dtype=claim.study.engine.dtype,
            method=claim.primary,
            complement=claim.complement,
            seed=claim.study.seed,
            match=claim.spec.random_match,
        )

    def passes(self) -> float:
        return 15 * min(1, SAMPLE_ROWS / len(range(*self.rows)))

    def run(self, job: Job) -> None:
        from circuitaudit.engine import cache
        from circuitaudit.engine.runner import Runner
        from circuitaudit.stages.resident import RESIDENT

        RESIDENT.drop_runner()
        library = RESIDENT.backend(self.model)
        prompts = stored_prompts(self.prompts)
        start, stop = self.rows
        ids = np.unique(np.linspace(start, stop - 1, SAMPLE_ROWS).astype(int)).tolist()
        rows = [prompts.rows[index] for index in ids]
        tolerance = TOLERANCES[self.checked_dtype]
        recorded = cache.record(
            library, rows, ["prompt", "counterfactual"], self.model.batch_tokens
        )
        runner = Runner(library, prompts, rows, recorded, seed=self.seed)
        runner.means = {self.method: store.verified(self.means)} if self.means else {}
        comparisons = list(self._compare(runner, stored_circuit(self.circuit), ids, tolerance))
        table = pd.DataFrame(
            [(name, *_difference(stored, found, tolerance)) for name, stored, found in comparisons],
            columns=["run", "difference", "allowed"],
        )
        if not (wrong := table[table["difference"] > table["allowed"]]).empty:
            worst = wrong.iloc[0]
            raise AuditError(
                f"the incremental backend and nnsight disagree on the run '{worst['run']}' by "
                f"{worst['difference']:.3g}, where {worst['allowed']:.3g} is allowed, so the claim "
                "gets no numbers. Set `engine: {backend: nnsight, dtype: float32}`; if the dtype "
                "was float32 already, please report this."
            )
        job.write_tables(differences=table)

    def _sample_of_runs(self, circuit: Circuit, shape: Shape) -> dict[str, Intervention]:
        method = self.method
        planned = BASELINES | dict(islice(ablations(circuit, method, self.complement).items(), 2))
        planned["restoration"] = restoration(circuit)
        planned["knockout_frozen_norm"] = knockout(circuit, method, frozen_norms=True)
        planned |= islice(single_knockouts(circuit, method).items(), 1)
        if can_draw(circuit, shape):
            planned["random:0"] = random_knockout(circuit, shape, method, self.seed, 0, self.match)
        return planned

    def _compare(
        self, runner: "Runner", circuit: Circuit, ids: list[int], tolerance: float
    ) -> Iterator[Comparison]:
        if self.scores:
            yield from self._compare_scores(runner, circuit, ids, tolerance)
        tokens = read_cached(self.tokens)
        repeated = token_losses(runner, circuit, self.method, ids)
        for column in ("ce_full", "ce_ablated"):
            sample = tokens.loc[tokens["prompt_id"].isin(ids), column]
            yield column, sample.to_numpy(), repeated[column].to_numpy()

    def _compare_scores(
        self, runner: "Runner", circuit: Circuit, ids: list[int], tolerance: float
    ) -> Iterator[Comparison]:
        table = read_cached(self.scores)
        stored = {
            str(run): rows.set_index("prompt_id")["score"] for run, rows in table.groupby("run")
        }
        planned = self._sample_of_runs(circuit, runner.backend.shape)
        planned = {name: intervention for name, intervention in planned.items() if name in stored}
        frozen = stored["knockout_frozen_norm"].to_numpy()
        if has_diverged(frozen, stored["intact"].to_numpy(), near=True):
            del planned["knockout_frozen_norm"]  # there, rounding is amplified without bound
        margins = {}
        if runner.prompts.metric == "accuracy":
            by_margin = replace(runner, prompts=replace(runner.prompts, metric="logit_diff"))
            margins = scores_of(by_margin, planned)
        for name, found in scores_of(runner, planned).items():
            ours = stored[name].reindex(ids).to_numpy()
            compared = np.isin(ids, stored[name].index)  # a draw may be scored on some rows only
            if margins:
                # A near tie may fall either way; among donors it does not show in their mean.
                one_donor = np.isclose(np.abs(ours - found), 1 / DONORS)
                compared &= (np.abs(margins[name]) > tolerance) & ~one_donor
            if compared.any():
                yield name, ours[compared], found[compared]
        if changes := backups(runner, circuit, self.method):
            ours = np.concatenate([stored[name][ids] for name in changes])
            yield "backup", ours, np.concatenate(list(changes.values()))


def _difference(stored: Values, found: Values, tolerance: float) -> tuple[float, float]:
    """Infinite where only one side is a number."""
    both = np.isfinite(stored) & np.isfinite(found)
    allowed = tolerance * np.abs(found[both]).max(initial=1.0)
    if (np.isfinite(stored) != np.isfinite(found)).any():
        return np.inf, allowed
    return np.abs(stored - found)[both].max(initial=0.0), allowed
