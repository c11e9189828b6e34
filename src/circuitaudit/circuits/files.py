"""Reads a circuit file of any format in docs/formats.md."""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from circuitaudit.circuits import score_maps, typed_lists
from circuitaudit.circuits.eap_tensors import read_eap_tensors
from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.selection import Graph, Rank, select
from circuitaudit.errors import AuditError, Problems
from circuitaudit.models.shape import Shape
from circuitaudit.study import limits
from circuitaudit.study.file_kinds import file_kind
from circuitaudit.study.json_text import parse_json
from circuitaudit.study.yaml_text import load_yaml


def read_circuit(
    path: Path,
    shape: Shape,
    *,
    top: int | None = None,
    threshold: float | None = None,
    rank: Rank = "absolute",
    as_nodes: bool = False,
) -> Circuit:
    """`top` or `threshold` selects by score, in place of the file's own selection."""
    parse = _open(path, shape)
    problems = Problems()
    with problems.at(str(path)):
        circuit = select(parse(), top=top, threshold=threshold, rank=rank, as_nodes=as_nodes)
    problems.raise_any()
    return circuit


def _open(path: Path, shape: Shape) -> Callable[[], Graph]:
    """The parser for the file. Faults in opening name the path, and the parser's do not."""
    kind, suffix = file_kind(path, limits.CIRCUIT_FILE_BYTES), path.suffix.lower()
    if kind == "pickle":
        raise AuditError(
            f"{path}: a pickle can run code, so it is never opened. In the environment that made "
            "it, write the circuit to a text file, one name a line: edges as a0.h1->a5.h5<q>, "
            "input->m0 and m3->logits, or nodes as a9.h6 and m8. EAP-IG has Graph.to_json."
        )
    if kind in ("spreadsheet", "parquet"):
        raise AuditError(
            f"{path}: a circuit cannot be read from a {kind} file. Save its names as text, one "
            "a line, such as a9.h6."
        )
    if kind == "zip" or suffix in (".pt", ".pth"):
        return partial(read_eap_tensors, path, shape)
    if suffix in (".yaml", ".yml"):
        return partial(_read_document, load_yaml(path, as_text=True), shape)
    text = limits.read_text(path, limits.CIRCUIT_FILE_BYTES)
    if suffix == ".json" or text.lstrip().startswith("{"):
        return lambda: _read_document(parse_json(text), shape)
    return partial(typed_lists.read_lines, text)


def _read_document(document: object, shape: Shape) -> Graph:
    if isinstance(document, list) or not document:
        return typed_lists.read_list(document if isinstance(document, list) else [])
    if not isinstance(document, dict):
        raise AuditError("expected a list, such as [a9.h6, m8], or a map from role to list.")
    score_maps.refuse_neurons(document)
    if any(isinstance(document.get(key), dict) for key in ("nodes", "edges")):
        return score_maps.read_eap_graph(document, shape)
    if any(isinstance(value, list) for value in document.values()):
        if "cfg" in document:
            score_maps.check_architecture(document["cfg"], shape)
        return typed_lists.read_groups(document)
    return score_maps.read_score_map(document, shape)
