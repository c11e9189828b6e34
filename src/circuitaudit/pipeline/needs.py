"""What a whole plan needs of a machine, from an empty cache."""

from dataclasses import dataclass

from circuitaudit.pipeline.plan import Plan
from circuitaudit.pipeline.resources import MB, TABLE_JOB_MILLISECONDS
from circuitaudit.wording import counted, size

OTHER_PROCESSES = 400 * MB  # the command, Snakemake and the worker for tables
# Larger jobs share all cores, but the speed of two is the most that has been measured.
CORES = 2


@dataclass(frozen=True)
class Needs:
    """Sizes are in bytes."""

    ram: int
    gpu_memory: int  # 0 if the study keeps to the CPU
    download: int
    cache: int
    seconds: float
    token_runs: int

    def sentences(self) -> list[str]:
        gpu = f", and {size(self.gpu_memory)} on the GPU if it uses one" if self.gpu_memory else ""
        download = f"{size(self.download)} of weights from the hub, and " if self.download else ""
        return [
            f"Memory: up to {size(self.ram)} of RAM{gpu}.",
            f"Disk: {download}{size(self.cache)} of cached activations.",
            f"Time: roughly {_duration(self.seconds)} on {CORES} cores with no GPU, for "
            f"{self.token_runs:,} tokens through a model.",
        ]


def needs_of(plan: Plan) -> Needs:
    """Model jobs take turns in one worker, so the largest sets the memory."""

    def each(resource: str, default: int = 0) -> list[int]:
        return [job.resources.get(resource, default) for job in plan.jobs.values()]

    return Needs(
        ram=max(each("mem_mb")) * MB + OTHER_PROCESSES,
        gpu_memory=max(each("gpu_mb")) * MB,
        download=sum(each("download")),
        cache=sum(each("cache")),
        seconds=sum(each("milliseconds", TABLE_JOB_MILLISECONDS)) / 1000,
        token_runs=sum(each("token_runs")),
    )


def _duration(seconds: float) -> str:
    minutes = max(1, round(seconds / 60))
    return counted(minutes, "minute") if minutes < 120 else counted(round(minutes / 60), "hour")
