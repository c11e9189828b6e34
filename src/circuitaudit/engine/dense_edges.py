"""Edge ablation by its definition, inside the library's own model.

Every target sums over every source. That is slow, and shares no shortcut with `edge_pass`,
which it is there to check.
"""

from functools import partial
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from circuitaudit.circuits.graph import existing_edges
from circuitaudit.engine.backend import DirectPath, Edit, Site, Tap
from circuitaudit.models.families import Layout
from circuitaudit.models.shape import Shape


def ungroup_attention(blocks: Any, layout: Layout, shape: Shape) -> None:
    """Gives each query head its own copy of the key and value weights. No output changes."""
    for block in blocks if len(layout.qkv) == 3 else []:
        attention = getattr(block, layout.attention_out.split(".")[0])
        copies, attention.num_key_value_groups = attention.num_key_value_groups, 1
        for projection in attrgetter(*layout.qkv[1:])(block) if copies > 1 else []:
            for parameter in projection.parameters():
                by_head = parameter.data.unflatten(0, (-1, shape.head_width))
                parameter.data = by_head.repeat_interleave(copies, dim=0).flatten(0, 1)


class DenseEdges:
    def __init__(
        self,
        blocks: Any,
        layout: Layout,
        shape: Shape,
        path: DirectPath,
        edit: Edit,
        scales: list[Tensor] | None,
    ) -> None:
        self.blocks, self.layout, self.shape, self.path = blocks, layout, shape, path
        self.values, self.scales = edit.values, scales
        self.ablated = torch.as_tensor(edit.edges, dtype=torch.float32)
        self.kept = torch.as_tensor(existing_edges(shape), dtype=torch.float32) - self.ablated
        self.live: list[Tensor] = []  # the outputs of the sources so far
        self.replacements: list[Tensor] = []
        self.qkv = torch.empty(0)  # [B, T, 3, heads, head width]

    def taps(self) -> dict[Site, Tap]:
        taps: dict[Site, Tap] = {
            ("embeddings", 0): partial(self._source, self.values.at(("embeddings", 0))),
            ("final_stream", 0): partial(self._input, -1, self.shape.layers),
        }
        for layer in range(self.shape.layers):
            mlp_target = (layer + 1) * (3 * self.shape.heads + 1) - 1
            taps["attention_stream", layer] = partial(self._project, layer)
            for number in range(len(self.layout.qkv)):
                taps[f"qkv{number}", layer] = partial(self._projected, number)
            taps["heads", layer] = partial(self._head_sources, layer)
            attended = layer if self.shape.parallel else layer + 1
            taps["mlp_stream", layer] = partial(self._input, mlp_target, attended)
            taps["mlp", layer] = partial(self._source, self.values.at(("mlp", layer)))
        return taps

    def _source(self, replacement: Tensor, live: Tensor) -> Tensor:
        self.live.append(live.float())
        self.replacements.append(replacement.to(live.device).float())
        return live

    def _head_sources(self, layer: int, live: Tensor) -> Tensor:
        heads, replacement = self.shape.heads, self.values.at(("heads", layer)).to(live.device)
        weights = self.path.attention_out[layer].float().chunk(heads, dim=1)
        for outputs, values in ((self.live, live), (self.replacements, replacement)):
            by_head = zip(values.float().chunk(heads, dim=-1), weights, strict=True)
            outputs.extend(value @ weight.T for value, weight in by_head)
        return live

    def _inputs(self, targets: slice, layers_of_bias: int) -> Tensor:
        total = self.live[0].new_zeros(())
        for edges, outputs in ((self.kept, self.live), (self.ablated, self.replacements)):
            weights = edges[: len(outputs), targets].to(total.device)
            total = total + torch.einsum("sn,sbtd->nbtd", weights, torch.stack(outputs))
        biases = [attrgetter(self.layout.attention_out)(block).bias for block in self.blocks]
        return total + sum(bias.float() for bias in biases[:layers_of_bias] if bias is not None)

    def _input(self, target: int, layers_of_bias: int, stream: Tensor) -> Tensor:
        return self._inputs(slice(target, target + 1 or None), layers_of_bias)[0].to(stream)

    def _project(self, layer: int, stream: Tensor) -> Tensor:
        layout, heads, block = self.layout, self.shape.heads, self.blocks[layer]
        first = layer * (3 * heads + 1)
        inputs = self._inputs(slice(first, first + 3 * heads), layer)
        norm = attrgetter(layout.attention_norm)(block)
        if not layout.rms_norm:
            inputs = inputs - inputs.mean(-1, keepdim=True)
        epsilon = norm.variance_epsilon if layout.rms_norm else norm.eps
        live_scale = (inputs.square().mean(-1, keepdim=True) + epsilon).sqrt()
        normed = inputs / (self.scales[2 * layer] if self.scales else live_scale) * norm.weight
        normed = normed if layout.rms_norm else normed + norm.bias
        projections = [attrgetter(name)(block) for name in layout.qkv]
        weight = torch.cat([p.weight.T if layout.transposed else p.weight for p in projections])
        by_port = normed.unflatten(0, (3, heads))
        self.qkv = torch.einsum("phbtd,phed->btphe", by_port, self._by_port(weight))
        if projections[0].bias is not None:
            self.qkv = self.qkv + self._by_port(torch.cat([p.bias for p in projections]))
        return stream

    def _by_port(self, fused: Tensor) -> Tensor:
        if self.layout.qkv_by_head:
            return fused.float().unflatten(0, (self.shape.heads, 3, -1)).transpose(0, 1)
        return fused.float().unflatten(0, (3, self.shape.heads, -1))

    def _projected(self, number: int, own: Tensor) -> Tensor:
        if len(self.layout.qkv) == 3:
            return self.qkv[:, :, number].flatten(2).to(own)
        return (
            (self.qkv.transpose(2, 3) if self.layout.qkv_by_head else self.qkv).flatten(2).to(own)
        )
