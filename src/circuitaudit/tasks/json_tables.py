"""JSON Lines, JSON lists of rows, and auto-circuit's JSON."""

import io
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError, Problems
from circuitaudit.study.json_text import parse_json
from circuitaudit.tasks.cells import whole_number
from circuitaudit.tasks.rows import POSITION_NAME
from circuitaudit.tasks.tables import Record, Table, within_row_limit


def read_json_lines(text: str, path: Path, problems: Problems) -> Table:
    lines = ((number, line) for number, line in enumerate(io.StringIO(text), 1) if line.strip())
    rows = []
    for number, line in within_row_limit(lines, path):
        where = f"{path}, line {number}"
        with problems.at(where):
            rows.append((where, parse_json(line.strip())))
    return _table(rows, path, problems)


def read_json(text: str, path: Path, problems: Problems) -> tuple[Table, object]:
    """The rows, and the file's `word_idxs` if it has any."""
    with problems.at(str(path)):
        document = parse_json(text)
        parts: dict[str, Any] = document if isinstance(document, dict) else {"prompts": document}
        if not isinstance(parts.get("prompts"), list):
            raise AuditError(
                "expected `prompts`, a list of {clean, corrupt, answers, wrong_answers}. A file "
                "with one row a line needs the extension .jsonl."
            )
    problems.raise_any()
    rows = within_row_limit(_numbered(parts["prompts"], path), path)
    return _table(rows, path, problems), parts.get("word_idxs")


def read_word_indices(word_idxs: object) -> tuple[dict[str, int], list[str]]:
    """Token positions by name, and a sentence for each thing that was taken for granted."""
    if not word_idxs:
        return {}, []
    if not isinstance(word_idxs, Mapping):
        raise AuditError("expected a map from each name to a token index.")
    problems = Problems()
    positions: dict[str, int] = {}
    notes = ["The positions in `word_idxs` are token indices counted without BOS."]
    for given, index in word_idxs.items():
        # auto-circuit's own IOI files have `end` and `S1+1`, and should run as they are.
        name = given.replace("+", "_plus_")
        with problems.at(repr(given)):
            if name == "end":
                notes.append("`end` in `word_idxs` is not read: `end` is each prompt's last token.")
            elif not POSITION_NAME.fullmatch(name) or name in positions:
                raise AuditError("give the position a name of its own in letters, digits, _ and -.")
            else:
                positions[name] = whole_number(index)
        if name != given:
            notes.append(f"Position `{given}` is called `{name}`, since + joins positions.")
    problems.raise_any()
    return positions, notes


def _numbered(rows: Iterable[object], path: Path) -> Iterator[tuple[str, object]]:
    return ((f"{path}, prompt {number}", row) for number, row in enumerate(rows, 1))


def _table(rows: Iterable[tuple[str, object]], path: Path, problems: Problems) -> Table:
    header: dict[str, int] = {}
    records = []
    for where, row in rows:
        if isinstance(row, dict):
            cells = {header.setdefault(key, len(header)): cell for key, cell in row.items()}
            records.append(Record(where, cells))
        else:
            problems.add(where, 'expected an object, such as {"prompt": "...", "answer": "..."}.')
    return Table(list(header), records, str(path))
