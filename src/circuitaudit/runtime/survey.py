"""What the results folder holds of a plan: before a run, and after one that failed."""

import os
import time
from dataclasses import replace
from pathlib import Path

import pyarrow.parquet as pq

from circuitaudit.errors import Problems
from circuitaudit.jobs.files import is_emptied
from circuitaudit.jobs.stage import Job, files_in
from circuitaudit.models.folder import weight_files
from circuitaudit.plan.keys import check_unchanged
from circuitaudit.plan.plan import PARTIAL, Plan
from circuitaudit.runtime import launch
from circuitaudit.runtime.job_log import failure_in
from circuitaudit.runtime.last_run import saved_plan
from circuitaudit.stages.prepare.activations import Activations
from circuitaudit.stages.prepare.fetch import Fetch
from circuitaudit.stages.tables.publish import Publish
from circuitaudit.storage import paths, store

# An input of the published files. Their paths hold no key, so its time says when they are stale.
STALE = paths.RESULTS / store.SEALS / "stale"


def finished_jobs(plan: Plan) -> set[str]:
    return {job.key for job in plan.jobs.values() if is_finished(job)}


def is_finished(job: Job) -> bool:
    outputs = map(Path, job.outputs.values())
    return all(_is_sound(job, path) and not _is_now_kept(job, path) for path in outputs)


def clear_the_way(plan: Plan, finished: set[str]) -> None:
    """Removes damaged files and marks stale published ones, so that Snakemake makes them anew.

    Snakemake removes a job's outputs unasked, so it raises first if one of them is the user's.
    """
    if not (saved_plan(Path()) or paths.STUDY_READ.exists()):
        store.check_ours(paths.PLAN)
    problems = Problems()
    stale = []
    for job in plan.jobs.values():
        if job.key in finished:
            continue
        for path in map(Path, job.outputs.values()):
            with problems.at():
                if _is_now_kept(job, path):
                    store.discard(path)
                elif _is_damaged(job, path):
                    store.discard(path)
                    launch.note(f"{path} is damaged, and is rebuilt if needed.")
                elif job.rule in paths.PUBLISHED:
                    sealed = _sealed_path(job, path)
                    store.check_ours(sealed, [str(path.relative_to(sealed))])
                    stale.append(path)
    problems.raise_any()
    if stale:
        _mark_stale([path for path in stale if path.exists()])


def _is_now_kept(job: Job, path: Path) -> bool:
    """Whether it is a shard that the cache had no room for, and now has.

    One with replies stays: they have been judged, and rounding could change them.
    """
    stage = job.stage
    if not isinstance(stage, Activations) or not stage.is_kept or stage.has_replies:
        return False
    return path == Path(job.outputs["activations"]) and _is_sound(job, path) and is_emptied(path)


def _is_damaged(job: Job, path: Path) -> bool:
    """A published file that differs may have been edited, unless it is no table any more."""
    if not path.exists():
        return False
    if job.rule not in paths.PUBLISHED:
        return not _is_sound(job, path)
    if path.suffix != ".parquet" or not store.seal_path(path).exists():
        return False
    try:
        pq.read_metadata(path)
    except ValueError:
        return True
    return False


def _is_sound(job: Job, path: Path) -> bool:
    if isinstance(job.stage, Fetch) and not weight_files(Path(job.stage.folder)):
        return False  # the hub's cache has been emptied
    return store.is_sound(_sealed_path(job, path), job.key)


def _sealed_path(job: Job, output: Path) -> Path:
    return output.parent if job.rule == "paper" else output


def _mark_stale(outputs: list[Path]) -> None:
    """Makes STALE newer than these files are, and unlike what it was."""
    now = time.time()
    with store.atomic(STALE) as partial:
        partial.write_text(str(now), encoding="utf-8")
    for path in outputs:
        if path.stat().st_mtime > now - 1:
            os.utime(path, (now - 2, now - 2))


def salvage(plan: Plan) -> list[str]:
    """Returns one line for each failure."""
    publish = plan.published["publish"]
    if is_finished(publish):
        unfinished = [job for job in plan.published.values() if not is_finished(job)]
        return [_failure(job) or f"{job.rule} did not finish." for job in unfinished]
    assert isinstance(publish.stage, Publish)
    failed = _failed_claims(plan, publish.stage)
    if not failed:
        return [_failure(publish) or "publishing did not finish."]
    lines = [f"claim '{name}' has no results: {why}" for name, why in failed.items()]
    if len(failed) < len(publish.stage.claims):
        _publish_without(plan, failed)
        lines.append("The other claims are published. The same command tries the rest again.")
    elif any(Path(path).exists() for path in publish.outputs.values()):
        lines.append(f"The tables in {paths.RESULTS}/ are still those of an earlier run.")
    return lines


def _failed_claims(plan: Plan, publish: Publish) -> dict[str, str]:
    """Why each has no results."""
    failed = {}
    for name, tables in publish.claims.items():
        files = list(files_in(tables))
        if not all(Path(path).exists() for path in files):
            failures = filter(None, map(_failure, plan.upstream(files)))
            failed[name] = next(failures, "its jobs did not finish.")
    return failed


def _publish_without(plan: Plan, failed: dict[str, str]) -> None:
    for job in plan.published.values():
        check_unchanged(plan.sources[job.rule])
        stage = job.stage
        if isinstance(stage, Publish):
            stage = stage.model_copy(update={"failed": failed})
        # Under another key, a partial result never passes for the study's.
        stage.run(replace(job, stage=stage, key=job.key + PARTIAL))


def _failure(job: Job) -> str | None:
    why = None if is_finished(job) else failure_in(Path(job.log))
    return why and f"{job.label} failed: {why} (log: {job.log})"
