"""EAP-IG's .pt files. The only reader that needs torch."""

import zipfile
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.graph import all_nodes, edge_at, existing_edges
from circuitaudit.circuits.parts import Part
from circuitaudit.circuits.score_maps import check_architecture, refuse_neurons
from circuitaudit.circuits.selection import Candidates, Graph
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape
from circuitaudit.study import limits

EXPORT = "Export the graph with EAP-IG's Graph.to_pt or Graph.to_json."


def read_eap_tensors(path: Path, shape: Shape) -> Graph:
    _check_archive(path)
    stored = _load(path)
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


def _check_archive(path: Path) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError):
        members = []
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise AuditError(f"not a whole file in torch's zip format. {EXPORT}")
    if sum(member.file_size for member in members) > limits.CIRCUIT_FILE_BYTES:
        raise AuditError(
            f"it unpacks to over {limits.CIRCUIT_FILE_BYTES // limits.MB} MB, the limit for a "
            "circuit file. List the selected edges in a text file."
        )


def _load(path: Path) -> dict[str, Any]:
    """The file's entries, with its marks and scores as numpy arrays."""
    import torch

    try:
        stored = torch.load(path, map_location="cpu", weights_only=True)
    except Exception:  # torch raises many kinds, and advises an unsafe load in their text
        raise AuditError(
            f"it is damaged, or holds Python objects, which are never unpickled. {EXPORT}"
        ) from None
    if not isinstance(stored, dict):
        raise AuditError(f"not an EAP-IG graph. {EXPORT}")
    for key in ("nodes_in_graph", "nodes_scores", "edges_in_graph", "edges_scores"):
        tensor = stored.get(key)
        if (
            isinstance(tensor, torch.Tensor)
            and tensor.layout == torch.strided
            and tensor.numel() <= limits.CIRCUIT_FILE_BYTES
        ):
            stored[key] = tensor.detach().double().numpy()
    return stored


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
