"""What the results folder already holds of a plan."""

import os
import time
from pathlib import Path

from circuitaudit.models.folder import weight_files
from circuitaudit.pipeline import launch, paths
from circuitaudit.pipeline.plan import Plan
from circuitaudit.stages.fetch import Fetch
from circuitaudit.stages.stage import Job
from circuitaudit.storage import store

# An input of the published files. Their paths hold no key, so its time says when they are stale.
STALE = paths.RESULTS / store.SEALS / "stale"


def finished_jobs(plan: Plan) -> set[str]:
    return {job.key for job in plan.jobs.values() if is_finished(job)}


def is_finished(job: Job) -> bool:
    return all(_is_sound(job, Path(path)) for path in job.outputs.values())


def clear_the_way(plan: Plan, finished: set[str]) -> None:
    """Removes damaged files and marks stale published ones, so that Snakemake makes them anew."""
    for job in plan.jobs.values():
        if job.key in finished:
            continue
        present = [path for path in map(Path, job.outputs.values()) if path.exists()]
        if job.rule in paths.PUBLISHED:
            _mark_stale(present)
            continue
        for path in present:
            if not _is_sound(job, path):
                launch.note(f"{path} is damaged, and is rebuilt if needed.")
                store.remove(path)


def _is_sound(job: Job, path: Path) -> bool:
    if isinstance(job.stage, Fetch) and not weight_files(Path(job.stage.folder)):
        return False  # the hub's cache has been emptied
    return store.is_sound(path, job.key)


def _mark_stale(outputs: list[Path]) -> None:
    """Makes STALE newer than these files are, and unlike what it was."""
    now = time.time()
    with store.atomic(STALE) as partial:
        partial.write_text(str(now), encoding="utf-8")
    for path in outputs:
        if path.stat().st_mtime > now - 1:
            os.utime(path, (now - 2, now - 2))
