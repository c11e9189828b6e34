"""Maps from a part's name to its mark and score, as EAP-IG and MIB save them."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from statistics import fmean
from typing import Any

import numpy as np

from circuitaudit.circuits import notation
from circuitaudit.circuits.graph import edge_matrix, existing_edges, source_index
from circuitaudit.circuits.parts import Circuit, Edge, Part
from circuitaudit.circuits.selection import Candidates, Entry, Graph, Listing
from circuitaudit.circuits.values import is_boolean, read_flag, read_score
from circuitaudit.errors import AuditError, Problems, suggest
from circuitaudit.models.shape import Shape
from circuitaudit.wording import listed

NEURON_KEYS = ("neurons", "neurons_in_graph", "neurons_scores")


def is_eap_graph(document: Mapping[str, Any]) -> bool:
    has_maps = any(isinstance(document.get(key), dict) for key in ("nodes", "edges"))
    return has_maps and ("cfg" in document or {"nodes", "edges"} <= document.keys())


def read_eap_graph(document: Mapping[str, Any], shape: Shape) -> Graph:
    refuse_neurons(document)
    check_architecture(document.get("cfg"), shape)
    problems = Problems()
    sections = {}
    for key in ("nodes", "edges"):
        with problems.at(key):
            entries = _entries(document.get(key) or {})
            if any(isinstance(entry.part, Edge) != (key == "edges") for entry in entries):
                raise AuditError(f"only {key} belong here. Export the graph again.")
            sections[key] = Candidates.of(entries)
    problems.raise_any()
    unread = [f"`{key}`" for key in document if key not in ("cfg", "nodes", "edges")]
    notes = [f"Not read: {listed(unread)}."] if unread else []
    return Graph(nodes=sections["nodes"], edges=sections["edges"], notes=notes)


def is_selected_by_nodes(graph: Graph, shape: Shape) -> bool:
    """Whether the marked edges are just those that EAP-IG marks when it selects nodes.

    It marks every edge that leaves the input or a chosen node. Pruning then drops those that end
    at another node.
    """
    nodes = Circuit.of(graph.nodes.marked).nodes
    edges = Circuit.of(graph.edges.marked).edges
    if not (nodes and edges):
        return False
    real = existing_edges(shape)
    chosen = np.zeros(len(real), dtype=bool)
    chosen[[source_index(node, shape) for node in (None, *nodes)]] = True
    leaving = real & chosen[:, None]
    inputs = [Edge(None, node, port) for node in nodes for port in notation.ports_of(node)]
    reached = edge_matrix([*inputs, Edge(None, None)], shape)[0]
    marked = edge_matrix(edges, shape)
    return np.array_equal(marked, leaving) or np.array_equal(marked, leaving & reached)


def read_score_map(document: Mapping[str, Any], shape: Shape) -> Listing:
    entries = _entries(document)
    parts = list({entry.part for entry in entries})
    notation.check_one_kind(parts)
    _check_span(parts, shape)
    if any(isinstance(value, list) for value in document.values()):
        return Listing(entries, ["A part's score is the mean of its list."])
    return Listing(entries)


def refuse_neurons(mapping: Mapping[str, Any]) -> None:
    for key in NEURON_KEYS:
        if mapping.get(key) is not None:
            raise AuditError(
                f"the file has neuron-level masks (`{key}`). They select coordinates of a node's "
                "output, not an MLP's neurons, and cannot be audited. Export the circuit with "
                "whole nodes or edges."
            )


def check_architecture(cfg: object, shape: Shape) -> None:
    if not isinstance(cfg, Mapping) or not {"n_layers", "n_heads"} <= cfg.keys():
        raise AuditError(
            "`cfg` with `n_layers` and `n_heads` is missing, so the file cannot be checked "
            "against the model. Export it again with EAP-IG's Graph.to_json."
        )
    parallel = read_flag(cfg.get("parallel_attn_mlp", shape.parallel))
    layers = cfg["n_layers"]
    heads = cfg["n_heads"]
    width = cfg.get("d_model", shape.width)
    sizes = [str(size).removesuffix(".0") for size in (layers, heads, width)]
    if sizes != [str(shape.layers), str(shape.heads), str(shape.width)] or (
        parallel != shape.parallel
    ):
        stated_width = f", width {width}" if "d_model" in cfg else ""
        blocks = ", parallel blocks" if parallel else ""
        raise _another_model(f"{layers} layers, {heads} heads{stated_width}{blocks}", shape)


def _another_model(described: str, shape: Shape) -> AuditError:
    return AuditError(
        f"the circuit is for a model with {described}, but this model has {shape}. Name the "
        "model in which the circuit was found."
    )


def _check_span(parts: Sequence[Part], shape: Shape) -> None:
    """With no `cfg`, the names show a larger model, or the whole graph of a smaller one."""
    nodes = Circuit.of(parts).touched
    layers = 1 + max((node.layer for node in nodes), default=0)
    heads = 1 + max((node.head or 0 for node in nodes), default=0)
    if layers > shape.layers or heads > shape.heads:
        raise _another_model(f"at least {layers} layers and {heads} heads", shape)
    if heads > 1 and (layers, heads) != (shape.layers, shape.heads):
        for parallel in (False, True):
            smaller = replace(shape, layers=layers, heads=heads, parallel=parallel)
            if isinstance(parts[0], Edge) and len(parts) == existing_edges(smaller).sum():
                raise _another_model(f"{layers} layers, {heads} heads", shape)


def _entries(named: object) -> list[Entry]:
    if not isinstance(named, Mapping):
        raise AuditError("expected a map from each name to its `in_graph` and `score`.")
    problems = Problems()
    entries = []
    for name, value in named.items():
        if isinstance(value, Mapping):
            refuse_neurons(value)
        # The embeddings and the logits are always live, so they take no place in a top N.
        if notation.is_model_end(name):
            continue
        where = ""
        try:  # not `problems.at`, which is slow for a million edges
            part = notation.parse_part(name)
            where = repr(name)
            entries.append(_entry(part, value))
        except AuditError as error:
            problems.add(where, str(error))
    problems.raise_any()
    return entries


def _entry(part: Part, value: object) -> Entry:
    if isinstance(value, Mapping):
        if value and "in_graph" not in value and "score" not in value:
            key = next(iter(value))
            raise AuditError(f"unknown key {key!r}. {suggest(key, ('in_graph', 'score'))}")
        return Entry(part, read_flag(value.get("in_graph", False)), read_score(value.get("score")))
    if isinstance(value, list):
        trials = [read_score(trial) for trial in value]
        if not all(map(math.isfinite, trials)):
            raise AuditError("its list of scores has a gap or an infinity, and so has no mean.")
        return Entry(part, marked=False, score=fmean(trials) if trials else math.nan)
    # Early EAP-IG files give a node's mark alone, and auto-circuit an edge's score alone.
    if is_boolean(value):
        return Entry(part, read_flag(value))
    return Entry(part, marked=False, score=read_score(value))
