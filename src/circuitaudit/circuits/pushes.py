"""Random neurons and features that an ablation moves as much as it moves the claimed ones.

A unit's push is the root mean square of its value minus its replacement, times the length of what
it writes. Most units are idle on a task, so uniform draws would let any circuit pass.
"""

from collections.abc import Iterable, Mapping
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from circuitaudit.circuits.parts import Circuit, Node

NEAREST = 32
SMALLEST_PUSH = 1e-30  # stands for none, which has no logarithm


def push_key(node: Node) -> str:
    """A basis at some positions."""
    return f"{node.basis_name}@{'+'.join(node.positions)}"


def units_of(circuit: Circuit) -> list[Node]:
    return [node for node in circuit.nodes if node.kind in ("neuron", "feature")]


class Pushes:
    """`by_key` has the push of every unit of a basis, under the `push_key` of each claimed one."""

    def __init__(self, circuit: Circuit, by_key: Mapping[str, NDArray[np.float64]]) -> None:
        self._units = units_of(circuit)
        self._by_key = by_key
        self._logs = {key: np.log(np.maximum(push, SMALLEST_PUSH)) for key, push in by_key.items()}
        self._outside: dict[str, NDArray[np.bool_]] = {}
        for node in self._units:
            if node.basis_name not in self._outside:
                self._outside[node.basis_name] = np.ones(len(by_key[push_key(node)]), dtype=bool)
            self._outside[node.basis_name][node.unit] = False

    def of(self, node: Node) -> float:
        return float(self._by_key[push_key(node)][node.unit])

    def total(self, nodes: Iterable[Node]) -> float:
        return sum(self.of(node) for node in nodes if node.kind in ("neuron", "feature"))

    def draw(self, rng: np.random.Generator) -> list[Node]:
        """A distinct unit for each claimed one. The largest choose first."""
        free = {basis: outside.copy() for basis, outside in self._outside.items()}
        taken = {basis: np.zeros_like(outside) for basis, outside in free.items()}
        drawn = []
        for node, nearest in self._nearest.items():
            basis = node.basis_name
            options = nearest[free[basis][nearest]]
            if len(options):
                unit = int(rng.choice(options))
            else:
                # With no unit left outside the circuit, the draw overlaps it.
                allowed = free[basis] if free[basis].any() else ~taken[basis]
                unit = int(np.where(allowed, self._distances(node), np.inf).argmin())
            free[basis][unit] = False
            taken[basis][unit] = True
            drawn.append(Node(node.layer, unit, node.positions, node.kind, node.basis))
        return drawn

    @cached_property
    def _nearest(self) -> dict[Node, NDArray[np.int64]]:
        outside = {basis: np.flatnonzero(mask) for basis, mask in self._outside.items()}
        nearest = {}
        for node in sorted(self._units, key=self.of, reverse=True):
            others = outside[node.basis_name]
            nearest[node] = others[_smallest(self._distances(node)[others])]
        return nearest

    def _distances(self, node: Node) -> NDArray[np.float64]:
        logs = self._logs[push_key(node)]
        return np.asarray(np.abs(logs - logs[node.unit]))


def _smallest(distances: NDArray[np.float64]) -> NDArray[np.int64]:
    """The indices of the NEAREST smallest, ascending. Ties go by index."""
    if len(distances) <= NEAREST:
        return np.arange(len(distances))
    within = np.flatnonzero(distances <= np.partition(distances, NEAREST - 1)[NEAREST - 1])
    return np.sort(within[np.argsort(distances[within], kind="stable")[:NEAREST]])
