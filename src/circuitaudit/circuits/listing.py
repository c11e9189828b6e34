"""The rows of the table `parts`, which places what a part's name alone does not."""

from collections.abc import Iterator, Mapping

from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.pushes import Pushes, units_of


def part_rows(
    circuit: Circuit, neuronpedia: Mapping[str, str], pushes: Pushes | None
) -> Iterator[dict[str, object]]:
    """None for a circuit of heads, MLPs or edges. `neuronpedia` has each dictionary's source."""
    units = set(units_of(circuit))
    for node in [] if circuit.is_of_modules else circuit.nodes:
        source = neuronpedia.get(node.basis) if node.kind == "feature" else None
        yield {
            "part": str(node),
            "kind": node.kind,
            "layer": circuit.layer_of(node),
            "basis": node.basis or None,
            "neuronpedia": f"{source}/{node.unit}" if source else None,
            "push": pushes.of(node) if pushes and node in units else None,
        }
