"""How much the task moves each unit and each site: what random parts are matched on."""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.circuits.pushes import coordinates_key, push_key, units_of
from circuitaudit.engine.backend import SiteKey, SiteVectors
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.directions import coordinates
from circuitaudit.engine.edits.bases import Dictionary, Subspace
from circuitaudit.engine.edits.replacements import CHUNK, ReplacementValues
from circuitaudit.engine.runner import Prepared, Runner

# Of the typical spread, added in every direction: a few prompts may span too little to draw from.
FLOOR = 1e-4

Shards = Callable[[], Iterable[Runner]]  # each call goes through them all


def tokens_at(batch: Batch, positions: Sequence[str], device: str) -> Tensor:
    """Of each prompt's first sequence, since its others repeat the prompt."""
    chosen = np.zeros_like(batch.valid)
    chosen[batch.first_sequence] = batch.at(positions)[batch.first_sequence]
    return torch.from_numpy(np.flatnonzero(chosen)).to(device)


@torch.no_grad()
def measure_spread(shards: Shards, circuit: Circuit, method: str) -> dict[str, Tensor]:
    """By `push_key`: the push of every unit, or the fields of a direction's `DirectionPushes`.

    A direction's coordinates are there too, if the prompts have counterfactuals.
    """
    units = {push_key(node): node for node in units_of(circuit)}
    directions = {
        node: _Moments(node, _site_weights(shards, node, circuit.bases[node.basis].sites))
        for node in circuit.nodes
        if node.kind == "direction"
    }
    squares = {key: _Mean() for key in units}
    readings = defaultdict[str, list[Tensor]](list)

    def add(runner: Runner) -> Runner:
        for node in directions if runner.prompts.has_counterfactuals else ():
            readings[coordinates_key(node)].append(coordinates(runner, node))
        for prepared in runner.prepared():
            intact = prepared.intact_values()
            for key, node in units.items():
                tokens = tokens_at(prepared.batch, node.positions, runner.backend.device)
                for codes in prepared.codes(method):
                    for moved in _moved(runner, node, intact, codes, tokens):
                        squares[key].add(moved.square())
            for moments in directions.values():
                moments.add(prepared, method)
        return replace(runner, activations={})

    *_, runner = map(add, shards())  # a loop would hold one shard while the next is made
    spread = {key: _pushes(runner, node, squares[key].mean.sqrt()) for key, node in units.items()}
    for node, moments in directions.items():
        claimed = runner.coders[node.basis]
        assert isinstance(claimed, Subspace)
        for name, tensor in moments.fields(claimed).items():
            spread[f"{push_key(node)}/{name}"] = tensor
    return spread | {key: torch.cat(by_shard, dim=2) for key, by_shard in readings.items()}


def _moved(
    runner: Runner, node: Node, intact: SiteVectors, codes: ReplacementValues, tokens: Tensor
) -> Iterator[Tensor]:
    """Values minus replacements, [some tokens, all units]."""
    coder = runner.coders.get(node.basis)
    for chunk in tokens.split(CHUNK):
        if isinstance(coder, Dictionary):
            read = intact.take(coder.input_site, chunk).float()
            yield (coder.encode(read) - codes.features(coder, None, chunk)) * coder.scale(read)
        else:
            site = ("experts" if node.kind == "expert" else "neurons", node.layer)
            moved = intact.take(site, chunk).float() - codes.vectors.take(site, chunk)
            if node.kind == "expert":
                moved = moved.unflatten(1, (-1, runner.backend.shape.width)).norm(dim=-1)
            yield moved


def _pushes(runner: Runner, node: Node, moved: Tensor) -> Tensor:
    """How far each unit moved, times the length of all that it writes."""
    coder = runner.coders.get(node.basis)
    if node.kind == "expert":  # its value is what it writes
        return moved
    if not isinstance(coder, Dictionary):
        return moved * runner.backend.mlp_out(node.layer).float().norm(dim=0)
    lengths = torch.zeros(coder.basis.size, device=coder.device)
    for units, rows in coder.decoder_rows(moved.expand(1, coder.basis.size)):
        lengths[units] = rows.norm(dim=1)
    return moved * lengths


class _Mean:
    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self._count = 0

    def add(self, rows: Tensor) -> None:
        self._total = self._total + rows.sum(0).double()
        self._count += len(rows)

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self._total) / max(self._count, 1)


def _first_and_later(prepared: Prepared, node: Node) -> tuple[Tensor, Tensor]:
    """The node's tokens. A prompt's first can be a hundred times as large as the later ones."""
    tokens = tokens_at(prepared.batch, node.positions, prepared.runner.backend.device)
    is_first = tokens % prepared.batch.length == 0
    return tokens[is_first], tokens[~is_first]


def _site_weights(shards: Shards, node: Node, sites: Sequence[SiteKey]) -> dict[SiteKey, float]:
    """They bring each site's root mean square norm, on later tokens, to the mean of them all."""
    if len(sites) == 1:
        return {sites[0]: 1.0}
    squares = defaultdict[SiteKey, _Mean](_Mean)
    for runner in shards():
        for prepared in runner.prepared():
            intact = prepared.intact_values()
            _, later = _first_and_later(prepared, node)
            for site in sites:
                squares[site].add(intact.take(site, later).float().square().sum(1))
        del runner, prepared, intact  # the next shard may have to be computed
    norms = {site: float(square.mean.sqrt()) for site, square in squares.items()}
    typical = sum(norms.values()) / len(norms)
    return {site: typical / norm if norm else 1.0 for site, norm in norms.items()}


class _Moments:
    """Of a direction's sites: their vectors, and how far a method moves them."""

    def __init__(self, node: Node, weights: dict[SiteKey, float]) -> None:
        self._node = node
        self._weights = weights
        self._means = {site: _Mean() for site in weights}
        self._vectors = _Products()
        self._first = _Products()
        self._later = _Products()

    def add(self, prepared: Prepared, method: str) -> None:
        intact = prepared.intact_values()
        first, later = _first_and_later(prepared, self._node)
        for site, weight in self._weights.items():
            vectors = weight * intact.take(site, later).double()
            self._means[site].add(vectors)
            self._vectors.add(vectors)
            for replacement in prepared.replacements(method):
                for products, tokens in ((self._first, first), (self._later, later)):
                    moved = intact.take(site, tokens).double() - replacement.take(site, tokens)
                    products.add(weight * moved)

    def fields(self, claimed: Subspace) -> dict[str, Tensor]:
        means = torch.stack([mean.mean for mean in self._means.values()])
        covariance = self._vectors.mean - means.T @ means / len(means)
        first_share = self._first.count / (self._first.count + self._later.count)
        return {
            "claimed": claimed.rows.double(),
            "root": _root(covariance).float(),
            "first": self._first.mean.float(),
            "later": self._later.mean.float(),
            "first_share": torch.tensor(first_share),
        }


class _Products:
    """The mean outer product of rows with themselves."""

    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self.count = 0

    def add(self, rows: Tensor) -> None:
        self._total += rows.T @ rows
        self.count += len(rows)

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self._total) / max(self.count, 1)


def _root(covariance: Tensor) -> Tensor:
    """The symmetric one, which rounding cannot turn as it can turn eigenvectors."""
    variances, axes = torch.linalg.eigh(covariance)
    spreads = variances.clamp(min=0).sqrt()
    spreads = spreads + FLOOR * (float(spreads.square().mean().sqrt()) or 1.0)
    return torch.as_tensor((axes * spreads) @ axes.T)
