"""MIB's rows, which give `choices` and an `answerKey`, and nest each counterfactual."""

from collections.abc import Mapping

from circuitaudit.errors import AuditError, Problems
from circuitaudit.tasks import cells
from circuitaudit.tasks.columns import canonical
from circuitaudit.tasks.tables import Record, Table

NESTED = "_counterfactual"


def is_mib_column(title: str) -> bool:
    return canonical(title) in ("choices", "answerkey") or canonical(title).endswith(NESTED)


def flattened(
    table: Table, mapped: Mapping[str, str], problems: Problems
) -> tuple[Table, list[str]]:
    """The table in our columns, and what was read as what. Any other table comes back as it is."""
    header = list(table.header)
    index = {canonical(title): at for at, title in enumerate(header)}
    first = table.records[0].cells if table.records else {}
    nested = [
        at
        for name, at in index.items()
        if name.endswith(NESTED) and isinstance(first.get(at), dict)
    ]
    has_choices = {"choices", "answerkey"} <= index.keys() and not (
        {"answer", "foil"} & {*index, *mapped}
    )
    notes = []
    # Among several, the user chooses with `columns:`.
    if len(nested) == 1 and "counterfactual" not in {*index, *mapped}:
        notes.append(f"The counterfactual is the `prompt` in '{header[nested[0]]}'.")
        header[nested[0]] = "counterfactual"
    if has_choices:
        notes.append("The answer is the choice that `answerKey` names, and the foils are the rest.")
        header[index["choices"]], header[index["answerkey"]] = "foil", "answer"
    if not (nested or has_choices):
        return table, []

    records = []
    for record in table.records:
        row = dict(record.cells)
        for at in nested:
            inner = row.get(at)
            row[at] = inner.get("prompt") if isinstance(inner, dict) else inner
        with problems.at(f"{record.where}, `choices` and `answerKey`"):
            if has_choices:
                choices, key = index["choices"], index["answerkey"]
                row[key], row[choices] = _answer_and_foils(row.get(choices), row.get(key))
            records.append(Record(record.where, row))
    return Table(header, records, table.where), notes


def _answer_and_foils(choices: object, key: object) -> tuple[list[str], list[str]]:
    """Lettered choices are answered by their letter."""
    listed = choices.get("label") if isinstance(choices, dict) else choices
    options = [cells.text(option) for option in cells.members(listed)]
    typed = cells.text(key).strip()
    if typed.isdecimal() and int(typed) < len(options):
        answer = options[int(typed)]
        if isinstance(choices, dict) and typed in options and typed != answer:
            raise AuditError(
                f"`answerKey` {typed} may be a choice's label or its place. Give the file `answer` "
                "and `foil` columns."
            )
    elif typed in options:
        answer = typed
    else:
        raise AuditError(
            f"`answerKey` {typed!r:.40} names none of the {len(options)} choices. Count from 0."
        )
    return [answer], [option for option in options if option != answer]
