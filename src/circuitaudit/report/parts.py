"""A circuit's parts, as the published tables name them."""

from collections import Counter
from collections.abc import Iterable

from circuitaudit.circuits.parts import KINDS, Edge, Node, part_named
from circuitaudit.wording import counted, listed

NOUNS = {kind: kind for kind in (Edge.kind, *KINDS)} | {"mlp": "MLP", "error": "dictionary error"}


def kind_of(part: str) -> str:
    return NOUNS[part_named(part).kind]


def described(parts: Iterable[str]) -> str:
    """Such as "3 heads and 1 MLP"."""
    counts = Counter(map(kind_of, parts))
    if not counts:
        return "no parts"
    return listed(counted(counts[noun], noun) for noun in NOUNS.values() if counts[noun])


def map_cell(part: str, heads: int) -> tuple[int, int] | None:
    """A head's or an MLP's layer and column. The MLPs' column follows the last head's."""
    node = part_named(part)
    if not isinstance(node, Node) or not node.is_module:
        return None
    return node.layer, heads if node.head is None else node.head
