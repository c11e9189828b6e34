"""Writes a circuit that the study gives. Proposed and matched circuits are stored the same way."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any

from circuitaudit.circuits.parts import Circuit
from circuitaudit.stages.stage import Job, NotInKey, Stage
from circuitaudit.storage import store


class GivenCircuit(Stage):
    outputs = {"circuit": "measurements/circuits/given/{key}.json"}

    content_digest: str
    content: Annotated[dict[str, Any], NotInKey]  # as `Circuit.to_json` gives it

    def run(self, job: Job) -> None:
        write_circuit(job, Circuit.from_json(self.content))


def write_circuit(job: Job, circuit: Circuit, matches: Sequence[Mapping[str, Any]] = ()) -> None:
    job.write_json("circuit", circuit.to_json() | {"matches": matches})


def stored_circuit(path: str) -> Circuit:
    return Circuit.from_json(store.read_json(Path(path)))


def stored_matches(path: str) -> list[dict[str, Any]]:
    return store.read_json(Path(path))["matches"]
