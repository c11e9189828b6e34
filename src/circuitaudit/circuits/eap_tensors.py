"""EAP-IG's .pt files."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.graph import all_nodes, edge_at, existing_edges
from circuitaudit.circuits.parts import Part
from circuitaudit.circuits.score_maps import check_architecture, refuse_neurons
from circuitaudit.circuits.selection import Candidates, Graph
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape

EAP_TENSORS = {
    "nodes_in_graph",
    "nodes_scores",
    "edges_in_graph",
    "edges_scores",
    "neurons_in_graph",
}
EXPORT = "Export the graph with EAP-IG's Graph.to_pt or Graph.to_json."


def read_eap_tensors(stored: Mapping[str, Any], shape: Shape) -> Graph:
    refuse_neurons(stored)
    check_architecture(stored.get("cfg"), shape)
    real = existing_edges(shape)
    # Of the sources, the first is the input, which is no node. The matrices also have cells for
    # edges that run backwards, and EAP-IG leaves stray values in them.
    nodes = all_nodes(shape)
    return Graph(
        nodes=_candidates(stored, "nodes", np.arange(len(real)) > 0, lambda at: nodes[at - 1]),
        edges=_candidates(stored, "edges", real, lambda start, end: edge_at(start, end, shape)),
    )


def _candidates(
    stored: Mapping[str, Any], kind: str, real: NDArray[np.bool_], part_at: Callable[..., Part]
) -> Candidates:
    marks = _array(stored, f"{kind}_in_graph", real.shape, 0.0)
    scores = _array(stored, f"{kind}_scores", real.shape, np.nan)
    if not np.isin(marks, (0, 1)).all():
        raise AuditError(f"`{kind}_in_graph` holds values other than true and false. {EXPORT}")
    scored = real & ~np.isnan(scores)
    parts = [part_at(*at) for at in np.argwhere(scored).tolist()]
    return Candidates(
        [part_at(*at) for at in np.argwhere(real & (marks == 1)).tolist()],
        dict(zip(parts, scores[scored].tolist(), strict=True)),
    )


def _array(
    stored: Mapping[str, Any], key: str, size: tuple[int, ...], absent: float
) -> NDArray[np.float64]:
    array = stored.get(key)
    if array is None:
        return np.full(size, absent)
    if not isinstance(array, np.ndarray) or array.shape != size:
        found = f"has shape {array.shape}" if isinstance(array, np.ndarray) else "is no tensor"
        raise AuditError(f"`{key}` {found}, but the model needs shape {size}. {EXPORT}")
    return array
