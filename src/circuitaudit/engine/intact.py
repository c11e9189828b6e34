"""Rebuilds the unedited run from the recorded node values, so the cache need hold little else."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import EMBEDDINGS, Activations, Index, Site, Tables
from circuitaudit.engine.forward import Forward
from circuitaudit.engine.tables import LazyTables
from circuitaudit.engine.transformer import Block, Transformer


def rebuild(
    model: Transformer, recorded: Tables, sequences: Sequence[Index]
) -> tuple[Index, Tables]:
    """The rows of `recorded` that the sequences use, and for each of them the state of the run.

    That is the `stream` before each layer and after the last, and each layer's `memory`.
    """
    rows, first_use = np.unique(np.concatenate(sequences), return_index=True)
    positions = np.concatenate([np.arange(len(sequence)) for sequence in sequences])[first_use]
    sent = torch.from_numpy(positions).to(model.device)
    streams = _Replay(model, Activations(recorded, rows[None])).streams()

    def state(site: Site) -> Tensor:
        kind, layer = site
        if kind == "stream":
            return streams[layer]
        _, memory = Forward(model, positions=sent).project(model.blocks[layer], streams[layer])
        return memory.contiguous()

    layers = model.shape.layers
    sites = [("stream", layer) for layer in range(layers + 1)]
    sites += [("memory", layer) for layer in range(layers)]
    return rows, LazyTables(sites, state)


class _Replay(Forward):
    """Skips attention and the MLPs, whose results were recorded."""

    def __init__(self, model: Transformer, recorded: Activations) -> None:
        super().__init__(model)
        self._recorded = recorded

    def streams(self) -> list[Tensor]:
        streams = [self._value(EMBEDDINGS)]
        for block in self.model.blocks:
            streams.append(self.block(block, streams[-1]))
        return streams

    def heads(self, block: Block, stream: Tensor) -> Tensor:
        return self._value(("heads", block.layer))

    def mlp(self, block: Block, stream: Tensor) -> Tensor:
        return self._value(("mlp", block.layer))

    def _value(self, site: Site) -> Tensor:
        return self._recorded.at(site)[0].float()
