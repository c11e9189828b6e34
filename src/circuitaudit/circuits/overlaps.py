"""Refuses a circuit whose parts cut one vector up in two ways."""

from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.circuits.sites import Site
from circuitaudit.errors import Problems
from circuitaudit.models.shape import Shape


def check_apart(circuit: Circuit, shape: Shape) -> None:
    problems = Problems()
    holders: dict[Site, Node] = {}
    for node in {(node.kind, node.basis, node.layer): node for node in circuit.nodes}.values():
        for site in _sites(node, circuit):
            other = holders.setdefault(site, node)
            if other is not node and not (node.basis and node.basis == other.basis):
                problems.add(
                    "",
                    f"{other.everywhere} and {node.everywhere} are in two bases of "
                    f"{site.hook(shape)}, so ablating one changes the other. Keep one of them.",
                )
                break
    problems.raise_any()


def _sites(node: Node, circuit: Circuit) -> tuple[Site, ...]:
    if node.basis:
        return circuit.bases[node.basis].sites
    kinds = {"head": ["heads"], "neuron": ["neurons"], "mlp": ["mlp", "neurons"]}[node.kind]
    return tuple(Site(kind, node.layer) for kind in kinds)
