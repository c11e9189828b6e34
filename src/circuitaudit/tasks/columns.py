"""Finds out which column of a prompt file holds what."""

import difflib
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from circuitaudit.errors import AuditError, Problems, suggest
from circuitaudit.study.task import METRICS_WITHOUT_FOILS, Metric
from circuitaudit.tasks import cells
from circuitaudit.tasks.rows import POSITION_NAME
from circuitaudit.tasks.tables import Table

AnswerKind = Literal["text", "ids", "years"]

OPTIONAL = ("template", "split", "cluster")
OWN = ("prompt", "counterfactual", "answer", "foil", *OPTIONAL)
EAP = ("clean", "corrupted", "correct_idx", "incorrect_idx", "label")
AUTO_CIRCUIT = {
    "prompt": "clean",
    "counterfactual": "corrupt",
    "answer": "answers",
    "foil": "wrong_answers",
}
PROMPTS = ("prompt", "clean", "messages")
MAIN_COUNTERFACTUALS = ("counterfactual", "corrupted")
FURTHER_COUNTERFACTUALS = ("counterfactual_", "corrupted_")
POSITION = "pos_"

# Such as corrupted_answer_idx, which describes a counterfactual and is not one.
_ABOUT_A_COUNTERFACTUAL = re.compile(r"_(answers?|foils?|labels?|idx|ids?)$")
_CONTRAST = re.compile(r"corrupt|counter.?fact|(^|_)cf($|_)")
_WRONG = re.compile(r"wrong|incorrect|foil|distract|false|bad|negative")
_RIGHT = re.compile(r"(?<!in)correct|right|true|good|gold")
# Titles that look like a column's name, and mean its opposite.
_OPPOSITES = {
    "prompt": [_CONTRAST],
    "answer": [_CONTRAST, _WRONG],
    "correct_idx": [_CONTRAST, _WRONG],
    "foil": [_CONTRAST, _RIGHT],
    "incorrect_idx": [_CONTRAST, _RIGHT],
}


@dataclass(frozen=True)
class Layout:
    index: Mapping[str, int]  # by our name for a column, its place in the header
    prompt: str
    counterfactuals: tuple[str, ...]
    answer: str | None
    foil: str | None
    answer_kind: AnswerKind
    breakdown: Mapping[str, int]
    notes: tuple[str, ...]

    @property
    def is_eap(self) -> bool:
        return self.prompt == "clean" or self.answer_kind != "text"

    @property
    def positions(self) -> list[str]:
        return [name for name in self.index if name.startswith(POSITION)]


def canonical(title: str) -> str:
    """A column's title with _ for spaces, in lower case but for the name of a position."""
    name = "_".join(title.split())
    return POSITION + name[len(POSITION) :] if name.lower().startswith(POSITION) else name.lower()


def is_known(title: str, named: Sequence[str]) -> bool:
    """`named` are the titles that the task's keys mention."""
    name = canonical(title)
    return _is_ours(name) or name in map(canonical, named)


def find_layout(
    table: Table, mapped: Mapping[str, str], metric: Metric | None, breakdown: Sequence[str]
) -> Layout:
    problems = Problems()
    header = table.header
    in_file = _in_file(table, [*mapped.values(), *breakdown], problems)
    index = _index(table, in_file, mapped, problems)
    groups = {name: in_file[canonical(name)] for name in breakdown if canonical(name) in in_file}
    for name in breakdown:
        if name not in groups:
            choices = suggest(name, filter(None, header))
            problems.add(table.where, f"no column '{name}' for `breakdown`. {choices}")
    taken = {*index.values(), *groups.values()}
    unused = [title for at, title in enumerate(header) if title.strip() and at not in taken]

    prompt = next((name for name in PROMPTS if name in index), "prompt")
    answer, foil, kind = _answer_columns(table, index, prompt, metric)
    for required in (prompt, answer, foil):
        if required and required not in index and required not in mapped:
            problems.add(table.where, _missing(required, header, unused))
    counterfactuals = _counterfactuals(table, index, prompt, mapped)
    if not counterfactuals and "counterfactual" not in mapped:
        with problems.at(table.where):
            _check_none_is_meant(table, index, prompt, unused, metric)
    elif counterfactuals and index[counterfactuals[0]] == index.get(prompt):
        problems.add(
            table.where, f"'{prompt}' and '{counterfactuals[0]}' are one column. Mend `columns:`."
        )
    positions = [name for name in index if name.startswith(POSITION)]
    for name in positions:
        if fault := _position_fault(name.removeprefix(POSITION)):
            problems.add(table.where, f"column '{name}': {fault}")
    problems.raise_any()

    names = [prompt, *counterfactuals, answer, foil, *OPTIONAL, *positions]
    read = {*(index[name] for name in names if name in index), *groups.values()}
    left = [title.strip() for at, title in enumerate(header) if title.strip() and at not in read]
    notes = tuple(_describe_left(left, unused, index))
    return Layout(index, prompt, counterfactuals, answer, foil, kind, groups, notes)


