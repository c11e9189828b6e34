"""The order in which jobs start, and which of them share an allocation on a cluster."""

from collections import defaultdict
from collections.abc import Hashable
from dataclasses import dataclass

from circuitaudit.jobs.measuring import ModelStage
from circuitaudit.jobs.stage import Job
from circuitaudit.plan.plan import Plan
from circuitaudit.stages.prepare.activations import Activations
from circuitaudit.stages.prepare.means import Means

SMALL_JOB_MILLISECONDS = 120_000  # on one core, or on its GPU
MOST_JOBS = 40


def priorities(plan: Plan) -> dict[str, int]:
    """By key, the higher the sooner.

    The first claim finishes first. Table jobs are short, and go before all. The worker keeps one
    shard's intact run, so a set of prompts has its shards and its means made first, and then all
    the jobs on one shard run one after another. `verify` leads its shard: a fault shows early, and
    the worker ends with the fast backend loaded.
    """
    claims_of = plan.claims_served()
    place = {key: number for number, key in enumerate(plan.jobs)}
    first_places: dict[tuple[str, str], int] = {}  # by model and prompts
    shards: dict[str, tuple[int, int]] = {}  # by file: its first shard's place, and its own
    for key, job in plan.jobs.items():
        if isinstance(job.stage, Activations):
            prompts = (job.stage.model.identity, job.stage.prompts)
            first = first_places.setdefault(prompts, place[key])
            shards[job.outputs["activations"]] = first, place[key]

    def rank(job: Job) -> tuple[int, ...]:
        used = [shards[path] for path in (*job.inputs, *job.outputs.values()) if path in shards]
        prompts, shard = min(used, default=(place[job.key], 0))
        first_claim = min(claims_of[job.key], default=0)
        is_later = not isinstance(job.stage, Activations | Means)
        is_slow = job.stage.worker != "tables"
        return is_slow, first_claim, prompts, is_later, shard, job.rule != "verify"

    ordered = sorted(plan.jobs.values(), key=rank)
    return {job.key: len(ordered) - number for number, job in enumerate(ordered)}


@dataclass(frozen=True)
class Allocation:
    name: str
    threads: int
    gpus: int
    keys: tuple[str, ...]


def allocations(plan: Plan) -> dict[str, Allocation]:
    """By key, for the jobs that share one.

    A failure costs all the jobs of an allocation, so they must serve the same claims. No job may
    wait for one outside that waits for the allocation, so they must be of the same round: a job
    is a round later than any input from outside its team.
    """
    claims_of = plan.claims_served()
    maker = {path: job for job in plan.jobs.values() for path in job.outputs.values()}
    model_of: dict[str, Hashable] = {}
    team_of: dict[str, Hashable] = {}
    round_of: dict[str, int] = {}
    members = defaultdict[Hashable, list[Job]](list)
    for key, job in plan.jobs.items():
        earlier = [maker[path].key for path in job.inputs]
        if isinstance(job.stage, ModelStage):
            model_of[key] = job.stage.model.identity
        elif job.stage.worker == "model":  # it reads a model's activations
            model_of[key] = next((model_of[k] for k in earlier if k in model_of), None)
        is_small = job.resources.get("milliseconds", 0) <= SMALL_JOB_MILLISECONDS
        team = (model_of[key], claims_of[key]) if key in model_of and is_small else key
        team_of[key] = team
        round_of[key] = max((round_of[k] + (team_of[k] != team) for k in earlier), default=0)
        members[team, round_of[key]].append(job)

    shared: dict[str, Allocation] = {}
    for jobs in members.values():
        for start in range(0, len(jobs), MOST_JOBS):
            together = jobs[start : start + MOST_JOBS]
            if len(together) > 1:
                threads = max(job.resources["threads"] for job in together)
                gpus = max(job.resources["gpu"] for job in together)
                keys = tuple(job.key for job in together)
                allocation = Allocation(f"small_jobs_{keys[0]}", threads, gpus, keys)
                shared |= {job.key: allocation for job in together}
    return shared
