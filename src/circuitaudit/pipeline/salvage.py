"""After a failed run: publishes the claims that finished, and names those that did not."""

from dataclasses import replace
from pathlib import Path

from circuitaudit.job import Job, paths_in
from circuitaudit.pipeline.execute import failure_in, run_stage
from circuitaudit.pipeline.plan import PARTIAL, Plan
from circuitaudit.storage import store


def salvage(plan: Plan) -> list[str]:
    """Returns one line for each failure."""
    published = plan.published
    if _is_finished(published["publish"]):
        return [
            _failure(job) or f"{job.rule} did not finish."
            for job in published.values()
            if not _is_finished(job)
        ]
    claims = published["publish"].inputs["claims"]
    failed = {
        name: next(filter(None, map(_failure, plan.upstream(tables))), "its jobs did not finish.")
        for name, tables in claims.items()
        if not all(Path(path).exists() for path in paths_in(tables))
    }
    for job in published.values():
        for path in job.outputs.values():
            store.remove(Path(path))  # they are another study's
    if not failed:
        return [_failure(published["publish"]) or "publishing did not finish."]
    lines = [f"claim '{name}' has no results: {why}" for name, why in failed.items()]
    if len(failed) < len(claims):
        for job in published.values():
            # Under another key, a partial result never passes for the study's.
            partial = replace(job, key=job.key + PARTIAL, local=job.local | {"failed": failed})
            run_stage(job.rule, partial)
        lines.append("The other claims are published. The same command tries the rest again.")
    return lines


def _is_finished(job: Job) -> bool:
    return all(store.is_sound(Path(path), job.key) for path in job.outputs.values())


def _failure(job: Job) -> str | None:
    why = None if _is_finished(job) else failure_in(Path(job.log))
    return why and f"{job.label} failed: {why} (log: {job.log})"
