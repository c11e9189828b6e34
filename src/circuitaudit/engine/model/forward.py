"""The forward pass. Every run of the project's own backend goes through this arithmetic.

It is differentiable, and takes tokens in any layout: only `attention` needs to know which they are.
"""

import math
from collections.abc import Callable, Mapping
from types import MappingProxyType

import torch
import torch.nn.functional as F
from torch import Tensor

from circuitaudit.circuits.bases import KEYS_VALUES
from circuitaudit.engine.backend import EMBEDDINGS, Links, SiteKey, Tap
from circuitaudit.engine.model.layers import ALL, Norm, repeat_heads
from circuitaudit.engine.model.transformer import Block, Transformer, soft_cap, without_keeping

QUERY_CHUNK = 256  # scores are held for this many positions at a time, so memory stays linear
FUSED_QUERIES = 64  # from so many, torch's fused attention is the quicker on a CPU
SCORES, MIXED = "bqhd,bkhd->bhqk", "bhqk,bkhd->bqhd"

# From a block, its queries and its memory (all keys, then all values), the heads' values.
Attention = Callable[[Block, Tensor, Tensor], Tensor]
NO_TAPS: Mapping[SiteKey, Tap] = MappingProxyType({})


def attend(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None = None) -> Tensor:
    """[B, Q, heads * head width], for queries at the last Q of the memory's [B, K] positions.

    `start` is the memory of earlier positions that all sequences share, and has no B.
    """
    count = queries.shape[1]
    if count <= QUERY_CHUNK:
        return _attend(block, queries, memory, start)
    earlier = memory.shape[1] - count
    chunks = []
    for first in range(0, count, QUERY_CHUNK):
        stop = first + QUERY_CHUNK
        asking, seen = queries[:, first:stop], memory[:, : earlier + stop]
        chunks.append(without_keeping(_attend, block, asking, seen, start))
    return torch.cat(chunks, dim=1)


def _attend(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None) -> Tensor:
    sequences, count, heads, width = queries.shape
    if count >= FUSED_QUERIES and queries.is_cpu and block.attention_cap is None:
        return _attend_fused(block, queries, memory, start)
    values = _values(memory).transpose(1, 2)
    weights = pattern(block, queries, memory, start)
    weights = weights.reshape(sequences, values.shape[1], -1, weights.shape[-1])
    shared = 0 if start is None else len(start)
    mixed = weights[..., shared:] @ values
    if start is not None:
        mixed = mixed + torch.einsum("bgqs,sgd->bgqd", weights[..., :shared], _values(start))
    return mixed.reshape(sequences, heads, count, width).transpose(1, 2).flatten(2)


def _attend_fused(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None) -> Tensor:
    memory = with_start(memory, start)
    mixed = F.scaled_dot_product_attention(
        queries.transpose(1, 2),
        _keys(memory).transpose(1, 2),
        _values(memory).transpose(1, 2),
        attn_mask=~_hidden(block, queries.shape[1], memory.shape[1], queries.device),
        scale=block.attention_scale,
        enable_gqa=True,
    )
    return mixed.transpose(1, 2).flatten(2)


def with_start(memory: Tensor, start: Tensor | None) -> Tensor:
    """Each sequence's memory, after a copy of the start that they share."""
    if start is None:
        return memory
    return torch.cat([start.expand(len(memory), *start.shape), memory], dim=1)


def attend_linked(
    block: Block, queries: Tensor, memory: Tensor, links: Links, padding: Tensor | None = None
) -> Tensor:
    """As `attend`, under an edit of links whose tokens are the memory's."""
    heads, width = queries.shape[2:]
    keys, values = repeat_heads(memory, 2 * heads).chunk(2, dim=-2)
    if links.values:
        other = links.replacements(block.layer).float().unflatten(-1, (-1, width))
        other_keys, other_values = repeat_heads(other, 2 * heads).chunk(2, dim=-2)
        positions = torch.arange(memory.shape[1], device=memory.device)
        positions = positions if padding is None else positions - padding[:, None]
        other_keys = _rotated(other_keys, *_turn(block, positions))
    chunks = []
    seen = memory.shape[1] - queries.shape[1]
    for asking in queries.split(QUERY_CHUNK, dim=1):
        seen += asking.shape[1]
        linked = links.pairs(block.layer, asking.shape[1], seen).to(asking.device)
        scores = torch.einsum(SCORES, asking, keys[:, :seen])
        if not links.values:
            weights = attention_weights(block, scores, padding, blocked=linked)
            chunks.append(torch.einsum(MIXED, weights, values[:, :seen]))
            continue
        scores = torch.einsum(SCORES, asking, other_keys[:, :seen]).where(linked, scores)
        weights = attention_weights(block, scores, padding)
        live = torch.einsum(MIXED, weights * ~linked, values[:, :seen])
        chunks.append(live + torch.einsum(MIXED, weights * linked, other_values[:, :seen]))
    return torch.cat(chunks, dim=1).flatten(2)


