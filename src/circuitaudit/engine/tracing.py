"""The nnsight backend."""

from collections.abc import Iterator
from operator import attrgetter
from pathlib import Path
from typing import Any

import nnsight
import torch
from torch import Tensor

from circuitaudit.engine.backend import DirectPath, Edit, Site, Tap
from circuitaudit.engine.dense_edges import DenseEdges, ungroup_attention
from circuitaudit.engine.hooked import HookedBackend, load_pretrained, unembed_in_float32
from circuitaudit.errors import AuditError
from circuitaudit.models.families import LAYOUTS
from circuitaudit.models.shape import Shape


class NnsightBackend(HookedBackend):
    def __init__(self, folder: Path, shape: Shape, device: str, dtype: torch.dtype) -> None:
        self.shape, self.device, self.norms = shape, device, 2 * shape.layers + 1
        self.layout = LAYOUTS[shape.model_type]
        self.model = load_pretrained(folder, device, dtype)
        unembed_in_float32(self.model)
        self._base = attrgetter(self.layout.base)(self.model)
        self._traced = nnsight.NNsight(self.model)
        self._sites = list(self._in_running_order())

    def _in_running_order(self) -> Iterator[tuple[Site, Any, str]]:
        """Each site with its module and the way to tap it. nnsight takes them in no other order."""
        layout = self.layout
        base = attrgetter(layout.base)(self._traced)
        for layer, block in enumerate(attrgetter(layout.blocks)(base)):
            norm, out, mlp_norm = attrgetter(
                layout.attention_norm, layout.attention_out, layout.mlp_norm
            )(block)
            if layer == 0:
                yield ("embeddings", 0), block, "input"
            yield ("attention_stream", layer), norm, "input"
            yield ("scale", 2 * layer), norm, "scale"
            for number, name in enumerate(layout.qkv):
                yield (f"qkv{number}", layer), attrgetter(name)(block), "output"
            yield ("heads", layer), out, "input"
            yield ("pattern", layer), getattr(block, layout.attention_out.split(".")[0]), "pattern"
            yield ("mlp_stream", layer), mlp_norm, "input"
            yield ("scale", 2 * layer + 1), mlp_norm, "scale"
            yield ("mlp", layer), block.mlp, "output"
        final = attrgetter(layout.final_norm)(base)
        yield ("final_stream", 0), final, "input"
        yield ("scale", 2 * self.shape.layers), final, "scale"
        yield ("final_normed", 0), final, "output"

    def _forward(self, tokens: Tensor, taps: dict[Site, Tap], last: int) -> Tensor:
        with self._traced.trace(tokens, logits_to_keep=last, use_cache=False):
            for site, module, how in self._sites:
                if site in taps:
                    self._tap(module, how, taps[site])
            logits = nnsight.save(self._traced.output.logits)
        return logits

    def _tap(self, module: Any, how: str, tap: Tap) -> None:
        if how == "input":
            module.input = tap(module.input)
        elif how == "output":
            module.output = tap(module.output)
        elif how == "pattern":
            tap(module.output[1])
        else:
            stream = module.input.float()
            if self.layout.rms_norm:
                epsilon, bias = module.variance_epsilon, 0.0
            else:
                epsilon, bias, stream = module.eps, module.bias, stream - stream.mean(-1, True)
            scale = tap((stream.square().mean(-1, keepdim=True) + epsilon).sqrt())
            module.output = (stream / scale * module.weight + bias).to(module.weight.dtype)

    def _direct_path(self) -> DirectPath:
        layout = self.layout
        blocks = attrgetter(layout.blocks)(self._base)
        outs = [attrgetter(layout.attention_out)(block).weight for block in blocks]
        return DirectPath(
            [weight.T if layout.transposed else weight for weight in outs],
            attrgetter(layout.final_norm)(self._base).weight,
            centred=not layout.rms_norm,
            unembedding=self.model.get_output_embeddings().weight,
        )

    def edge_taps(self, edit: Edit, scales: list[Tensor] | None) -> dict[Site, Tap]:
        if (path := self.direct_path()) is None:
            raise AuditError(
                "this model's module outputs do not sum to its residual stream, so it has no edges."
            )
        blocks = attrgetter(self.layout.blocks)(self._base)
        ungroup_attention(blocks, self.layout, self.shape)
        return DenseEdges(blocks, self.layout, self.shape, path, edit, scales).taps()
