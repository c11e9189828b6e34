"""scorecard.md"""

import re
from collections.abc import Iterable

from circuitaudit.report.cards import Card, card, circuit_by_task_grid
from circuitaudit.report.cells import Grid
from circuitaudit.storage.tables import Tables
from circuitaudit.wording import SCOPE_OF_AUDIT

# An underscore inside a word, and a bracket that opens no link, are text already.
MARKUP = re.compile(
    r"[\\`*|<>&~#$]|(?<![^\W_])_|_(?![^\W_])|(?<=\])[(\[:]|^[-+=](?![\d.]|inf)|(?<=^\d)[.)](?= )"
)


def escape(text: str) -> str:
    return MARKUP.sub(r"\\\g<0>", " ".join(text.split()))


def scorecard_markdown(tables: Tables) -> str:
    blocks = ["# Validity scorecard", SCOPE_OF_AUDIT]
    blocks += _bullets(
        "Claims with no results", (f"{c}: {why}" for c, why in tables.failed.items())
    )
    for name in tables.claims:
        blocks += _card(card(tables, name))
    blocks += _table(
        "## Necessity by circuit and task\n\nUnder each claim's primary method. A star marks a "
        "circuit ablated at all positions; n/a, a task that the model does not do.",
        circuit_by_task_grid(tables),
    )
    return "\n\n".join(blocks) + "\n"


def _card(card: Card) -> list[str]:
    return [
        f"## {escape(card.claim)}",
        f"**{escape(card.summary)}**",
        *_bullets("Cautions", card.cautions),
        escape(card.about),
        *_table("", card.verdicts),
        *_table("### By method", card.methods),
        *_bullets("Under the primary method", card.findings),
        *_table("### Cross-entropy delta", card.cross_entropy),
        *_table("### Contexts", card.contexts),
        *_table("### Matched heads", card.matches),
        *_bullets("Provenance", card.provenance),
    ]


def _bullets(title: str, lines: Iterable[str]) -> list[str]:
    listed = "\n".join(f"- {escape(line)}" for line in lines)
    return [f"{title}:", listed] if listed else []


def _table(heading: str, grid: Grid) -> list[str]:
    header, *rows = (f"| {' | '.join(map(escape, row))} |" for row in [grid.header, *grid.rows])
    table = "\n".join([header, "|---" * len(grid.header) + "|", *rows])
    return list(filter(None, [heading, table])) if rows else []
