"""Sets discovery rows aside in a task that has no split."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from circuitaudit.digest import digest
from circuitaudit.errors import AuditError
from circuitaudit.tasks.rows import Conversation, Row, Task

DEFAULT_SHARE = 0.5


def with_discovery_rows(task: Task, share: float, seed: int) -> Task:
    """A row's side depends on the seed and its text alone, so new rows move no earlier one.

    Rows that share a prompt or a cluster go together, by the first of their texts.
    """
    if task.has_split:
        raise AuditError("the file has a `split` column. Remove it, or the key `discovery`.")
    leaders = _leading_texts(task.rows)
    rows = tuple(
        replace(row, split="discovery") if _lot(seed, leaders[_text(row)]) < share else row
        for row in task.rows
    )
    set_aside = sum(row.split == "discovery" for row in rows)
    if set_aside in (0, len(rows)):
        raise AuditError(
            f"setting {share:.0%} of the rows aside for discovery takes {set_aside} of "
            f"{len(rows)}, since there are too few prompts or clusters. Add some, or give the "
            "file a `split` column with `discovery` and `test`."
        )
    note = (
        f"{set_aside} of {len(rows)} rows are set aside for discovery, by the seed and each "
        f"prompt's text (`discovery: {share:g}`), and are not scored."
    )
    return replace(task, rows=rows, has_split=True, assumed=(*task.assumed, note))


def _lot(seed: int, text: str) -> float:
    """Uniform from 0 to 1."""
    digits = digest("discovery", seed, text)
    return int(digits, 16) / int(16 ** len(digits))


def _text(row: Row) -> str:
    if isinstance(row.prompt, Conversation):
        return "\n".join(content for _, content in row.prompt.turns).strip()
    return str(row.prompt).strip()


def _leading_texts(rows: Sequence[Row]) -> dict[str, str]:
    """For each text, the first in sorted order among those that clusters join it to."""
    clusters_of = defaultdict[str, set[str]](set)
    texts_of = defaultdict[str, set[str]](set)
    for row in rows:
        if row.cluster is not None:
            clusters_of[_text(row)].add(row.cluster)
            texts_of[row.cluster].add(_text(row))
    leaders: dict[str, str] = {}
    for leader in sorted(set(map(_text, rows))):
        reached = [leader]
        while reached:
            text = reached.pop()
            if text not in leaders:
                leaders[text] = leader
                for cluster in clusters_of[text]:
                    reached += texts_of.pop(cluster, ())
    return leaders
