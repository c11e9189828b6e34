"""Scores heads, MLPs, neurons and features: each one's change, times the gradient at its site."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from circuitaudit.circuits.candidates import Candidates, Group
from circuitaudit.circuits.parts import Node
from circuitaudit.engine.backend import Activations, Edit, Site
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.coders import Coder, Dictionary
from circuitaudit.engine.codes import ERROR, Codes
from circuitaudit.engine.forward import Forward
from circuitaudit.engine.gradients import gradients, tracked
from circuitaudit.engine.taps import add_tap, edit_taps
from circuitaudit.engine.transformer import Transformer


class Changes:
    """A batch's intact values, minus the mean of their replacements."""

    def __init__(
        self, intact: Activations, replacements: Sequence[Codes], coders: Mapping[str, Coder]
    ) -> None:
        self._intact = intact
        self._replacements = replacements
        self._coders = coders

    def at(self, site: Site) -> Tensor:
        replaced = _mean(codes.vectors.at(site).float() for codes in self._replacements)
        return self._intact.at(site).float() - replaced

    def times(self, gradient: Tensor, group: Group) -> Tensor:
        """[B, T, units]: each unit's change, times the gradient at its site."""
        if not group.dictionary:
            return (self.at(group.site) * gradient).unflatten(-1, (group.size, -1)).sum(-1)
        dictionary = self._coders[group.dictionary]
        assert isinstance(dictionary, Dictionary)
        flat = gradient.flatten(0, 1)
        tokens = torch.arange(len(flat), device=flat.device)
        read = self._intact.take(dictionary.input_site, tokens).float()
        vectors = self._intact.take(group.site, tokens).float()
        features = dictionary.encode(read)
        error = dictionary.error(vectors, read, dictionary.written(features))
        error -= _mean(codes.vector(ERROR, dictionary, tokens) for codes in self._replacements)
        features -= _mean(codes.features(dictionary, None, tokens) for codes in self._replacements)
        features *= (dictionary.scale(read) * flat) @ dictionary.decoder.T
        by_token = torch.cat([features, (error * flat).sum(-1, keepdim=True)], dim=-1)
        return by_token.unflatten(0, gradient.shape[:2])


def _mean(tensors: Iterable[Tensor]) -> Tensor:
    return torch.stack(list(tensors)).mean(0)


class NodeScorer:
    """For one batch."""

    def __init__(
        self,
        model: Transformer,
        changes: Changes,
        batch: Batch,
        candidates: Candidates,
        live: Sequence[Node],
    ) -> None:
        """The `live` nodes score nothing at their own positions."""
        self._model = model
        self._changes = changes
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
        by_token = self._changes.times(gradient, group)
        for node in self._live:
            unit = group.unit_of(node)
            if unit is not None:
                by_token[..., unit][torch.from_numpy(self._batch.at(node.positions))] = 0
        return (by_token.mT @ self._summed).flatten(1)
