"""What the saved plan tells of the last run started in a directory."""

from dataclasses import dataclass
from pathlib import Path

from circuitaudit.errors import AuditError
from circuitaudit.pipeline import paths
from circuitaudit.pipeline.plan import Plan


@dataclass(frozen=True)
class LastRun:
    study_folder: Path  # as it was then
    results: Path | None  # the folder of its tables, if it published them


def last_run(results: Path) -> LastRun | None:
    """None where the plan is gone, or is that of another version."""
    if results.name != paths.RESULTS.name:
        return None
    try:
        plan = Plan.load(results.parent / paths.PLAN)
    except AuditError:
        return None
    return LastRun(Path(plan.folder), Plan.current_results(results.parent))
