"""Lays prompts out as padded sequences, and finds an intervention's sites in them."""

from collections.abc import Iterator, Sequence
from math import ceil

import numpy as np
import torch

from circuitaudit.circuits import graph
from circuitaudit.engine.backend import Activations, Edit, Mask
from circuitaudit.engine.intervention import Intervention, Side
from circuitaudit.models.shape import Shape
from circuitaudit.tasks.prompts import Prompt, Tokens

PADDING = 1.1  # what a batch of sorted prompts is expected to grow by


class Batch:
    """Each prompt is one sequence, or two if its foil has several tokens."""

    def __init__(self, prompts: Sequence[Prompt], first_token: int = 0) -> None:
        self.prompts = prompts
        self.first_token = first_token  # its place in the shard's unpadded tokens
        self.sequences = [(row, more) for row in prompts for more in row.continuations]
        self.first_sequence = np.cumsum([0, *(len(row.continuations) for row in prompts)])[:-1]
        lengths = np.array([len(row.tokens) + len(more) for row, more in self.sequences])
        self.length = int(lengths.max())
        self.valid: Mask = np.arange(self.length) < lengths[:, None]
        self._positions: dict[str, Mask] = {}

    def tokens(self, side: Side) -> torch.Tensor:
        on_prompt = side == "prompt"
        return self.continued([r.tokens if on_prompt else r.counterfactual for r in self.prompts])

    def continued(self, starts: Sequence[Tokens]) -> torch.Tensor:
        """[B, T]: a stand-in for each prompt, followed by that prompt's continuations."""
        assert all(len(s) == len(row.tokens) for s, row in zip(starts, self.prompts, strict=True))
        sequences = [
            start + more
            for start, row in zip(starts, self.prompts, strict=True)
            for more in row.continuations
        ]
        return torch.tensor([tokens + (0,) * (self.length - len(tokens)) for tokens in sequences])

    def at(self, positions: Sequence[str]) -> Mask:
        """[B, T]. No names means everywhere."""
        for name in set(positions) - set(self._positions):
            columns = np.arange(self.length)
            if name == "end":
                ends = np.array([len(row.tokens) - 1 for row, _ in self.sequences])
                self._positions[name] = (columns >= ends[:, None]) & self.valid
            else:
                places = np.array([row.positions[name] for row, _ in self.sequences])
                self._positions[name] = columns == places[:, None]
        masks = [self._positions[name] for name in positions]
        return np.logical_or.reduce(masks) if masks else self.valid

    def edit(self, intervention: Intervention, values: Activations, shape: Shape) -> Edit:
        heads = np.zeros((shape.layers, *self.valid.shape, shape.heads), dtype=bool)
        mlps = np.zeros((shape.layers, *self.valid.shape), dtype=bool)
        circuit, edges = intervention.circuit, None
        if circuit.is_edges:
            listed = graph.edge_matrix(circuit.edges, shape)
            others = graph.existing_edges(shape) & bool(intervention.complement)
            edges = np.where(listed, intervention.edits_circuit, others)
        elif intervention.complement:
            heads[intervention.complement.head_layers(shape)] = self.valid[..., None]
            mlps[intervention.complement.mlp_layers(shape)] = self.valid
        for nodes, edited in (
            (circuit.nodes, intervention.edits_circuit),
            (intervention.also, True),
        ):
            for node in nodes:
                sites = mlps[node.layer] if node.is_mlp else heads[node.layer, :, :, node.head]
                sites[self.at(node.positions)] = edited
        return Edit(values, heads, mlps, edges, intervention.frozen_norms)


def batches(prompts: Sequence[Prompt], budget: int, multiple: int = 1) -> Iterator[Batch]:
    """Runs of prompts of about equal size, each within `budget` tokens, padding included.

    Their number is a multiple of `multiple`, unless padding forces more.
    """
    total = sum(row.size for row in prompts)
    even_share = total / (multiple * ceil(PADDING * total / budget / multiple))
    start = first_token = tokens = sequences = longest = 0
    for index, row in enumerate(prompts):
        length = len(row.tokens) + max(map(len, row.continuations))
        padded = (sequences + len(row.continuations)) * max(longest, length)
        if tokens and (padded > budget or tokens >= even_share):
            yield Batch(prompts[start:index], first_token)
            start, first_token, tokens, sequences, longest = index, first_token + tokens, 0, 0, 0
        tokens += row.size
        sequences += len(row.continuations)
        longest = max(longest, length)
    yield Batch(prompts[start:], first_token)
