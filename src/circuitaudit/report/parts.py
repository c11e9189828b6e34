"""A circuit's parts, as the published tables name them."""

import re
from collections import Counter
from collections.abc import Iterable

from circuitaudit.wording import counted, listed

# The first that matches a part's name, without its positions.
KINDS = {
    "edge": re.compile(r".*->.*"),
    "head": re.compile(r"a(?P<layer>\d+)\.h(?P<head>\d+)"),
    "MLP": re.compile(r"m(?P<layer>\d+)"),
    "neuron": re.compile(r"m(?P<layer>\d+)\.n\d+"),
    "feature": re.compile(r".+\.f\d+"),
    "dictionary error": re.compile(r".+\.error"),
    "direction": re.compile(r".*"),
}


def kind_of(part: str) -> str:
    unit = part.partition("@")[0]
    return next(kind for kind, pattern in KINDS.items() if pattern.fullmatch(unit))


def described(parts: Iterable[str]) -> str:
    """Such as "3 heads and 1 MLP"."""
    counts = Counter(map(kind_of, parts))
    if not counts:
        return "no parts"
    return listed(counted(counts[kind], kind) for kind in KINDS if counts[kind])


def map_cell(part: str, heads: int) -> tuple[int, int] | None:
    """A head's or an MLP's layer and column. The MLPs' column follows the last head's."""
    unit = part.partition("@")[0]
    if found := KINDS["head"].fullmatch(unit):
        return int(found["layer"]), int(found["head"])
    if found := KINDS["MLP"].fullmatch(unit):
        return int(found["layer"]), heads
    return None
