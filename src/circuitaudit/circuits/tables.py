"""Tables with a part in each row: CSV and TSV files, and lists of records."""

import csv
import io
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass

from circuitaudit.circuits import values
from circuitaudit.circuits.notation import is_model_end, parse_part
from circuitaudit.circuits.parts import Part
from circuitaudit.circuits.selection import Entry, Listing
from circuitaudit.errors import AuditError, Problems, suggest
from circuitaudit.wording import counted, listed

Row = Mapping[str, object]

DELIMITERS = ",;\t"
HEADER_SEARCH_LINES = 50
TITLES = {
    "layer": ("layer", "layer idx", "layer index", "layer id", "block", "l"),
    "head": ("head", "head idx", "head index", "head id", "h"),
    "neuron": ("neuron", "neuron idx", "neuron index", "neuron id"),
    "feature": ("feature", "feature idx", "feature index", "feature id", "latent"),
    "dictionary": ("dictionary",),
    "name": ("name", "part", "node", "edge", "component"),
    "kind": ("type", "kind", "component type", "node type"),
    "source": ("source", "src", "from", "parent", "sender"),
    "target": ("target", "dst", "dest", "destination", "to", "child", "receiver"),
    "port": ("port", "qkv"),
    "position": ("position", "positions", "pos"),
    "role": ("role",),
    "mark": ("in graph", "in circuit", "selected"),
    "score": ("score",),
}
MEANINGS = {title: meaning for meaning, titles in TITLES.items() for title in titles}
NAMING_COLUMNS = (
    {"source", "target"},
    {"dictionary", "feature"},
    {"layer", "neuron"},
    {"layer", "head"},
    {"layer", "feature"},
    {"name"},
    {"head"},
)

_DECIMAL_COMMA = re.compile(r"\s*-?[0-9]+,[0-9]+([eE][-+]?[0-9]+)?\s*")


@dataclass(frozen=True)
class Header:
    line: int
    delimiter: str


def find_header(text: str) -> Header | None:
    """The first line whose titles say how the rows name their parts."""
    lines = text.split("\n", HEADER_SEARCH_LINES)[:HEADER_SEARCH_LINES]
    for number, line in enumerate(lines):
        if line.lstrip().startswith("#"):
            continue
        for delimiter in DELIMITERS:
            meanings = set(map(_meaning, line[:10_000].split(delimiter)))
            if any(needed <= meanings for needed in NAMING_COLUMNS):
                return Header(number, delimiter)
    return None


def read_delimited(text: str, header: Header, score: str | None) -> Listing:
    *above, table = text.split("\n", header.line)
    reader = csv.reader(io.StringIO(table), delimiter=header.delimiter, skipinitialspace=True)
    try:
        lines = {f"line {header.line + reader.line_num}": cells for cells in reader}
    except csv.Error as error:
        raise AuditError(f"cannot be split into cells ({error}). Check its quotes.") from None
    titles = [title.strip() for title in lines.pop(next(iter(lines)))]
    if repeated := [title for title in titles if title and titles.count(title) > 1]:
        raise AuditError(f"two columns are called `{repeated[0]}`. Rename one.")
    rows = {}
    for where, cells in lines.items():
        if not "".join(cells).strip() or values.COMMENT.match(cells[0]):
            continue
        if any(titles[len(cells) :]) or any(cells[len(titles) :]):
            raise AuditError(f"{where}: {len(cells)} cells, but the header has {len(titles)}.")
        if header.delimiter != ",":
            cells = list(map(_with_decimal_point, cells))
        rows[where] = {title: cell for title, cell in zip(titles, cells, strict=False) if title}
    listing = read_rows(rows, score)
    if any(line.strip(f" {DELIMITERS}") for line in above):
        return Listing(listing.entries, [*listing.notes, "The text above the header is not read."])
    return listing


def read_rows(rows: Mapping[str, Row], score: str | None) -> Listing:
    """`rows` has each row under its place in the file. `score` names the column to rank by."""
    if not rows:
        return Listing()
    titles = list(dict.fromkeys(title for row in rows.values() for title in row))
    columns = _known_columns(titles)
    others = {
        title: [row.get(title) for row in rows.values()]
        for title in titles
        if title not in columns.values()
    }
    _refuse_unknown_marks(others)
    if score and score not in titles:
        raise AuditError(f"there is no column `{score}`. {suggest(score, titles)}")
    if scoring := score or columns.get("score") or _only_fractions(others):
        columns["score"] = scoring

    problems = Problems()
    entries = []
    for where, row in rows.items():
        cells = {meaning: row.get(title) for meaning, title in columns.items()}
        if not is_model_end(str(cells.get("name"))):
            with problems.at(where):
                entries.append(_entry(cells))
    problems.raise_any()

    notes = [f"The scores are those of `{scoring}`."] if scoring else []
    if scoring and (unscored := sum(math.isnan(entry.score) for entry in entries)):
        notes.append(f"No score, and so no rank: {counted(unscored, 'row')}.")
    if unread := [f"`{title}`" for title in titles if title not in columns.values()]:
        notes.append(f"Columns not read: {listed(unread)}.")
    return Listing(entries, notes)


