"""The incremental backend: the project's own forward pass, which starts from the intact run."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.attention import attend, pattern
from circuitaudit.engine.backend import (
    Activations,
    DirectPath,
    Index,
    Mask,
    PostNorm,
    Site,
    Tables,
    Tap,
    node_sites,
)
from circuitaudit.engine.forward import Forward
from circuitaudit.engine.incremental_run import IncrementalIntact
from circuitaudit.engine.packing import Grid, PackedAttention
from circuitaudit.engine.parcel import Parcel
from circuitaudit.engine.transformer import Block, Transformer

# Sites whose values go into a product or come out of one, and so need only the weights' dtype.
NARROW_KINDS = ("heads", "mlp", "neurons")


class IncrementalBackend:
    shares_tokens = True

    def __init__(self, model: Transformer) -> None:
        self.model, self.shape, self.device = model, model.shape, model.device
        self.takes_lanes = model.device == "cpu"

    @torch.no_grad()
    def record(self, tokens: Tensor, valid: Mask, sites: Sequence[Site] = ()) -> Activations:
        model, parcel = self.model, Parcel(self.device)
        tables: dict[Site, Tensor] = {}

        def keep(site: Site, value: Tensor) -> Tensor:
            tables[site] = value.to(model.dtype) if site[0] in NARROW_KINDS else value
            return value

        scales = [norm.site for block in model.blocks for norm in block.norms]
        kept = [*node_sites(self.shape), *scales, *sites]
        taps: dict[Site, Tap] = {site: partial(keep, site) for site in kept}
        grid = Grid(valid, tokens.numpy())
        distinct = grid.distinct(valid)
        attention = PackedAttention(grid, distinct, distinct, None, parcel)
        ids = parcel.add(tokens.numpy().ravel()[distinct])
        positions = parcel.add(distinct % grid.length)
        Forward(model, taps, attention, positions()).run(model.embed(ids(), positions()))
        return Activations(tables, np.where(valid, np.searchsorted(distinct, grid.original), 0))

    @torch.no_grad()
    def resume(self, tables: Tables, sequences: Sequence[Index]) -> IncrementalIntact:
        return IncrementalIntact(self.model, tables, sequences)

    @torch.no_grad()
    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        patterns = []

        def watched(block: Block, queries: Tensor, memory: Tensor) -> Tensor:
            patterns.append(pattern(block, queries, memory))
            return attend(block, queries, memory)

        Forward(self.model, attention=watched).run(self.model.embed(tokens))
        return torch.stack(patterns)

    def mlp_out(self, layer: int) -> Tensor:
        return self.model.blocks[layer].mlp_out.weight

    def direct_path(self) -> DirectPath | None:
        model, norm = self.model, self.model.final_norm
        outs = [block.attention_out.weight for block in model.blocks]
        post_norms = [
            PostNorm(post_norm.gain, post_norm.epsilon, block.attention_out.bias)
            for block in model.blocks
            if (post_norm := block.attention_post_norm)
        ]
        cap = model.architecture.logit_cap
        return DirectPath(outs, norm.gain, norm.centred, model.unembedding, post_norms, cap)