def _is_ours(name: str) -> bool:
    return name in (*OWN, *EAP, *PROMPTS) or name.startswith((POSITION, *FURTHER_COUNTERFACTUALS))


def _in_file(table: Table, named: Sequence[str], problems: Problems) -> dict[str, int]:
    in_file: dict[str, int] = {}
    for at, title in enumerate(table.header):
        if in_file.setdefault(canonical(title), at) != at and is_known(title, named):
            problems.add(
                table.where, f"column '{title.strip()}' is given twice. Remove or rename one."
            )
    return in_file


def _index(
    table: Table, in_file: Mapping[str, int], mapped: Mapping[str, str], problems: Problems
) -> dict[str, int]:
    index = {name: at for name, at in in_file.items() if _is_ours(name)}
    for ours, theirs in mapped.items():
        if not _is_ours(ours):
            problems.add(
                table.where, f"`columns:` has an unknown key '{ours}'. {suggest(ours, OWN)}"
            )
        elif canonical(theirs) in in_file:
            index[ours] = in_file[canonical(theirs)]
        else:
            choices = suggest(theirs, _candidates(ours, table.header))
            problems.add(table.where, f"no column '{theirs}' to read as '{ours}'. {choices}")
    return index


def _answer_columns(
    table: Table, index: Mapping[str, int], prompt: str, metric: Metric | None
) -> tuple[str | None, str | None, AnswerKind]:
    answer, foil = "answer", "foil"
    kind: AnswerKind = "text"
    if "answer" not in index and ("correct_idx" in index or "incorrect_idx" in index):
        # One of EAP's files keeps greater-than's start year under this name.
        is_alone = "incorrect_idx" not in index and metric is None and prompt in index
        if is_alone and _holds_years(table, index["correct_idx"], index[prompt]):
            return "correct_idx", None, "years"
        answer, foil, kind = "correct_idx", "incorrect_idx", "ids"
    elif "answer" not in index and "label" in index and "clean" in index and metric != "kl":
        return "label", None, "years"
    if metric == "kl" and answer not in index:
        return None, None, "text"
    return answer, None if metric in METRICS_WITHOUT_FOILS and foil not in index else foil, kind


def _holds_years(table: Table, years: int, prompts: int) -> bool:
    try:
        for record in table.records:
            cells.start_year(record.cells.get(years), str(record.cells.get(prompts)))
    except AuditError:
        return False
    return True


def _counterfactuals(
    table: Table, index: Mapping[str, int], prompt: str, mapped: Mapping[str, str]
) -> tuple[str, ...]:
    """The first gives the verdicts."""
    main = next((name for name in MAIN_COUNTERFACTUALS if name in index), None)
    if main is None:
        return ()
    further = [
        name
        for name, at in index.items()
        if name.startswith(MAIN_COUNTERFACTUALS)
        and at not in (index[main], index.get(prompt))
        and (name in mapped or _holds_texts(table, at, index[main]))
    ]
    return (main, *further)


