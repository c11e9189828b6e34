"""The order in which ready jobs start."""

from circuitaudit.pipeline.plan import Plan
from circuitaudit.stages.activations import Activations
from circuitaudit.stages.stage import Job


def priorities(plan: Plan) -> dict[str, int]:
    """By key, the higher the sooner.

    The first claim finishes first. Within a claim, the jobs on one shard run one after another,
    since the worker keeps the intact run of one shard. Table jobs are short, and go before all.
    """
    claims_of = plan.claims_served()
    place = {key: number for number, key in enumerate(plan.jobs)}
    shards = {
        job.outputs["activations"]: place[key]
        for key, job in plan.jobs.items()
        if isinstance(job.stage, Activations)
    }

    def rank(job: Job) -> tuple[bool, int, int]:
        shard = min((shards[path] for path in job.inputs if path in shards), default=place[job.key])
        return job.stage.worker != "tables", min(claims_of[job.key], default=0), shard

    ordered = sorted(plan.jobs.values(), key=rank)
    return {job.key: len(ordered) - number for number, job in enumerate(ordered)}
