"""A norm layer of a library's model, step by step, so that its scale can be read or frozen."""

from typing import Any

from torch import Tensor

from circuitaudit.engine.precision import at_least_float32
from circuitaudit.models.families import Layout


class LibraryNorm:
    def __init__(self, module: Any, layout: Layout) -> None:
        self.gain = at_least_float32(module.weight) + layout.gain_offset
        self._bias = getattr(module, "bias", None)
        self.epsilon = module.eps if hasattr(module, "eps") else module.variance_epsilon
        self._is_centred = not layout.rms_norm

    def centre(self, x: Tensor) -> Tensor:
        x = at_least_float32(x)
        return x - x.mean(-1, keepdim=True) if self._is_centred else x

    def scale(self, x: Tensor) -> Tensor:
        return (self.centre(x).square().mean(-1, keepdim=True) + self.epsilon).sqrt()

    def affine(self, normalized: Tensor) -> Tensor:
        scaled = normalized * self.gain
        return scaled if self._bias is None else scaled + self._bias

    def __call__(self, x: Tensor, scale: Tensor | None) -> Tensor:
        """Divides by `scale` if one is given."""
        return self.affine(self.centre(x) / (self.scale(x) if scale is None else scale))