def _holds_texts(table: Table, column: int, like: int) -> bool:
    """Tells a counterfactual from a column that describes one, such as the name that it swaps."""
    if _ABOUT_A_COUNTERFACTUAL.search(canonical(table.header[column])):
        return False
    rows = [record.cells for record in table.records]
    short = sum(2 * len(str(row.get(column) or "")) < len(str(row.get(like))) for row in rows)
    return 2 * short <= len(rows)


def _check_none_is_meant(
    table: Table,
    index: Mapping[str, int],
    prompt: str,
    unused: Sequence[str],
    metric: Metric | None,
) -> None:
    """A file may have no counterfactual, but not by a slip in its header."""
    further = [
        table.header[at]
        for name, at in index.items()
        if name.startswith(FURTHER_COUNTERFACTUALS)
        and _holds_texts(table, at, index.get(prompt, at))
    ]
    spelt_nearly = [_nearest(name, unused, 0.75) for name in MAIN_COUNTERFACTUALS]
    of_that_sense = [
        title
        for title in unused
        if _CONTRAST.search(canonical(title)) and not _ABOUT_A_COUNTERFACTUAL.search(title.lower())
    ]
    near = list(dict.fromkeys(filter(None, [*spelt_nearly, *further, *of_that_sense])))
    if near:
        others = f" The other candidates are: {', '.join(near[1:]):.300}." if near[1:] else ""
        raise AuditError(_did_you_mean("counterfactual", near[0].strip()) + others)
    if metric == "kl":
        raise AuditError(
            "`metric: kl` measures the distance from each prompt to its counterfactual, and the "
            "file has no such column. Add `counterfactual`, or choose a metric of answers."
        )


def _describe_left(
    left: Sequence[str], unused: Sequence[str], index: Mapping[str, int]
) -> Iterator[str]:
    left = list(left)
    for name in OPTIONAL:  # a misspelt `split` would have discovery rows scored
        if name not in index and (near := _nearest(name, unused, 0.8)):
            yield f"Column '{near}' is not read. `columns: {{{name}: {near}}}` reads it."
            left = [title for title in left if title != near]
    for title in [title for title in left if canonical(title).startswith(MAIN_COUNTERFACTUALS)]:
        yield (
            f"Column '{title}' is not read, since it seems to describe a counterfactual rather "
            f"than hold one. `columns: {{{canonical(title)}: {title}}}` reads it as one."
        )
        left.remove(title)
    if left:
        yield f"These columns are not read: {', '.join(left):.300}."


def _position_fault(name: str) -> str | None:
    if name == "end":
        return "`end` is always the prompt's last token. Rename or remove the column."
    if not POSITION_NAME.fullmatch(name):
        return "a position's name is letters, digits, _ and -, as in pos_S1_next. Rename it."
    return None


def _missing(name: str, header: Sequence[str], unused: Sequence[str]) -> str:
    if near := _nearest(name, _candidates(name, unused), 0.6):
        return _did_you_mean(name, near)
    found = ", ".join(filter(None, map(str.strip, header)))
    without = {"answer": "kl", "foil": "answer_prob", "incorrect_idx": "answer_prob"}.get(name)
    return (
        f"no column '{name}' among: {found:.200}. Add it, or name yours with the task's "
        f"`columns: {{{name}: YOUR_COLUMN}}`."
        + (f" `metric: {without}` needs none." if without else "")
        + (" For greater-than, call the years `label`." if name == "incorrect_idx" else "")
    )


def _did_you_mean(name: str, title: str) -> str:
    return (
        f"no column '{name}'. Did you mean '{title}'? Rename it, or give the task "
        f"`columns: {{{name}: {title}}}`."
    )


def _candidates(name: str, titles: Sequence[str]) -> list[str]:
    opposites = _OPPOSITES.get(name, [])
    return [
        title
        for title in titles
        if title and not any(opposite.search(canonical(title)) for opposite in opposites)
    ]


def _nearest(name: str, titles: Sequence[str], cutoff: float) -> str | None:
    by_name = {canonical(title): title.strip() for title in titles}
    near = difflib.get_close_matches(name, by_name, n=1, cutoff=cutoff)
    return by_name[near[0]] if near else None
