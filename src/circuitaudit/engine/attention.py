"""Causal attention. A memory is all keys and then all values, [..., their heads, head width]."""

import math

import torch
from torch import Tensor

from circuitaudit.engine.transformer import Block, soft_cap

QUERY_CHUNK = 256  # scores are held for this many positions at a time, so memory stays linear


def attend(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None = None) -> Tensor:
    """[B, Q, heads * head width], for queries at the last Q of the memory's [B, K] positions.

    `start` is the memory of earlier positions that all sequences share, and has no B.
    """
    count = queries.shape[1]
    earlier = memory.shape[1] - count
    chunks = []
    for first in range(0, count, QUERY_CHUNK):
        stop = first + QUERY_CHUNK
        chunks.append(_attend(block, queries[:, first:stop], memory[:, : earlier + stop], start))
    return chunks[0] if len(chunks) == 1 else torch.cat(chunks, dim=1)


def _attend(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None) -> Tensor:
    sequences, count, heads, width = queries.shape
    values = _values(memory).transpose(1, 2)
    weights = pattern(block, queries, memory, start)
    weights = weights.reshape(sequences, values.shape[1], -1, weights.shape[-1])
    shared = 0 if start is None else len(start)
    mixed = weights[..., shared:] @ values
    if start is not None:
        mixed = mixed + torch.einsum("bgqs,sgd->bgqd", weights[..., :shared], _values(start))
    return mixed.reshape(sequences, heads, count, width).transpose(1, 2).flatten(2)


def pattern(block: Block, queries: Tensor, memory: Tensor, start: Tensor | None = None) -> Tensor:
    """[B, heads, Q, keys]."""
    sequences, count, heads, width = queries.shape
    keys = _keys(memory)
    # The query heads that share a key head are taken as more queries of that one.
    grouped = queries.transpose(1, 2).reshape(sequences, keys.shape[2], -1, width)
    scores = grouped @ keys.transpose(1, 2).contiguous().mT
    if start is not None:
        scores = torch.cat([torch.einsum("bgqd,sgd->bgqs", grouped, _keys(start)), scores], dim=-1)
    scores = soft_cap(scores * block.attention_scale, block.attention_cap)
    scores = scores.reshape(sequences, heads, count, -1)

    positions = torch.arange(scores.shape[-1], device=scores.device)
    distance = positions[-count:, None] - positions
    hidden = distance < 0
    if block.window is not None:
        hidden = hidden | (distance >= block.window)
    return scores.masked_fill(hidden, -math.inf).softmax(-1)


def _keys(memory: Tensor) -> Tensor:
    return memory.chunk(2, dim=-2)[0]


def _values(memory: Tensor) -> Tensor:
    return memory.chunk(2, dim=-2)[1]
