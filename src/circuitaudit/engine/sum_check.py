"""Checks, on a short probe, that a library's hooks are the sites that we take them for."""

from typing import TYPE_CHECKING

import torch
from torch import Tensor

from circuitaudit.engine.backend import Site, Tap
from circuitaudit.errors import AuditError

if TYPE_CHECKING:
    from circuitaudit.engine.hooked import HookedBackend

PROBE_TOKENS = 6
# As a share of the length of the longest vector that a token's stream has held.
TOLERANCES = {torch.float32: 1e-4, torch.bfloat16: 0.05}


def probe_tokens(backend: "HookedBackend") -> Tensor:
    return torch.arange(1, 1 + min(PROBE_TOKENS, backend.shape.context))[None]


def check_sites(backend: "HookedBackend") -> None:
    _check_sum(backend)
    _check_heads(backend)


def _check_sum(backend: "HookedBackend") -> None:
    """The MLPs are halved, so that a hook that can be read and not written fails as well."""
    layers = backend.shape.layers
    streams = [("stream", layer) for layer in range(layers + 1)]
    mlps = backend.by_layer("mlp")
    halved: dict[Site, Tap] = dict.fromkeys(mlps, lambda value: value / 2)
    keep = [*streams, *backend.by_layer("attention"), *mlps]
    _, seen = backend.forward(probe_tokens(backend), halved, keep)
    if not all(value.isfinite().all() for value in seen.values()):
        raise AuditError(
            "the model's activations are not finite, even on a probe of a few tokens. Its weights "
            "hold NaN or overflow: download or save the model again."
        )
    total = seen["stream", 0].float()
    longest = total.norm(dim=-1)
    for layer in range(layers):
        total = total + seen["attention", layer].float() + seen["mlp", layer].float()
        stream = seen["stream", layer + 1].float()
        longest = torch.maximum(longest, stream.norm(dim=-1))
        if ((total - stream).norm(dim=-1) > TOLERANCES[backend.dtype] * longest).any():
            raise backend.refusal(
                f"after layer {layer}, its residual stream is not the sum of the embedding and of "
                "what attention and the MLPs add. It normalises or scales the stream itself, or "
                "adds something else to it, so a node has no value that could be ablated"
            )


def _check_heads(backend: "HookedBackend") -> None:
    """With every head at zero, attention can add only a bias, the same at each token."""
    zeroed: dict[Site, Tap] = dict.fromkeys(backend.by_layer("heads"), torch.zeros_like)
    _, seen = backend.forward(probe_tokens(backend), zeroed, backend.by_layer("attention"))
    for (_, layer), added in seen.items():
        if not torch.allclose(added, added[:, :1], rtol=TOLERANCES[backend.dtype], atol=1e-6):
            raise backend.refusal(
                f"in layer {layer}, attention adds more to the residual stream than its heads do"
            )
