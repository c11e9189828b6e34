"""The forward pass. Every run of the project's own backend goes through this arithmetic.

It is differentiable, and takes tokens in any layout: only `attention` needs to know which they are.
"""

from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
from torch import Tensor

from circuitaudit.engine.attention import attend
from circuitaudit.engine.backend import EMBEDDINGS, Site, Tap
from circuitaudit.engine.layers import Norm
from circuitaudit.engine.transformer import Block, Transformer

# From a block, its queries and its memory (all keys, then all values), the heads' values.
Attention = Callable[[Block, Tensor, Tensor], Tensor]
NO_TAPS: Mapping[Site, Tap] = MappingProxyType({})


class Forward:
    """A tap's result takes the place of its site's value. Subclasses skip or reroute a step."""

    def __init__(
        self,
        model: Transformer,
        taps: Mapping[Site, Tap] = NO_TAPS,
        attention: Attention = attend,
        positions: Tensor | None = None,
    ) -> None:
        """By default the tokens are all of [B, T]."""
        self.model = model
        self.positions = positions  # of each token in its sequence
        self.attention = attention
        self.taps = taps

    def run(self, embeddings: Tensor) -> Tensor:
        """Returns what the final norm reads."""
        stream = self.at(EMBEDDINGS, embeddings)
        for block in self.model.blocks:
            stream = self.block(block, self.at(("stream", block.layer), stream))
        stream = self.at(("stream", self.model.shape.layers), stream)
        return self.at(("final_stream", 0), stream)

    def block(self, block: Block, stream: Tensor) -> Tensor:
        layer = block.layer
        heads = self.at(("heads", layer), self.heads(block, stream))
        attended = self.at(("attention", layer), self.attention_write(block, heads))
        middle = self.at(("middle", layer), stream + attended)
        mlp = self.mlp(block, stream if self.model.shape.parallel else middle)
        return middle + self.at(("mlp", layer), mlp)

    def heads(self, block: Block, stream: Tensor) -> Tensor:
        """[..., heads * head width], the input to the output projection."""
        return self.attention(block, *self.project(block, stream))

    def project(self, block: Block, stream: Tensor) -> tuple[Tensor, Tensor]:
        """The queries and the memory, each [..., their heads, head width]."""
        heads = self.model.shape.heads
        qkv = self.at(("qkv", block.layer), self.qkv(block, stream))
        queries, memory = qkv[..., :heads, :], qkv[..., heads:, :]
        if block.key_norm is None and not len(block.frequencies):
            return queries, memory
        keys, values = memory.chunk(2, dim=-2)
        positions = self.positions
        if positions is None:
            positions = torch.arange(stream.shape[1], device=stream.device)
        angles = positions[..., None, None] * block.frequencies
        turn = angles.cos() * block.rotary_factor, angles.sin() * block.rotary_factor
        queries = _rotated(self.normed(block.query_norm, queries), *turn)
        keys = _rotated(self.normed(block.key_norm, keys), *turn)
        return queries, torch.cat([keys, values], dim=-2)

    def qkv(self, block: Block, stream: Tensor) -> Tensor:
        """All queries, keys and values as projected. A tap may give each query head its own."""
        stream = self.at(("attention_stream", block.layer), stream)
        projected = block.qkv(self.normed(block.attention_norm, stream))
        return projected.unflatten(-1, (-1, self.model.shape.head_width))

    def attention_write(self, block: Block, heads: Tensor) -> Tensor:
        return self.normed(block.attention_post_norm, block.attention_out(heads))

    def mlp(self, block: Block, stream: Tensor) -> Tensor:
        layer, norm = block.layer, block.mlp_norm
        stream = self.at(("mlp_stream", layer), stream)
        if watch := self.taps.get(("mlp_normalized", layer)):  # it can only be read
            watch(norm.without_gain(stream, self._scale(norm, stream)) if norm else stream)
        normed = self.at(("mlp_input", layer), self.normed(norm, stream))
        neurons = block.mlp_in(normed)
        if block.mlp_gated:
            neurons = neurons * block.mlp_gated(normed)
        neurons = self.at(("neurons", layer), neurons)
        return self.normed(block.mlp_post_norm, block.mlp_out(neurons))

    def at(self, site: Site, value: Tensor) -> Tensor:
        return self.taps[site](value) if site in self.taps else value

    def normed(self, norm: Norm | None, x: Tensor) -> Tensor:
        return x if norm is None else norm(x, self._scale(norm, x))

    def _scale(self, norm: Norm, x: Tensor) -> Tensor | None:
        return self.taps[norm.site](norm.scale(x)) if norm.site in self.taps else None


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
