"""An edit as functions on the named sites of a library's model."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import Activations, Edit, Mask, Output, Readout, Site, Tap

if TYPE_CHECKING:
    from circuitaudit.engine.hooked import HookedBackend


def record(
    backend: "HookedBackend", tokens: Tensor, valid: Mask, sites: Sequence[Site]
) -> Activations:
    heads, mlps = backend.by_layer("heads"), backend.by_layer("mlp")
    _, seen = backend.forward(tokens, {}, [("embeddings", 0), *heads, *mlps])
    stacked = (torch.stack([seen[site] for site in sites], 2) for sites in (heads, mlps))
    return Activations(seen["embeddings", 0], *stacked)


class HookedRun:
    def __init__(self, backend: "HookedBackend", tokens: Tensor) -> None:
        self.backend, self.tokens = backend, tokens

    @cached_property
    def _scales(self) -> list[Tensor]:
        sites = [("scale", norm) for norm in range(self.backend.norms)]
        _, seen = self.backend.forward(self.tokens, {}, sites)
        return [seen[site] for site in sites]

    def read(self, edit: Edit | None, readout: Readout) -> Output:
        backend, length = self.backend, self.tokens.shape[1]
        sequence, position = np.divmod(readout.tokens, length)
        keep = backend.by_layer("heads") if readout.heads else []
        taps = self._taps(edit) if edit else {}
        logits, seen = backend.forward(self.tokens, taps, keep, last=int(length - position.min()))
        values = logits[sequence, position - length].float()
        if readout.normalised:
            values = values.log_softmax(-1)
        if readout.picks:
            values = values[readout.picks]
        if not readout.heads:
            return Output(values)
        heads = torch.stack([seen[site][sequence, position] for site in keep], 1)
        return Output(values, heads, self._scales[-1][sequence, position].float())

    def _taps(self, edit: Edit) -> dict[Site, Tap]:
        scales = self._scales if edit.frozen_norms else None
        taps = {} if edit.edges is None else self.backend.edge_taps(edit, scales)
        for norm, scale in enumerate(scales or []):
            taps["scale", norm] = partial(_replace, np.ones(1, dtype=bool), scale)
        for layer in np.flatnonzero(edit.heads.any((1, 2, 3))).tolist():
            mask = edit.heads[layer].repeat(self.backend.shape.head_width, axis=-1)
            taps["heads", layer] = partial(_replace, mask, edit.values.heads[:, :, layer])
        for layer in np.flatnonzero(edit.mlps.any((1, 2))).tolist():
            mask = edit.mlps[layer][..., None]
            taps["mlp", layer] = partial(_replace, mask, edit.values.mlps[:, :, layer])
        return taps


def _replace(mask: Mask, replacement: Tensor, value: Tensor) -> Tensor:
    return torch.where(torch.from_numpy(mask).to(value.device), replacement.to(value), value)
