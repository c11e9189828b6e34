"""Gives a circuit's features and directions the bases that the study has for them."""

from dataclasses import replace

from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.dictionaries.described import Described
from circuitaudit.dictionaries.neuronpedia import is_same_model
from circuitaudit.dictionaries.shelf import Shelf
from circuitaudit.errors import AuditError, Problems
from circuitaudit.models.shape import Shape


def bind(
    circuit: Circuit, shelf: Shelf, shape: Shape, on_hub: str | None
) -> tuple[Circuit, list[Described]]:
    """`on_hub` is the model's name, unless it is a folder.

    Scores are kept for the bases that the circuit names, since no other is loaded.
    """
    if circuit.is_edges:
        return circuit, []
    problems = Problems()
    described: dict[str, Described] = {}  # by the name that the circuit has for it
    named = {(node.basis, node.kind == "direction") for node in circuit.nodes if node.basis}
    for written, is_direction in sorted(named):
        with problems.at():
            if "/" in written and on_hub:
                _check_model(written, on_hub)
            if is_direction:
                described[written] = shelf.direction(written, shape)
            elif not _is_of_neurons(written):
                described[written] = shelf.dictionary(written, shape)
    problems.raise_any()

    def bound(node: Node) -> Node:
        if _is_of_neurons(node.basis):
            return Node(int(node.basis.partition("/")[2]), node.unit, node.positions, "neuron")
        return replace(node, basis=described[node.basis].basis.name) if node.basis else node

    nodes = list(map(bound, circuit.nodes))
    has_neurons = any(node.kind == "neuron" for node in nodes)
    scores = {}
    for name, score in circuit.scores.items():
        node = Node.named(name)
        is_neuron = node.kind == "neuron" or _is_of_neurons(node.basis)
        if node.is_module or node.basis in described or (is_neuron and has_neurons):
            scores[str(bound(node))] = score
    roles = {
        role: tuple(str(bound(Node.named(name))) for name in names)
        for role, names in circuit.roles.items()
    }
    by_name = {each.basis.name: each for each in described.values()}
    bases = {name: each.basis for name, each in by_name.items()}
    circuit = Circuit.of(nodes, roles=roles, scores=scores, bases=bases)
    _check_features(circuit)
    return circuit, [by_name[name] for name in sorted(by_name)]


def _is_of_neurons(source: str) -> bool:
    """On Neuronpedia, a source that is a bare layer holds the MLP's neurons."""
    return source.partition("/")[2].isdecimal()


def _check_model(source: str, on_hub: str) -> None:
    model = source.partition("/")[0]
    if not is_same_model(model, on_hub):
        raise AuditError(
            f"{source} is of Neuronpedia's model {model}, but the claim's is {on_hub}. If that is "
            "meant, write a neuron as m8.n123, and a feature by its dictionary's name."
        )


def _check_features(circuit: Circuit) -> None:
    problems = Problems()
    for node in (*circuit.nodes, *map(Node.named, circuit.scores)):
        if node.kind == "feature" and (node.unit or 0) >= circuit.bases[node.basis].size:
            last = circuit.bases[node.basis].size - 1
            problems.add(str(node.everywhere), f"the features of {node.basis} are 0 to {last}.")
    problems.raise_any()
