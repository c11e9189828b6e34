"""Writes a circuit in a form that `files.read_circuit` reads back."""

import json
from collections.abc import Mapping

from circuitaudit.circuits import graph
from circuitaudit.circuits.notation import spelt
from circuitaudit.circuits.parts import Circuit
from circuitaudit.models.shape import Shape


def circuit_json(circuit: Circuit, shape: Shape) -> str:
    """A list of names. For edges it is EAP-IG's graph, with each edge that has a score."""
    if not circuit.is_edges:
        return json.dumps(list(map(spelt, circuit.parts)), indent=1)
    touched = set(circuit.touched)
    nodes = {str(node): {"in_graph": node in touched} for node in graph.all_nodes(shape)}
    graph_file = {
        "cfg": {
            "n_layers": shape.layers,
            "n_heads": shape.heads,
            "d_model": shape.width,
            "parallel_attn_mlp": shape.parallel,
        },
        "nodes": {"input": {"in_graph": True}, **nodes, "logits": {"in_graph": True}},
        "edges": _edge_entries(circuit),
    }
    return json.dumps(graph_file)


def _edge_entries(circuit: Circuit) -> Mapping[str, object]:
    chosen = dict.fromkeys(map(str, circuit.edges), 0.0)  # EAP-IG wants a score on each edge
    scores = chosen | dict(circuit.scores)
    return {name: {"score": score, "in_graph": name in chosen} for name, score in scores.items()}
