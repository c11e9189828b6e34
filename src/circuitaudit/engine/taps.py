"""An edit as functions on the named sites of a pass over all of [B, T]."""

from collections.abc import Sequence
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np
import torch
from torch import Tensor

from circuitaudit.engine.backend import (
    Activations,
    Edit,
    Mask,
    Output,
    Readout,
    Rewrite,
    Site,
    Tap,
    node_sites,
)

if TYPE_CHECKING:
    from circuitaudit.engine.hooked import HookedBackend


def edit_taps(edit: Edit) -> dict[Site, Tap]:
    """All of an edit but its edges and frozen norms. Gradients flow through them."""
    taps: dict[Site, Tap] = {}
    for kind, masks in (("heads", edit.heads), ("mlp", edit.mlps[..., None])):
        for layer in np.flatnonzero(masks.any((1, 2, 3))).tolist():
            taps[kind, layer] = partial(_replaced, masks[layer], edit.values, (kind, layer))
    rewritings = {site: _Rewriting(rewrite) for site, rewrite in edit.rewrites.items()}
    for site, rewriting in rewritings.items():
        add_tap(taps, site, rewriting.apply)
    for site, rewriting in rewritings.items():
        if reads := edit.rewrites[site].reads:
            add_tap(taps, reads, rewriting.remember)
    return taps


def add_tap(taps: dict[Site, Tap], site: Site, tap: Tap) -> None:
    """After the one that the site already has, if any."""
    earlier = taps.get(site)
    taps[site] = tap if earlier is None else lambda value: tap(earlier(value))


def replace_units(mask: Tensor, replacement: Tensor, live: Tensor) -> Tensor:
    """The vectors are cut into as many equal units as the mask's last dimension has."""
    by_unit = (mask.shape[-1], -1)
    replacement = replacement.to(live.dtype).unflatten(-1, by_unit)
    return torch.where(mask[..., None], replacement, live.unflatten(-1, by_unit)).flatten(-2)


def _replaced(mask: Mask, values: Activations, site: Site, live: Tensor) -> Tensor:
    return replace_units(torch.from_numpy(mask).to(live.device), values.at(site), live)


class _Rewriting:
    def __init__(self, rewrite: Rewrite) -> None:
        self._rewrite = rewrite
        self._read: Tensor | None = None

    def remember(self, read: Tensor) -> Tensor:
        self._read = read
        return read

    def apply(self, value: Tensor) -> Tensor:
        tokens = torch.from_numpy(np.flatnonzero(self._rewrite.tokens)).to(value.device)
        read = None if self._read is None else self._read.flatten(0, 1)[tokens].float()
        flat = value.flatten(0, 1)
        rewritten = self._rewrite(flat[tokens].float(), read, tokens)
        return flat.index_copy(0, tokens, rewritten.to(value.dtype)).view_as(value)


def record(
    backend: "HookedBackend", tokens: Tensor, valid: Mask, sites: Sequence[Site]
) -> Activations:
    _, seen = backend.forward(tokens, {}, [*node_sites(backend.shape), *sites])
    tables = {site: value.flatten(0, 1) for site, value in seen.items()}
    return Activations(tables, np.arange(valid.size).reshape(valid.shape))


class HookedIntact:
    """A library runs the whole model for every edit, so nothing is kept."""

    def __init__(self, backend: "HookedBackend") -> None:
        self._backend = backend

    def start(self, tokens: Tensor, valid: Mask, recorded: Activations) -> "HookedRun":
        return HookedRun(self._backend, tokens)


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
        taps = edit_taps(edit) if edit.edges is None else self.backend.edge_taps(edit, scales)
        for norm, scale in enumerate(scales or []):
            taps["scale", norm] = partial(_frozen, scale)
        return taps


def _frozen(intact: Tensor, live: Tensor) -> Tensor:
    return intact.to(live)