def _meaning(title: str) -> str | None:
    return MEANINGS.get(" ".join(values.words(title)))


def _with_decimal_point(cell: str) -> str:
    return cell.replace(",", ".") if _DECIMAL_COMMA.fullmatch(cell) else cell


def _known_columns(titles: list[str]) -> dict[str, str]:
    """Each meaning's title."""
    columns: dict[str, str] = {}
    for title in titles:
        meaning = _meaning(title)
        if meaning in columns:
            raise AuditError(f"`{columns[meaning]}` and `{title}` mean the same. Keep one.")
        if meaning:
            columns[meaning] = title
    naming = next((needed for needed in NAMING_COLUMNS if needed <= columns.keys()), None)
    if not naming:
        raise AuditError(
            "the rows name no part. Give them `layer` and `head`, or `name`, or `source` and "
            "`target`."
        )
    unplaced = {"neuron", "feature"} & (columns.keys() - naming)
    if naming == {"layer", "feature"} or unplaced or {"head", "neuron"} <= columns.keys():
        raise AuditError(
            "give a neuron by `layer` and `neuron`, a feature by `dictionary` and `feature`, and "
            "parts of several kinds by `name`."
        )
    # Beside `layer` and `head`, a `component` says whether the row is a head or an MLP.
    if "layer" in naming and values.folded(columns.get("name")) == "component":
        columns.setdefault("kind", columns["name"])
    unused = set().union(*NAMING_COLUMNS) - naming
    if "layer" not in naming:
        unused.add("kind")
    if "source" not in naming:
        unused.add("port")
    return {meaning: title for meaning, title in columns.items() if meaning not in unused}


def _refuse_unknown_marks(others: Mapping[str, list[object]]) -> None:
    for title, cells in others.items():
        if all(map(values.is_boolean, cells)) and len(set(map(values.folded, cells))) > 1:
            raise AuditError(
                f"`{title}` is true in some rows only, so it may say which are in the circuit. "
                "If so, call it `in_circuit`; if not, remove it."
            )


def _only_fractions(others: Mapping[str, list[object]]) -> str | None:
    """The one column of numbers that are not all whole, which must be the scores."""
    measured = [title for title, cells in others.items() if _are_fractions(cells)]
    if len(measured) > 1:
        raise AuditError(
            f"the scores could be {listed(f'`{title}`' for title in measured)}. Name one, as in "
            f"`circuit: {{file: FILE, score: {measured[0]}, top: N}}`."
        )
    return measured[0] if measured else None


def _are_fractions(cells: list[object]) -> bool:
    filled = [cell for cell in cells if not values.is_blank(cell)]
    return all(map(values.is_number, filled)) and not all(map(values.is_whole, filled))


def _entry(cells: Row) -> Entry:
    score = values.read_score(cells["score"]) if "score" in cells else math.nan
    marked = values.read_flag(cells["mark"]) if "mark" in cells else "score" not in cells
    role = "" if values.is_blank(cells.get("role")) else str(cells["role"]).strip()
    return Entry(_part(cells), marked, score, role)


def _part(cells: Row) -> Part:
    if "source" in cells:
        port = "" if values.is_blank(cells.get("port")) else f"<{cells['port']}>"
        name = f"{cells['source']}->{cells['target']}{port}"
    elif "feature" in cells:
        feature = values.read_index(cells["feature"], "feature")
        name = f"{str(cells['dictionary']).strip()}.f{feature}"
    elif "layer" in cells:
        name = _numbered_part(cells)
    else:
        given = cells.get("name", cells.get("head"))
        name = given if isinstance(given, str) else str(parse_part(given))
    position = cells.get("position")
    return parse_part(name if values.is_blank(position) else f"{name}@{position}")


def _numbered_part(cells: Row) -> str:
    layer = values.read_index(cells["layer"], "layer")
    if "neuron" in cells:
        return f"m{layer}.n{values.read_index(cells['neuron'], 'neuron')}"
    kind = values.folded(cells.get("kind") or "")
    if "mlp" in (kind, values.folded(cells["head"])):
        return f"m{layer}"
    if values.is_blank(cells["head"]):
        raise AuditError("the head is missing. For an MLP, write mlp in its place.")
    return f"a{layer}.h{values.read_index(cells['head'], 'head')}"
