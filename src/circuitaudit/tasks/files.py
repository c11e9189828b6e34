"""Reads a prompt file of any format in docs/formats.md."""

from collections.abc import Mapping
from functools import partial
from pathlib import Path

from circuitaudit.errors import AuditError, Problems
from circuitaudit.study import limits
from circuitaudit.study.file_kinds import file_kind
from circuitaudit.study.task import Metric
from circuitaudit.tasks import json_tables
from circuitaudit.tasks.columns import AUTO_CIRCUIT, Layout, canonical, find_layout, is_known
from circuitaudit.tasks.delimited import read_delimited
from circuitaudit.tasks.parquet import read_parquet
from circuitaudit.tasks.records import RowReader, check_splits, describe_leading_space
from circuitaudit.tasks.rows import Task
from circuitaudit.tasks.tables import Table

JSON_SUFFIXES = (".json", ".jsonl", ".ndjson")
REFUSALS = {
    "pickle": "a pickle can run code, so it is never opened. In the environment that made it, "
    "export the prompts as CSV, for example with DataFrame.to_csv.",
    "spreadsheet": "spreadsheets are not read. Save the sheet as CSV (UTF-8).",
    "zip": "this is an archive or a spreadsheet. Unpack it, or save it as CSV (UTF-8).",
}


def read_task(
    path: Path,
    *,
    bos: bool | None = None,
    metric: Metric | None = None,
    answer_prefix: str | None = None,
    held_out: bool = False,
    columns: Mapping[str, str] | None = None,
) -> Task:
    """An option of None takes the format's default. `columns` maps our names to the file's."""
    problems = Problems()
    mapped = {canonical(ours): theirs for ours, theirs in (columns or {}).items()}
    table, word_idxs = _read_table(path, mapped, problems)
    is_auto_circuit = _is_auto_circuit(table, path)
    if is_auto_circuit:
        mapped = _auto_circuit_columns(table, metric) | mapped
    if not table.records and not problems.found:
        raise AuditError(f"{path}: the file has no rows. It needs a header and a row per prompt.")
    if not table.header:
        problems.raise_any()
    try:
        layout = find_layout(table.header, mapped, metric != "answer_prob", table.where)
    except AuditError as error:
        raise AuditError(*error.problems, *problems.found) from None
    if not table.records:
        problems.raise_any()

    is_years = layout.answer_kind == "years"
    prefix = answer_prefix
    if prefix is None and not is_auto_circuit:
        prefix = "" if is_years else " "
    token_positions: dict[str, int] = {}
    with problems.at(f"{path}, word_idxs"):
        token_positions, position_notes = json_tables.read_word_indices(word_idxs)
    rows = tuple(
        RowReader(record, layout, problems).row(prefix, token_positions) for record in table.records
    )
    check_splits(rows, str(path), problems)
    problems.raise_any()

    tool = "auto-circuit" if is_auto_circuit else "EAP-style" if layout.is_eap else None
    defaults = _describe_defaults(tool, layout, bos, metric, answer_prefix) if tool else []
    return Task(
        rows=rows,
        bos=tool is not None if bos is None else bos,
        metric=metric or ("prob_diff" if is_years else "logit_diff"),
        held_out=held_out or "split" in layout.index,
        foreign_ids=layout.answer_kind == "ids",
        assumed=(*defaults, *position_notes, *layout.notes, *describe_leading_space(rows)),
    )


def _read_table(path: Path, mapped: Mapping[str, str], problems: Problems) -> tuple[Table, object]:
    """The table, and auto-circuit's `word_idxs` where the file has them."""
    kind, suffix = file_kind(path, limits.PROMPT_FILE_BYTES), path.suffix.lower()
    if kind in REFUSALS:
        raise AuditError(f"{path}: {REFUSALS[kind]}")
    known = partial(is_known, mapped=mapped)
    if kind == "parquet":
        return read_parquet(path, known), None
    text = limits.read_text(path, limits.PROMPT_FILE_BYTES)
    if not text.strip():
        raise AuditError(f"{path}: the file is empty. It needs a header and a row per prompt.")
    if suffix in JSON_SUFFIXES:
        if suffix == ".json" or text.lstrip().startswith("["):
            return json_tables.read_json(text, path, problems)
        return json_tables.read_json_lines(text, path, problems), None
    return read_delimited(text, path, known, problems), None


def _is_auto_circuit(table: Table, path: Path) -> bool:
    names = set(map(canonical, table.header))
    return path.suffix.lower() in JSON_SUFFIXES and {"clean", "answers"} <= names


def _auto_circuit_columns(table: Table, metric: Metric | None) -> dict[str, str]:
    has_foil = metric != "answer_prob" or AUTO_CIRCUIT["foil"] in map(canonical, table.header)
    return {ours: theirs for ours, theirs in AUTO_CIRCUIT.items() if has_foil or ours != "foil"}


def _describe_defaults(
    tool: str, layout: Layout, bos: bool | None, metric: Metric | None, answer_prefix: str | None
) -> list[str]:
    kind, notes = layout.answer_kind, []
    if bos is None:
        notes.append(f"BOS is added to each prompt, as is usual for {tool} files (`bos: true`).")
    if kind == "years":
        notes.append(
            "`label` is the start year: the answers are the later two-digit years, and the foils "
            "are 00 to the label."
        )
    if kind == "ids":
        notes.append("The answers and foils are token ids, taken to be the model's own.")
    if metric is None:
        notes.append(f"The metric is {'prob_diff' if kind == 'years' else 'logit_diff'}.")
    if answer_prefix is None and tool == "auto-circuit":
        notes.append("The answers keep their own leading space.")
    elif answer_prefix is None and kind != "ids":
        notes.append(f"The answers get {'no' if kind == 'years' else 'a'} leading space.")
    if len(layout.counterfactuals) > 1:
        notes.append(f"Of the counterfactuals, `{layout.counterfactuals[0]}` gives the verdicts.")
    return notes
