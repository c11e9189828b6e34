"""Scores heads, MLPs, neurons and features: each one's change, times the gradient at its site."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.circuits.candidates import Candidates, Group
from circuitaudit.circuits.parts import Node
from circuitaudit.engine.backend import Edit, Site
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.forward import Forward
from circuitaudit.engine.gradients import gradients, tracked
from circuitaudit.engine.taps import add_tap, edit_taps
from circuitaudit.engine.transformer import Transformer


class NodeScorer:
    """For one batch. `change` gives a site's intact values minus their replacements."""

    def __init__(
        self,
        model: Transformer,
        change: Callable[[Site], Tensor],
        batch: Batch,
        candidates: Candidates,
        live: Sequence[Node],
    ) -> None:
        """The `live` nodes score nothing at their own positions."""
        self._model = model
        self._change = change
        self._batch = batch
        self._groups = candidates.groups
        self._live = live
        masks = [batch.at([name]) for name in candidates.positions] or [batch.valid]
        self._summed = torch.from_numpy(np.stack(masks, axis=-1)).to(model.device, torch.float32)

    def scores(
        self, embeddings: Tensor, edit: Edit | None, metric: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """[B, candidates], with the gradients of this run."""
        watched: dict[Site, Tensor] = {}

        def watch(site: Site, value: Tensor) -> Tensor:
            watched[site] = tracked(value)
            return watched[site]

        taps = edit_taps(edit) if edit else {}
        for group in self._groups:
            add_tap(taps, group.site, partial(watch, group.site))
        with torch.enable_grad():
            found = gradients(metric(Forward(self._model, taps).run(embeddings)), watched)
        return torch.cat([self._of(group, found[group.site]) for group in self._groups], dim=1)

    def _of(self, group: Group, gradient: Tensor) -> Tensor:
        by_token = (self._change(group.site) * gradient).unflatten(-1, (group.size, -1)).sum(-1)
        for node in self._live:
            unit = group.unit_of(node)
            if unit is not None:
                by_token[..., unit][torch.from_numpy(self._batch.at(node.positions))] = 0
        return (by_token.mT @ self._summed).flatten(1)
