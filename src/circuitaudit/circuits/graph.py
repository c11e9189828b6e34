"""The nodes and edges that a model has, and the order in which matrices index them.

Sources: the input, then per layer the heads and the MLP. Targets: per layer all queries, all keys,
all values and the MLP; then the logits.
"""

from collections.abc import Iterable

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.parts import PORTS, Circuit, Edge, Node
from circuitaudit.errors import Problems
from circuitaudit.models.shape import Shape


def all_nodes(shape: Shape) -> list[Node]:
    heads: list[int | None] = [*range(shape.heads), None]
    return [Node(layer, head) for layer in range(shape.layers) for head in heads]


def source_index(node: Node | None, shape: Shape) -> int:
    if node is None:
        return 0
    return 1 + node.layer * (shape.heads + 1) + (shape.heads if node.head is None else node.head)


def target_index(node: Node | None, port: str, shape: Shape) -> int:
    per_layer = 3 * shape.heads + 1
    if node is None:
        return shape.layers * per_layer
    within = 3 * shape.heads if node.head is None else PORTS.index(port) * shape.heads + node.head
    return node.layer * per_layer + within


def edge_at(source: int, target: int, shape: Shape) -> Edge:
    layer, unit = divmod(source - 1, shape.heads + 1)
    start = Node(layer, None if unit == shape.heads else unit) if source else None
    layer, within = divmod(target, 3 * shape.heads + 1)
    if layer == shape.layers:
        return Edge(start, None)
    port, head = divmod(within, shape.heads)
    return Edge(start, Node(layer)) if port == 3 else Edge(start, Node(layer, head), PORTS[port])


def sources_before(target: Node | None, shape: Shape) -> int:
    """How many sources feed a target. They are always the first ones."""
    if target is None:
        return 1 + shape.layers * (shape.heads + 1)
    own_heads = shape.heads if target.is_mlp and not shape.parallel else 0
    return 1 + target.layer * (shape.heads + 1) + own_heads


def existing_edges(shape: Shape) -> NDArray[np.bool_]:
    """[source, target]: whether the model has that edge."""
    targets = range(target_index(None, "", shape) + 1)
    feeds = [sources_before(edge_at(0, target, shape).target, shape) for target in targets]
    return np.arange(feeds[-1])[:, None] < np.array(feeds)


def edge_matrix(edges: Iterable[Edge], shape: Shape) -> NDArray[np.bool_]:
    matrix = np.zeros((sources_before(None, shape), target_index(None, "", shape) + 1), dtype=bool)
    for edge in edges:
        matrix[source_index(edge.source, shape), target_index(edge.target, edge.port, shape)] = True
    return matrix


def prune(edges: Iterable[Edge]) -> list[Edge]:
    """Keep the edges that lie on a path from the input to the logits."""
    ordered = sorted(edges, key=lambda edge: edge.source.order if edge.source else ())
    fed: set[Node | None] = {None}
    for edge in ordered:
        if edge.source in fed:
            fed.add(edge.target)
    read: set[Node | None] = {None}
    for edge in reversed(ordered):
        if edge.target in read:
            read.add(edge.source)
    return [edge for edge in ordered if edge.source in fed and edge.target in read]


def check_fits(circuit: Circuit, shape: Shape) -> None:
    """Refuse the nodes and edges that the model lacks."""
    problems = Problems()
    for node in circuit.touched:
        if node.kind == "neuron":
            if node.layer >= shape.layers or (node.unit or 0) >= shape.mlp_width:
                problems.add(
                    str(node.everywhere),
                    f"the model has no such neuron. Its layers are 0 to {shape.layers - 1} and "
                    f"each MLP's neurons 0 to {shape.mlp_width - 1}.",
                )
        elif node.layer >= shape.layers or (node.head or 0) >= shape.heads:
            problems.add(
                str(node.everywhere),
                f"the model has no such node. Its layers are 0 to {shape.layers - 1} and its "
                f"heads 0 to {shape.heads - 1}.",
            )
    problems.raise_any()
    for edge in circuit.edges:
        if source_index(edge.source, shape) >= sources_before(edge.target, shape):
            problems.add(
                str(edge),
                f"the model ({shape}) has no such edge: the source does not come before the "
                "target. Remove it.",
            )
    problems.raise_any()
