"""auto-circuit's saved scores: for each destination's hook, an array [head, if any][source]."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.graph import edge_at, sources_before, target_index
from circuitaudit.circuits.parts import Edge, Node
from circuitaudit.circuits.selection import Candidates, Entry, Graph
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape

Target = tuple[Node | None, str]

_HOOK = re.compile(r"blocks\.([0-9]{1,6})\.hook_([qkv]_input|attn_in|mlp_in|resid_mid|resid_post)")


def find_scores(document: object, depth: int = 2) -> dict[str, Mapping[str, Any]]:
    """Each set of scores, by its path. auto-circuit may save them by task, then by algorithm."""
    if not isinstance(document, dict) or not document:
        return {}
    if all(map(_HOOK.fullmatch, document)):
        return {"": document}
    return {
        f"{key}/{path}".rstrip("/"): scores
        for key, inner in (document.items() if depth else ())
        for path, scores in find_scores(inner, depth - 1).items()
    }


def read_prune_scores(document: Mapping[str, Any], shape: Shape) -> Graph:
    joined_ports = any(hook.endswith("attn_in") for hook in document)
    destinations = _destinations(shape, joined_ports)
    if document.keys() != destinations.keys():
        odd = sorted(document.keys() ^ destinations.keys())[0]
        raise AuditError(
            f"its hooks are not those of this model ({shape}): see {odd}. Name the model in which "
            "the scores were found. They must be those of auto-circuit's factorized graph."
        )
    scores: dict[Edge, float] = {}
    for hook, targets in destinations.items():
        rows = _rows(hook, document[hook], targets, shape)
        for (node, port), row in zip(targets, rows, strict=True):
            target = target_index(node, port, shape)
            scores |= {edge_at(at, target, shape): score for at, score in enumerate(row.tolist())}

    is_mask = set(scores.values()) <= {0.0, 1.0}
    if is_mask:
        entries = [Entry(edge) for edge, score in scores.items() if score]
        notes = ["Its values are all 0 or 1, so the circuit is the edges with 1."]
    else:
        entries = [Entry(edge, marked=False, score=score) for edge, score in scores.items()]
        notes = []
    if joined_ports:
        notes.append("Each of its edges into a head stands for three: into q, k and v.")
    return Graph(edges=Candidates.of(entries), notes=notes, joined_ports=joined_ports)


def _destinations(shape: Shape, joined_ports: bool) -> dict[str, list[Target]]:
    """The inputs that each hook covers, in the order of its rows."""
    ports = {"attn_in": "q"} if joined_ports else {f"{port}_input": port for port in "qkv"}
    destinations: dict[str, list[Target]] = {}
    for layer in range(shape.layers):
        heads = [Node.named(f"a{layer}.h{head}") for head in range(shape.heads)]
        for hook, port in ports.items():
            destinations[f"blocks.{layer}.hook_{hook}"] = [(head, port) for head in heads]
        destinations[f"blocks.{layer}.hook_mlp_in"] = [(Node.named(f"m{layer}"), "")]
    destinations[f"blocks.{shape.layers - 1}.hook_resid_post"] = [(None, "")]
    return destinations


def _rows(hook: str, stored: object, targets: list[Target], shape: Shape) -> NDArray[np.float64]:
    """[target, source]."""
    try:
        array = np.asarray(stored, dtype=np.float64)
    except (TypeError, ValueError):
        raise AuditError(f"`{hook}` is not an array of numbers.") from None
    node, port = targets[0]
    sources = sources_before(node, shape)
    expected = (shape.heads, sources) if port else (sources,)
    if array.shape[1:] == expected:
        raise AuditError(
            f"it scores each edge at each of {len(array)} positions, but an edge is audited at all "
            "positions. Choose how to join them, as with `{hook: scores.sum(0) for hook, scores "
            "in saved.items()}`, and save that."
        )
    if array.shape != expected:
        raise AuditError(
            f"`{hook}` has shape {array.shape}, but this model ({shape}) needs {expected}. Name "
            "the model in which the scores were found."
        )
    return array.reshape(len(targets), sources)
