"""The order in which ready jobs start."""

from circuitaudit.pipeline.plan import Plan
from circuitaudit.stages.measuring import Measurement
from circuitaudit.stages.stage import Job


def priorities(plan: Plan) -> dict[str, int]:
    """By key, the higher the sooner.

    The first claim finishes first. Within a claim, the jobs on one shard run one after another,
    since the worker keeps the intact run of one shard. Table jobs are short, and go before all.
    """
    claims_of = plan.claims_served()
    place = {path: n for n, job in enumerate(plan.jobs.values()) for path in job.outputs.values()}

    def rank(job: Job) -> tuple[bool, int, int]:
        beside = next(iter(job.outputs.values()))
        if isinstance(job.stage, Measurement):
            beside = job.stage.activations
        return job.stage.worker != "tables", min(claims_of[job.key], default=0), place[beside]

    ordered = sorted(plan.jobs.values(), key=rank)
    return {job.key: len(ordered) - number for number, job in enumerate(ordered)}
