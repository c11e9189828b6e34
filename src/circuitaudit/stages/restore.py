"""Runs the counterfactuals with the circuit's clean values written in."""

from circuitaudit.circuits.parts import Circuit
from circuitaudit.engine.intervention import Intervention, restoration
from circuitaudit.models.shape import Shape
from circuitaudit.stages.measuring import Measurement


class Restore(Measurement):
    outputs = {"scores": "measurements/restore/{key}.parquet"}

    def passes(self) -> float:
        return 1

    def interventions(self, circuit: Circuit, shape: Shape) -> dict[str, Intervention]:
        return {"restoration": restoration(circuit)}
