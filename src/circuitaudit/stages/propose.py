"""Proposes a circuit: the nodes that are most necessary, one at a time, on the discovery rows."""

import numpy as np

from circuitaudit.analysis.scores import read_scores
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.stages.circuit import write_circuit
from circuitaudit.stages.stage import File, Job, Stage


class Propose(Stage):
    outputs = {"circuit": "measurements/circuits/proposed/{key}.json"}

    baseline: list[File]
    nodes: list[File]
    top: int | None
    threshold: float | None

    def run(self, job: Job) -> None:
        effects = self._effects()
        ranked = sorted(effects, key=lambda name: (-effects[name], name))
        if self.threshold is not None:
            ranked = [name for name in ranked if effects[name] > self.threshold]
        write_circuit(job, Circuit.of(map(Node.named, ranked[: self.top]), scores=effects))

    def _effects(self) -> dict[str, float]:
        baseline = np.mean(read_scores(self.baseline)["intact"])
        with np.errstate(all="ignore"):
            # Over the baseline's size, so that a drop ranks high even where the task is failed.
            effects = {
                run.removeprefix("node:"): float((baseline - np.mean(scores)) / abs(baseline))
                for run, scores in read_scores(self.nodes).items()
                if run.startswith("node:")
            }
        return {name: effect for name, effect in effects.items() if np.isfinite(effect)}
