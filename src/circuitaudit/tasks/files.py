"""Reads a prompt file of any format in docs/formats.md."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from circuitaudit.errors import AuditError, Problems
from circuitaudit.study import limits
from circuitaudit.study.file_kinds import file_kind
from circuitaudit.study.task import METRICS_WITHOUT_FOILS, Metric
from circuitaudit.tasks import cells, json_tables, mib, records
from circuitaudit.tasks.columns import AUTO_CIRCUIT, Layout, canonical, find_layout, is_known
from circuitaudit.tasks.delimited import read_delimited
from circuitaudit.tasks.parquet import read_parquet
from circuitaudit.tasks.rows import Row, Task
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
    metric: Metric | None = None,
    held_out: bool = False,
    columns: Mapping[str, str] | None = None,
    breakdown: Sequence[str] = (),
    distinct_templates: bool = False,
) -> Task:
    """A `metric` of None takes the format's default. `columns` maps our names to the file's."""
    problems = Problems()
    mapped = {canonical(ours): theirs for ours, theirs in (columns or {}).items()}
    table, word_idxs = _read_table(path, [*mapped.values(), *breakdown], problems)
    if not table.records and not problems.found:
        raise AuditError(f"{path}: the file has no rows. It needs a header and a row per prompt.")
    if not table.header:
        problems.raise_any()
    is_auto_circuit = _is_auto_circuit(table, path)
    if is_auto_circuit:
        mapped = _auto_circuit_columns(table, metric) | mapped
    table, mib_notes = mib.flattened(table, mapped, problems)
    try:
        layout = find_layout(table, mapped, metric, breakdown)
    except AuditError as error:
        raise AuditError(*error.problems, *problems.found) from None
    if not table.records:
        problems.raise_any()

    word_indices: dict[str, int] = {}
    with problems.at(f"{path}, word_idxs"):
        word_indices, position_notes = json_tables.read_word_indices(word_idxs)
    rows = tuple(
        records.RowReader(record, layout, problems).row(keep_spaces=is_auto_circuit)
        for record in table.records
    )
    records.check_splits(rows, str(path), problems)
    records.check_breakdown(rows, str(path), problems)
    if not distinct_templates:
        records.check_template_names(rows, problems)
    problems.raise_any()

    is_years = layout.answer_kind == "years"
    notes = [*mib_notes, *position_notes, *layout.notes, *_describe_lists(table, layout)]
    if is_auto_circuit or layout.is_eap:
        notes = [*_describe_format(table, layout, metric, is_auto_circuit, rows), *notes]
    return Task(
        rows=rows,
        bos=is_auto_circuit or layout.is_eap,
        metric=metric or ("prob_diff" if is_years else "logit_diff"),
        held_out=held_out or "split" in layout.index,
        has_split="split" in layout.index,
        spacing="own" if is_auto_circuit else "none" if is_years else "prefix",
        foreign_ids=layout.answer_kind == "ids",
        word_indices=word_indices,
        assumed=(*notes, *records.describe_leading_space(rows)),
    )


def _read_table(path: Path, named: Sequence[str], problems: Problems) -> tuple[Table, object]:
    """The table, and auto-circuit's `word_idxs` where the file has them."""

    def is_wanted(title: str) -> bool:
        return is_known(title, named) or mib.is_mib_column(title)

    kind = file_kind(path, limits.PROMPT_FILE_BYTES)
    if kind in REFUSALS:
        raise AuditError(f"{path}: {REFUSALS[kind]}")
    if kind == "parquet":
        return read_parquet(path, is_wanted), None
    text = limits.read_text(path, limits.PROMPT_FILE_BYTES)
    if not text.strip():
        raise AuditError(f"{path}: the file is empty. It needs a header and a row per prompt.")
    if path.suffix.lower() in JSON_SUFFIXES:
        return json_tables.read_json(text, path, problems)
    return read_delimited(text, path, is_wanted, problems), None


def _is_auto_circuit(table: Table, path: Path) -> bool:
    names = set(map(canonical, table.header))
    return path.suffix.lower() in JSON_SUFFIXES and {"clean", "answers"} <= names


def _auto_circuit_columns(table: Table, metric: Metric | None) -> dict[str, str]:
    names = set(map(canonical, table.header))
    optional = ["counterfactual", *(["foil"] if metric in METRICS_WITHOUT_FOILS else [])]
    return {
        ours: theirs
        for ours, theirs in AUTO_CIRCUIT.items()
        if theirs in names or ours not in optional
    }


def _describe_format(
    table: Table, layout: Layout, metric: Metric | None, is_auto_circuit: bool, rows: Sequence[Row]
) -> Iterator[str]:
    """What another tool's file was taken to mean."""
    roles = {
        "prompt": layout.prompt,
        "counterfactual": next(iter(layout.counterfactuals), None),
        "start year" if layout.answer_kind == "years" else "answer": layout.answer,
        "foil": layout.foil,
    }
    read = [
        f"`{table.header[layout.index[name]].strip()}` as the {role}"
        for role, name in roles.items()
        if name
    ]
    tool = "auto-circuit" if is_auto_circuit else "EAP-style"
    yield f"Read as an {tool} file: {', '.join(read)}."
    if layout.answer_kind == "years":
        yield "The answers are the later two-digit years, and the foils are 00 to the start year."
    if layout.answer_kind == "ids":
        yield "The answers and foils are token ids, taken to be the model's own."
    if len(layout.counterfactuals) > 1:
        yield f"Of the counterfactuals, `{layout.counterfactuals[0]}` gives the verdicts."
    if metric is None:
        yield f"The metric is {'prob_diff' if layout.answer_kind == 'years' else 'logit_diff'}."
    has_sets = any(len(row.answers) > 1 or len(row.foils) > 1 for row in rows)
    if is_auto_circuit and has_sets and metric in (None, "logit_diff"):
        yield (
            "A set is scored by its summed probability. auto-circuit takes its members' mean "
            "logit, which is `metric: mean_logit_diff`."
        )


def _describe_lists(table: Table, layout: Layout) -> Iterator[str]:
    """A cell in brackets may be a set, or an answer that holds brackets."""
    if layout.answer_kind != "text":
        return
    columns = [layout.index[name] for name in (layout.answer, layout.foil) if name]
    typed = [record.cells.get(column) for record in table.records for column in columns]
    if listed := next(filter(cells.is_list_of_words, typed), None):
        yield f"Cells such as {listed!s:.40} are read as sets of answers."
    if numbers := next(filter(cells.is_list_of_numbers, typed), None):
        yield f"Cells such as {numbers!s:.40} are read as one text. Write a set as 1|2."
