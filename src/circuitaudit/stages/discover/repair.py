"""Repairs a circuit on the discovery rows."""

from collections.abc import Iterator
from functools import partial
from itertools import islice, starmap
from typing import TYPE_CHECKING, Annotated

import numpy as np

from circuitaudit.analysis.scores import Mask
from circuitaudit.circuits.parts import Circuit, Part
from circuitaudit.circuits.search.candidates import Candidates
from circuitaudit.circuits.search.ranking import MOST_ROUNDS, Ranking, Repairer
from circuitaudit.engine.intervention import Intervention, isolation, knockout
from circuitaudit.jobs.files import stored_circuit, write_circuit
from circuitaudit.jobs.stage import Job, NotInKey
from circuitaudit.jobs.trials import TrialStage, kept_of
from circuitaudit.models.config import Shape
from circuitaudit.stages.discover.part_scores import PASSES_PER_GRADIENT

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner


class Repair(TrialStage):
    outputs = {"circuit": "measurements/circuits/repair/{key}.json"}

    shape: Shape
    threshold: float
    size: Annotated[int, NotInKey]  # about how many parts the circuit has

    def passes(self) -> float:
        return (PASSES_PER_GRADIENT + 1) * min(self.size, MOST_ROUNDS) / 2 + 2 * self.size

    def run(self, job: Job) -> None:
        claimed = stored_circuit(self.shards[0].circuit)
        complement = claimed.complement(self.complement)
        candidates = Candidates.ablated_by(complement, self.shape, claimed)
        names = candidates.names()
        alone = partial(isolation, method=self.method, complement=complement)

        def helpful(circuit: Circuit) -> Iterator[Part]:
            scores = self._scores(job, candidates, alone(circuit))
            return islice(Ranking(names, scores, signed=True), int(np.sum(scores > 0)))

        shares = partial(self.shares, job, offset=self.offset(job))
        repairer = Repairer(
            sufficiency=lambda circuit: shares([alone(circuit)])[0],
            necessity=lambda circuit: 1 - shares([knockout(circuit, self.method)])[0],
            helpful=helpful,
            threshold=self.threshold,
        )
        write_circuit(job, repairer.repaired(claimed))

    def _scores(self, job: Job, candidates: Candidates, alone: Intervention) -> np.ndarray:
        from circuitaudit.engine.gradients.attribution import attributions_alone

        nothing = np.zeros(candidates.count)

        def summed(runner: "Runner", kept: Mask) -> np.ndarray:
            batches = kept_of(attributions_alone(runner, candidates, alone), kept)
            return sum((scores.sum(0) for scores in batches), nothing)

        return sum(starmap(summed, self.runners(job)), nothing) if candidates.count else nothing
