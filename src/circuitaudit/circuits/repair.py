"""Grows a circuit until it suffices, then drops the parts that do nothing."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from math import ceil

from circuitaudit.circuits.parts import Circuit, Part

NO_EFFECT = 0.01  # on necessity, and on R
MOST_ROUNDS = 32  # of scoring. A larger circuit gains several parts in each


@dataclass(frozen=True)
class Repairer:
    """Each function measures a circuit on the discovery rows."""

    sufficiency: Callable[[Circuit], float]
    necessity: Callable[[Circuit], float]
    helpful: Callable[[Circuit], Iterable[Part]]  # the ablated parts that score above 0, best first
    threshold: float

    def repaired(self, circuit: Circuit) -> Circuit:
        grown, added = self._grown(circuit)
        original = [part for part in grown.parts if part not in added]
        return self._trimmed(grown, [*reversed(added), *original])

    def _grown(self, circuit: Circuit) -> tuple[Circuit, list[Part]]:
        allowed = len(circuit.parts)
        per_round = ceil(allowed / MOST_ROUNDS)
        added: list[Part] = []
        while len(added) < allowed and self.sufficiency(circuit) < self.threshold:
            best = list(islice(self.helpful(circuit), min(per_round, allowed - len(added))))
            if not best:
                break
            added += best
            circuit = circuit.with_parts([*circuit.parts, *best])
        return circuit, added

    def _trimmed(self, circuit: Circuit, order: list[Part]) -> Circuit:
        sufficiency = self.sufficiency(circuit)
        necessity = self.necessity(circuit)
        for part in order:
            smaller = circuit.without([part])
            if not smaller.parts:
                break
            new_sufficiency = self.sufficiency(smaller)
            falls_under = new_sufficiency < self.threshold <= sufficiency
            if falls_under or not abs(new_sufficiency - sufficiency) < NO_EFFECT:
                continue
            new_necessity = self.necessity(smaller)
            if abs(new_necessity - necessity) < NO_EFFECT:
                circuit = smaller
                sufficiency = new_sufficiency
                necessity = new_necessity
        return circuit
