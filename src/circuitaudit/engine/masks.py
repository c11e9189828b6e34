"""Turns an intervention into masks over one batch. `rewrites` adds those of finer parts."""

from collections.abc import Mapping

import numpy as np

from circuitaudit.circuits import graph
from circuitaudit.engine.backend import Activations, Edit, Mask, Tables
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.coders import Coder
from circuitaudit.engine.codes import Codes
from circuitaudit.engine.intervention import Intervention
from circuitaudit.engine.rewrites import rewrites_of
from circuitaudit.models.shape import Shape


def edit_of(
    intervention: Intervention,
    batch: Batch,
    codes: Codes,
    unchanged: Mask,
    coders: Mapping[str, Coder],
    shape: Shape,
) -> Edit:
    heads = np.zeros((shape.layers, *batch.valid.shape, shape.heads), dtype=bool)
    mlps = np.zeros((shape.layers, *batch.valid.shape), dtype=bool)
    circuit, edges = intervention.circuit, None
    if circuit.is_edges:
        listed = graph.edge_matrix(circuit.edges, shape)
        others = graph.existing_edges(shape) & bool(intervention.complement)
        edges = np.where(listed, intervention.edits_circuit, others)
    elif intervention.complement:
        heads[intervention.complement.head_layers(shape)] = batch.valid[..., None]
        mlps[intervention.complement.mlp_layers(shape)] = batch.valid
    for nodes, edited in ((circuit.nodes, intervention.edits_circuit), (intervention.also, True)):
        for node in (node for node in nodes if node.is_module):
            tokens = mlps[node.layer] if node.is_mlp else heads[node.layer, :, :, node.unit]
            tokens[batch.at(node.positions)] = edited
    names = {name for node in (*circuit.nodes, *intervention.also) for name in node.positions}
    return Edit(
        codes.vectors,
        heads,
        mlps,
        unchanged,
        named=[batch.at([name]) for name in names],
        rewrites=rewrites_of(intervention, batch, codes, coders, shape),
        edges=edges,
        frozen_norms=intervention.frozen_norms,
    )


def constant_edit(
    intervention: Intervention, batch: Batch, constants: Tables, shape: Shape
) -> Edit:
    """Optimal ablation: one vector for each head or MLP, and the first position left as it is."""
    values = Activations(constants, np.zeros(batch.valid.shape, dtype=np.int64))
    is_first = batch.valid & (np.arange(batch.length) == 0)
    edit = edit_of(intervention, batch, Codes(values, intervention.values), is_first, {}, shape)
    edit.heads[:, :, 0] = False
    edit.mlps[:, :, 0] = False
    return edit
