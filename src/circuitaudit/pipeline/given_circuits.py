"""Resolves the circuits that a study gives. Each is read once for all claims."""

from dataclasses import replace

from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.circuits.files import read_circuit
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
                f"'{spec.name}' is not a built-in circuit, a file in {self._folder.root} or a list of "
                f"nodes. {suggest(spec.name, BUILTIN_CIRCUITS)}"
            ) from None

    def circuit(self, spec: CircuitSpec, shape: Shape) -> Circuit:
        """`spec` is explicit, and not a proposal."""

        def read() -> Circuit:
            circuit = self._circuit(spec, shape)
            check_fits(circuit, shape)
            return circuit

        return self._folder.once(("circuit", repr(spec), shape), read)

    def _circuit(self, spec: CircuitSpec, shape: Shape) -> Circuit:
        if spec.builtin:
            return BUILTIN_CIRCUITS[spec.builtin].circuit
        if spec.file:
            options = spec.model_dump(include={"top", "threshold", "rank"})
            as_nodes = spec.audit_as == "nodes"
            circuit = read_circuit(
                self._folder.path(spec.file), shape, as_nodes=as_nodes, **options
            )
            if spec.audit_as == "edges" and not circuit.is_edges:
                raise AuditError(f"{spec.file} holds nodes, not edges. Remove `as`.")
            self._folder.record(spec.file)
            return circuit
        if spec.roles:
            roles = {role: parse_parts(items).parts for role, items in spec.roles.items()}
            names = {role: tuple(map(str, parts)) for role, parts in roles.items()}
            return replace(
                parse_parts([name for own in names.values() for name in own]), roles=names
            )
        return parse_parts(spec.parts or [])
