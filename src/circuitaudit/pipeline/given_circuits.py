"""Resolves the circuits that a study gives. Each is read once for all claims."""

from dataclasses import replace

from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.circuits.files import Reading, read_circuit_file
from circuitaudit.circuits.graph import check_fits
from circuitaudit.circuits.notation import parse_parts
from circuitaudit.circuits.parts import Circuit
from circuitaudit.errors import AuditError, suggest
from circuitaudit.models.shape import Shape
from circuitaudit.pipeline.study_folder import StudyFolder
from circuitaudit.study.circuit import CircuitSpec


class GivenCircuits:
    def __init__(self, folder: StudyFolder) -> None:
        self._folder = folder

    def explicit(self, spec: CircuitSpec) -> CircuitSpec:
        """Settles whether a bare name is a built-in, a file or a single part."""
        if spec.builtin and spec.builtin not in BUILTIN_CIRCUITS:
            raise AuditError(f"no such built-in circuit. {suggest(spec.builtin, BUILTIN_CIRCUITS)}")
        if spec.name is None:
            return spec
        if spec.name in BUILTIN_CIRCUITS:
            return CircuitSpec(builtin=spec.name)
        if self._folder.path(spec.name).exists():
            return CircuitSpec(file=spec.name)
        try:
            return CircuitSpec(parts=list(map(str, parse_parts([spec.name]).parts)))
        except AuditError:
            raise AuditError(
                f"'{spec.name}' is not a built-in circuit, a file in {self._folder.root} or a "
                f"list of nodes. {suggest(spec.name, BUILTIN_CIRCUITS)}"
            ) from None

    def circuit(self, spec: CircuitSpec, shape: Shape) -> Circuit:
        """`spec` is explicit, and not a proposal."""
        return self._reading(spec, shape).circuit

    def notes(self, spec: CircuitSpec, shape: Shape) -> list[str]:
        """What was read from the circuit's file, and what was left."""
        if not spec.file:
            return []
        return [f"{spec.file}: {' '.join(self._reading(spec, shape).notes)}"]

    def _reading(self, spec: CircuitSpec, shape: Shape) -> Reading:
        def read() -> Reading:
            reading = self._read(spec, shape)
            check_fits(reading.circuit, shape)
            if not reading.circuit.is_of_modules:
                raise AuditError("only heads, MLPs and edges can be audited.")
            return reading

        return self._folder.once(("circuit", repr(spec), shape), read)

    def _read(self, spec: CircuitSpec, shape: Shape) -> Reading:
        if spec.builtin:
            return Reading(BUILTIN_CIRCUITS[spec.builtin].circuit)
        if spec.file:
            reading = read_circuit_file(self._folder.path(spec.file), shape, spec)
            self._folder.record(spec.file)
            return reading
        if spec.roles:
            roles = {
                role: tuple(map(str, parse_parts(items).parts))
                for role, items in spec.roles.items()
            }
            circuit = parse_parts([name for names in roles.values() for name in names])
            return Reading(replace(circuit, roles=roles))
        return Reading(parse_parts(spec.parts or []))
