"""Chooses the rows whose values `resample_shuffled` takes, by the seed and a row's content."""

import random
from bisect import bisect_left, bisect_right
from collections import defaultdict

from circuitaudit.digest import digest
from circuitaudit.methods import DONORS
from circuitaudit.tasks.prompts import Prompt, Prompts, Tokens


class Donors:
    def __init__(self, prompts: Prompts, seed: int) -> None:
        self._prompts = prompts
        self._seed = seed
        rows = prompts.rows
        if not prompts.has_counterfactuals:
            rows = tuple(sorted(rows, key=lambda row: (row.answer, row.tokens)))
        self._pools = defaultdict[object, list[Prompt]](list)
        for row in rows:
            self._pools[self._pool_of(row)].append(row)

    def of(self, row: Prompt) -> list[Tokens]:
        """The texts that stand in for the row. One that has no other row takes its own."""
        pool = self._pools[self._pool_of(row)]
        rng = random.Random(digest(self._seed, row.tokens, row.counterfactual))
        if self._prompts.has_counterfactuals:
            drawn = rng.sample(pool, min(DONORS + 1, len(pool)))
            others = [other for other in drawn if other is not row]
        else:
            others = _unlike(row, pool, rng)
        others = others or [row]
        return [others[index % len(others)].counterfactual for index in range(DONORS)]

    def _pool_of(self, row: Prompt) -> object:
        return row.group if self._prompts.has_counterfactuals else row.template


def _unlike(row: Prompt, pool: list[Prompt], rng: random.Random) -> list[Prompt]:
    """Rows with another answer, or else with another prompt. The pool is sorted by those two."""
    for key in (lambda other: other.answer, lambda other: (other.tokens,)):
        first_alike = bisect_left(pool, key(row), key=key)
        alike = bisect_right(pool, key(row), key=key) - first_alike
        if count := len(pool) - alike:
            places = rng.sample(range(count), min(DONORS, count))
            return [pool[place if place < first_alike else place + alike] for place in places]
    return []
