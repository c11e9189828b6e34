"""How much the task moves each unit and each site: what random parts are matched on."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.circuits.pushes import push_key, units_of
from circuitaudit.engine.backend import Activations
from circuitaudit.engine.batch import Batch
from circuitaudit.engine.coders import Dictionary, Subspace, unit_length
from circuitaudit.engine.codes import CHUNK, Codes
from circuitaudit.engine.runner import Runner

# Of the typical spread, added in every direction: a few prompts may span too little to draw from.
FLOOR = 1e-4


def tokens_at(batch: Batch, positions: Sequence[str], device: str) -> Tensor:
    """Of each prompt's first sequence, since its others repeat the prompt."""
    chosen = np.zeros_like(batch.valid)
    chosen[batch.first_sequence] = batch.at(positions)[batch.first_sequence]
    return torch.from_numpy(np.flatnonzero(chosen)).to(device)


@torch.no_grad()
def measure_spread(shards: Iterable[Runner], circuit: Circuit, method: str) -> dict[str, Tensor]:
    """By `push_key`: the push of every unit, or the root of a direction's covariance."""
    units = {push_key(node): node for node in units_of(circuit)}
    directions = {push_key(node): node for node in circuit.nodes if node.kind == "direction"}
    squares = {key: _Mean() for key in units}
    covariances = {key: _Covariance() for key in directions}
    for runner in shards:
        device = runner.backend.device
        for prepared in runner.prepared():
            intact = prepared.intact_values()
            for key, node in units.items():
                tokens = tokens_at(prepared.batch, node.positions, device)
                for codes in prepared.codes(method):
                    for moved in _moved(runner, node, intact, codes, tokens):
                        squares[key].add(moved.square())
            for key, node in directions.items():
                tokens = tokens_at(prepared.batch, node.positions, device)
                sites = circuit.bases[node.basis].sites
                covariances[key].add([intact.take(site, tokens) for site in sites])
    pushes = {key: squares[key].mean.sqrt() * _lengths(runner, node) for key, node in units.items()}
    return pushes | {key: covariance.root() for key, covariance in covariances.items()}


def drawn_subspace(
    claimed: Subspace, name: str, root: Tensor, rng: np.random.Generator
) -> Subspace:
    """From the Gaussian of the site's activations, and orthogonal to the claimed span."""
    rows = claimed.rows.cpu().double()
    vectors = torch.from_numpy(rng.standard_normal(tuple(rows.shape))) @ root.double()
    vectors -= vectors @ rows.T @ rows
    return claimed.spanning(name, torch.linalg.qr(unit_length(vectors).T).Q.T)


def _moved(
    runner: Runner, node: Node, intact: Activations, codes: Codes, tokens: Tensor
) -> Iterator[Tensor]:
    """Values minus replacements, [some tokens, all units]."""
    coder = runner.coders.get(node.basis)
    for chunk in tokens.split(CHUNK):
        if isinstance(coder, Dictionary):
            read = intact.take(coder.input_site, chunk).float()
            yield (coder.encode(read) - codes.features(coder, None, chunk)) * coder.scale(read)
        else:
            site = ("neurons", node.layer)
            yield intact.take(site, chunk).float() - codes.vectors.take(site, chunk)


def _lengths(runner: Runner, node: Node) -> Tensor:
    """Of what each unit writes."""
    coder = runner.coders.get(node.basis)
    if isinstance(coder, Dictionary):
        return coder.decoder.norm(dim=1)
    return runner.backend.mlp_out(node.layer).float().norm(dim=0)


class _Mean:
    def __init__(self) -> None:
        self._total: Tensor | float = 0.0
        self._count = 0

    def add(self, rows: Tensor) -> None:
        self._total = self._total + rows.sum(0).double()
        self._count += len(rows)

    @property
    def mean(self) -> Tensor:
        return torch.as_tensor(self._total) / self._count


class _Covariance:
    """Over several sites, it is the mean of their covariances."""

    def __init__(self) -> None:
        self._sums: Tensor | float = 0.0  # [sites, width]
        self._products: Tensor | float = 0.0
        self._count = 0

    def add(self, by_site: list[Tensor]) -> None:
        for rows in by_site:
            self._products = self._products + rows.double().T @ rows.double()
        self._sums = self._sums + torch.stack([rows.double().sum(0) for rows in by_site])
        self._count += len(by_site[0])

    def root(self) -> Tensor:
        """The symmetric one, which rounding cannot turn as it can turn eigenvectors."""
        means = torch.as_tensor(self._sums) / self._count
        covariance = (self._products / self._count - means.T @ means) / len(means)
        variances, axes = torch.linalg.eigh(covariance)
        spreads = variances.clamp(min=0).sqrt()
        spreads = spreads + FLOOR * (float(spreads.square().mean().sqrt()) or 1.0)
        return ((axes * spreads) @ axes.T).float()
