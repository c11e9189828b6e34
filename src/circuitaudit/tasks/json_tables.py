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
    """The rows, and the file's `word_idxs` if it has any. The content tells the layout."""
    if _is_json_lines(text, path):
        return read_json_lines(text, path, problems), None
    with problems.at(str(path)):
        document = parse_json(text)
        rows = _rows_in(document)
    problems.raise_any()
    table = _table(within_row_limit(_numbered(rows, path), path), path, problems)
    return table, document.get("word_idxs") if isinstance(document, dict) else None


def read_word_indices(word_idxs: object) -> tuple[dict[str, int], list[str]]:
    """Token indices by name, and a sentence for each that is renamed or left out."""
    if not word_idxs:
        return {}, []
    if not isinstance(word_idxs, Mapping):
        raise AuditError("expected a map from each name to a token index.")
    problems = Problems()
    indices: dict[str, int] = {}
    notes = []
    for given, index in word_idxs.items():
        # auto-circuit's own files have names such as `S1+1`, and should run as they are.
        name = given.replace("+", "_plus_")
        if not POSITION_NAME.fullmatch(name) or (name != given and name in word_idxs):
            notes.append(
                f"Position {given!r:.40} is left out. To use it, give it a name of its own in "
                "letters, digits, _ and -."
            )
            continue
        with problems.at(repr(given)):
            indices[name] = whole_number(index)
        if name != given:
            notes.append(f"Position `{given}` is called `{name}`, since + joins positions.")
    problems.raise_any()
    return indices, notes


def _is_json_lines(text: str, path: Path) -> bool:
    first, _, rest = text.strip().partition("\n")
    if path.suffix.lower() != ".json":
        return not first.startswith("[")
    return bool(rest) and first.startswith("{") and first.rstrip().endswith("}")


def _rows_in(document: object) -> Iterable[object]:
    if isinstance(document, list):
        return document
    parts: dict[str, Any] = document if isinstance(document, dict) else {}
    if isinstance(parts.get("prompts"), list):
        return list(parts["prompts"])
    if parts and all(isinstance(column, dict) for column in parts.values()):
        # What DataFrame.to_json writes by default: each column maps the index to its cells.
        index = dict.fromkeys(key for column in parts.values() for key in column)
        return ({name: column.get(key) for name, column in parts.items()} for key in index)
    if any(isinstance(cell, str) for cell in parts.values()):
        return [parts]
    raise AuditError(
        "expected `prompts`, a list of {clean, corrupt, answers, wrong_answers}; or a list of "
        "rows; or one row on each line."
    )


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
