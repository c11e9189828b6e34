"""A claim's random circuits, of any kind of part."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from safetensors import safe_open

from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.pushes import Pushes, push_key, units_of
from circuitaudit.circuits.random import can_draw, drawn_name, random_circuit
from circuitaudit.models.shape import Shape
from circuitaudit.storage import store

if TYPE_CHECKING:
    from circuitaudit.engine.coders import Coder


def stored_pushes(spread: str | None, circuit: Circuit) -> Pushes | None:
    """None for a circuit with no neuron or feature."""
    keys = set(map(push_key, units_of(circuit)))
    if not (spread and keys):
        return None
    with safe_open(store.verified(spread), "np") as file:
        return Pushes(circuit, {key: file.get_tensor(key) for key in keys})


class Draws:
    """`spread` is the output of the stage of that name. Heads, MLPs and edges need none."""

    def __init__(
        self, circuit: Circuit, shape: Shape, seed: int, match: str, spread: str | None
    ) -> None:
        self.are_possible = can_draw(circuit, shape)
        self.pushes = stored_pushes(spread, circuit)
        self._claimed = circuit
        self._shape = shape
        self._seed = seed
        self._match = match
        self._spread = spread

    def circuit(self, draw: int) -> Circuit:
        return random_circuit(
            self._claimed, self._shape, self._seed, draw, self._match, self.pushes
        )

    def with_directions(
        self, coders: Mapping[str, "Coder"], draws: Iterable[int]
    ) -> dict[str, "Coder"]:
        """The claim's coders, and the directions that those draws name."""
        from circuitaudit.engine.coders import Subspace
        from circuitaudit.engine.spread import drawn_subspace

        numbers = list(draws) if self.are_possible else []
        with_drawn = dict(coders)
        directions = [node for node in self._claimed.nodes if node.kind == "direction"]
        for place, node in enumerate(directions):
            claimed = coders[node.basis]
            assert self._spread and isinstance(claimed, Subspace)
            with safe_open(store.verified(self._spread), "pt") as file:
                root = file.get_tensor(push_key(node))
            for draw in numbers:
                name = drawn_name(node.basis, draw)
                rng = np.random.default_rng([self._seed, draw, 3, place])
                with_drawn[name] = drawn_subspace(claimed, name, root, rng)
        return with_drawn
