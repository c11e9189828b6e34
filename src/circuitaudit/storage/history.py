"""What a results folder remembers of its earlier runs. No plan or measurement reads it."""

import json
import shutil
from collections.abc import Iterable, Mapping
from pathlib import Path

from circuitaudit.errors import AuditError
from circuitaudit.storage import store

PREVIOUS = "previous"
# The published tables are gone before the next are written, so each run leaves a copy here.
LATEST = Path("history") / "latest"
SCORED = Path("history") / "scored.json"
RUN_FILE = "run.txt"


def keep_run(results: Path, run: str, tables: Mapping[str, Path]) -> None:
    """Copies a run's tables. The last run that was another one becomes the previous."""
    latest = results / LATEST
    run_file = latest / RUN_FILE
    if run_file.is_file() and run_file.read_text(encoding="utf-8") != run:
        store.remove(results / PREVIOUS)
        latest.rename(results / PREVIOUS)
    with store.atomic(latest) as partial:
        partial.mkdir()
        for name, source in tables.items():
            shutil.copyfile(source, partial / f"{name}.parquet")
        (partial / RUN_FILE).write_text(run, encoding="utf-8")


def count_scored(results: Path, scored: Iterable[tuple[str, str]]) -> dict[str, int]:
    """Records pairs of digests, of some test rows and of a circuit scored on them.

    Returns how many different circuits each set of rows has had.
    """
    path = results / SCORED
    circuits = _read_scored(path)
    for rows, circuit in scored:
        circuits.setdefault(rows, set()).add(circuit)
    with store.atomic(path) as partial:
        content = {rows: sorted(found) for rows, found in circuits.items()}
        partial.write_text(json.dumps(content, indent=1), encoding="utf-8")
    return {rows: len(found) for rows, found in circuits.items()}


def _read_scored(path: Path) -> dict[str, set[str]]:
    if not path.exists():
        return {}
    try:
        return {rows: set(found) for rows, found in json.loads(path.read_bytes()).items()}
    except (ValueError, AttributeError, TypeError):
        raise AuditError(
            f"{path} is damaged. It counts the circuits scored on each set of test rows. Remove it "
            "to count from nothing, and run the same command again."
        ) from None
