"""Which prompts each random circuit is scored on, under `random_prompts`."""

import random
from collections import defaultdict
from collections.abc import Sequence


def draw_rows(templates: Sequence[str], seed: int, draw: int, count: int) -> list[int]:
    """The `count` rows of one draw, ascending. `templates` has the template of every scored row.

    Successive draws take successive stretches of one seeded order, and start again at its end.
    """
    total = len(templates)
    if count >= total:
        return list(range(total))
    order = _interleaved(templates, seed)
    first = draw * count
    return sorted(order[place % total] for place in range(first, first + count))


def _interleaved(templates: Sequence[str], seed: int) -> list[int]:
    """Every row once, in an order whose every stretch has each template in about its true share."""
    rows_by_template: dict[str, list[int]] = defaultdict(list)
    for row, template in enumerate(templates):
        rows_by_template[template].append(row)

    # Only random() is promised to give the same numbers in every version of Python.
    generator = random.Random(seed)
    place_of_row: dict[int, float] = {}
    for rows in rows_by_template.values():
        shuffled = sorted(rows, key=lambda _: generator.random())
        offset = generator.random()
        for rank, row in enumerate(shuffled):
            place_of_row[row] = (rank + offset) / len(rows)
    return sorted(place_of_row, key=place_of_row.__getitem__)
