"""A circuit as the workflow stores it, with the matches that led to it, if any."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from circuitaudit.circuits.parts import Circuit
from circuitaudit.job import Job
from circuitaudit.storage import store


def write_circuit(job: Job, circuit: Circuit, matches: Sequence[Mapping[str, Any]] = ()) -> None:
    content = circuit.to_json() | {"matches": matches}
    store.write_json(Path(job.outputs["circuit"]), content, job.key)


def stored_circuit(path: str) -> Circuit:
    return Circuit.from_json(store.read_json(Path(path)))


def stored_matches(path: str) -> list[dict[str, Any]]:
    return store.read_json(Path(path))["matches"]
