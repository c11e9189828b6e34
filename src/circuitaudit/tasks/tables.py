"""A prompt file as a header and records, whatever its format."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import TypeVar

from circuitaudit.errors import AuditError
from circuitaudit.study import limits

Item = TypeVar("Item")


@dataclass(frozen=True)
class Record:
    where: str
    cells: Mapping[int, object]  # by index in the header


@dataclass(frozen=True)
class Table:
    header: Sequence[str]
    records: Sequence[Record]
    where: str  # of the header


def within_row_limit(rows: Iterable[Item], path: Path) -> list[Item]:
    """Stops reading at the limit."""
    taken = list(islice(rows, limits.PROMPT_ROWS + 1))
    check_row_count(len(taken), path)
    return taken


def check_row_count(count: int, path: Path) -> None:
    if count > limits.PROMPT_ROWS:
        raise AuditError(
            f"{path}: over the limit of {limits.PROMPT_ROWS:,} rows. Use a sample of them."
        )