def pattern(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None = None) -> Tensor:
    """[B, heads, Q, keys]."""
    sequences, count, heads, width = queries.shape
    keys = _keys(memory)
    # The query heads that share a key head are taken as more queries of that one.
    grouped = queries.transpose(1, 2).reshape(sequences, keys.shape[2], -1, width)
    scores = grouped @ keys.transpose(1, 2).contiguous().mT
    if start is not None:
        scores = torch.cat([torch.einsum("bgqd,sgd->bgqs", grouped, _keys(start)), scores], dim=-1)
    return attention_weights(block, scores.reshape(sequences, heads, count, -1))


def attention_weights(
    block: Block, scores: Tensor, padding: Tensor | None = None, blocked: Tensor | None = None
) -> Tensor:
    """From products [B, heads, Q, keys]. `padding`, [B], is how many first keys are no tokens."""
    scores = soft_cap(scores * block.attention_scale, block.attention_cap)
    queries, keys = scores.shape[-2:]
    hidden = _hidden(block, queries, keys, scores.device)
    if padding is not None:
        positions = torch.arange(keys, device=scores.device)
        hidden = hidden | (positions < padding[:, None, None, None])
    if blocked is not None:
        hidden = hidden | blocked
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


def _hidden(block: Block, queries: int, keys: int, device: torch.device) -> Tensor:
    """[queries, keys]: the keys that come after a query, or before its window."""
    positions = torch.arange(keys, device=device)
    asking = positions[-queries:, None]
    if block.window is None:
        return positions > asking
    return (positions > asking) | (positions <= asking - block.window)


def _keys(memory: Tensor) -> Tensor:
    return memory.chunk(2, dim=-2)[0]


def _values(memory: Tensor) -> Tensor:
    return memory.chunk(2, dim=-2)[1]


class Forward:
    """A tap's result takes the place of its site's value. Subclasses skip or reroute a step."""

    def __init__(
        self,
        model: Transformer,
        taps: Mapping[SiteKey, Tap] = NO_TAPS,
        attention: Attention = attend,
        positions: Tensor | None = None,
        layers: slice = ALL,
    ) -> None:
        """By default the tokens are all of [B, T]."""
        self.model = model
        self.layers = layers  # those that `run` goes through
        self.positions = positions  # of each token in its sequence
        self.attention = attention
        self.taps = taps

    def run(self, embeddings: Tensor) -> Tensor:
        """Returns what the final norm reads."""
        stream = self.at(EMBEDDINGS, embeddings)
        for block in self.model.blocks[self.layers]:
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
        keys, values = memory.chunk(2, dim=-2)
        keys = self.normed(block.key_norm, keys)
        if watch := self.taps.get((KEYS_VALUES, block.layer)):  # it can only be read
            watch(torch.cat([keys, values], dim=-2).flatten(-2))
        if block.key_norm is None and not len(block.frequencies):
            return queries, memory
        positions = self.positions
        if positions is None:
            positions = torch.arange(stream.shape[1], device=stream.device)
        turn = _turn(block, positions)
        queries = _rotated(self.normed(block.query_norm, queries), *turn)
        return queries, torch.cat([_rotated(keys, *turn), values], dim=-2)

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

    def at(self, site: SiteKey, value: Tensor) -> Tensor:
        return self.taps[site](value) if site in self.taps else value

    def normed(self, norm: Norm | None, x: Tensor) -> Tensor:
        return x if norm is None else norm(x, self._scale(norm, x))

    def _scale(self, norm: Norm, x: Tensor) -> Tensor | None:
        return self.taps[norm.site](norm.scale(x)) if norm.site in self.taps else None


def _turn(block: Block, positions: Tensor) -> tuple[Tensor, Tensor]:
    angles = positions[..., None, None] * block.frequencies
    return angles.cos() * block.rotary_factor, angles.sin() * block.rotary_factor


def _rotated(heads: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    half = cos.shape[-1]
    low, high, rest = heads[..., :half], heads[..., half : 2 * half], heads[..., 2 * half :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], dim=-1)
