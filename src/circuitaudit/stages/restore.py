"""Runs the counterfactuals with the circuit's clean values written in."""

from typing import TYPE_CHECKING

from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.random import with_directions
from circuitaudit.engine.intervention import restoration
from circuitaudit.stages.circuit import stored_circuit
from circuitaudit.stages.measuring import Measurement, scores_of
from circuitaudit.stages.stage import Job

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner


class Restore(Measurement):
    outputs = {"scores": "measurements/restore/{key}.parquet"}

    def passes(self) -> float:
        return 1

    def run(self, job: Job) -> None:
        runner = self.runner(job)
        circuit = stored_circuit(self.circuit)
        planned = {"restoration": restoration(circuit)}
        if read_parts := _add_read_parts(runner, circuit):
            planned["restoration_read"] = restoration(with_directions(circuit, read_parts))
        self.write_scores(job, scores_of(runner, planned))


def _add_read_parts(runner: "Runner", circuit: Circuit) -> dict[str, str]:
    """For each direction among an MLP's neurons, adds the part of it that the MLP's output reads.

    Returns their names, by the directions' own.
    """
    from circuitaudit.engine.coders import Subspace

    names = {}
    for basis in circuit.named_bases:
        claimed = runner.coders[basis.name]
        if isinstance(claimed, Subspace) and basis.site.kind == "neurons":
            name = names[basis.name] = f"{basis.name}~read"
            runner.coders[name] = claimed.read_by(name, runner.backend.mlp_out(basis.site.layer))
    return names
