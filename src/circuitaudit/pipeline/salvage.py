"""After a failed run: publishes the claims that finished, and names those that did not."""

from dataclasses import replace
from pathlib import Path

from circuitaudit.pipeline import paths
from circuitaudit.pipeline.code import check_unchanged
from circuitaudit.pipeline.job_log import failure_in
from circuitaudit.pipeline.plan import PARTIAL, Plan
from circuitaudit.pipeline.survey import is_finished
from circuitaudit.stages.publish import Publish
from circuitaudit.stages.stage import Job, files_in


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
