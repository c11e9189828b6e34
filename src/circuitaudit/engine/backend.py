"""The interface that every backend implements. B sequences of T tokens, padded on the right."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from typing import Protocol

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from circuitaudit.models.shape import Shape

Mask = NDArray[np.bool_]
Index = NDArray[np.int64]
# A kind and a number. `heads`, `mlp` and `pattern` go by layer, and `scale` by norm, the final one
# last. `embeddings`, `final_stream` and `final_normed` are numbered 0.
Site = tuple[str, int]
Tap = Callable[[Tensor], Tensor]


@dataclass(frozen=True)
class Activations:
    """The value of every node. The leading dimensions are [B, T], or [tokens] on disk."""

    embeddings: Tensor  # [..., width]
    heads: Tensor  # [..., layers, heads * head width], the input to the output projection
    mlps: Tensor  # [..., layers, width]

    def tensors(self) -> dict[str, Tensor]:
        return {field.name: getattr(self, field.name) for field in fields(self)}

    def at(self, site: Site) -> Tensor:
        """[B, T, the site's width]."""
        kind, layer = site
        if kind == "embeddings":
            return self.embeddings
        return {"heads": self.heads, "mlp": self.mlps}[kind][:, :, layer]

    def __getitem__(self, index: Tensor) -> "Activations":
        rows = (tensor.index_select(0, index.flatten()) for tensor in self.tensors().values())
        return Activations(*(tensor.unflatten(0, index.shape) for tensor in rows))


@dataclass(frozen=True)
class Edit:
    """Which sites take `values` in place of their own."""

    values: Activations
    heads: Mask  # [layers, B, T, heads]
    mlps: Mask  # [layers, B, T]
    edges: Mask | None = None  # [source, target], as in circuits.graph; with no node edited
    frozen_norms: bool = False


@dataclass(frozen=True, eq=False)
class Readout:
    """What to compute from the last layer."""

    tokens: Index  # ascending indices into the flattened [B, T]
    picks: tuple[Index, Index] | None  # (index into `tokens`, vocabulary id); None for all pairs
    normalised: bool = True  # log-probabilities, or else logits
    heads: bool = False


@dataclass(frozen=True)
class Output:
    values: Tensor  # float32, [picks] or [tokens, vocabulary]
    heads: Tensor | None = None  # [tokens, layers, heads * head width]
    final_scale: Tensor | None = None  # [tokens, 1], what the final norm divides by


class Run(Protocol):
    """One batch, ready for any number of edits."""

    def read(self, edit: Edit | None, readout: Readout) -> Output: ...


@dataclass(frozen=True)
class DirectPath:
    """The weights between a head's value and the logits."""

    attention_out: list[Tensor]  # by layer, [width, heads * head width]
    final_gain: Tensor
    centred: bool
    unembedding: Tensor  # [vocabulary, width]


class Backend(Protocol):
    shape: Shape
    takes_lanes: bool  # whether two threads may use it at once, and gain by it

    def record(self, tokens: Tensor, valid: Mask) -> Activations: ...

    def start(self, tokens: Tensor, valid: Mask, recorded: Activations) -> Run: ...

    def patterns(self, tokens: Tensor, valid: Mask) -> Tensor:
        """Attention, [layers, B, heads, T, T]."""

    def direct_path(self) -> DirectPath | None:
        """None where module outputs do not sum to the residual stream that the logits read."""
