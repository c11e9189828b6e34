"""Threads, memory and time for a job, from the sizes of its model and its work."""

from math import ceil

from circuitaudit.models.shape import Shape
from circuitaudit.study.model import Engine

MB = 1024**2
TABLE_JOB = {"threads": 1, "mem_mb": 1000, "runtime": 30, "gpu": 0}
TABLE_JOB_MILLISECONDS = 300
TRAINING_JOB = TABLE_JOB | {"milliseconds": 15_000}
# One core's speed, for sharing out cores, and a much slower one, for time limits.
FLOPS, SLOW_FLOPS = 150e9, 15e9
LIBRARY_SLOWDOWN = 3
START_UP_SECONDS = 10  # less work than this gains nothing from threads
MOST_THREADS = 16
INTACT_COPIES = 16  # float32 vectors that a batch holds per token and layer


def cache_bytes_per_token(shape: Shape, dtype: str) -> int:
    """For a prompt and its counterfactual together."""
    values = shape.layers * (shape.heads * shape.head_width + shape.width)
    return 2 * (values * _size(dtype) + 4 * shape.width)


def model_job(
    shape: Shape, engine: Engine, backend: str, tokens: int, runs: float
) -> dict[str, int]:
    is_library = backend != "incremental"
    flops = 2 * shape.layer_weights * tokens * runs * (LIBRARY_SLOWDOWN if is_library else 1)
    seconds = flops / FLOPS
    threads = 1 if seconds < START_UP_SECONDS else min(MOST_THREADS, ceil(seconds / 3))
    # The file's weights and a packed copy; a library holds full logits as well.
    weights = shape.weights * (4 + _size(engine.dtype))
    per_token = INTACT_COPIES * shape.layers * shape.width + 2 * is_library * shape.vocabulary
    batch = 4 * per_token * min(tokens, engine.batch_tokens)
    memory = weights + batch + tokens * cache_bytes_per_token(shape, engine.dtype)
    return {
        "threads": threads,
        "mem_mb": 1000 + ceil(memory / MB),
        "runtime": 10 + ceil((flops / SLOW_FLOPS / threads + weights / (50 * MB)) / 60),
        "gpu": int(engine.device.startswith("cuda")),
        "token_runs": ceil(tokens * runs),
        "milliseconds": TABLE_JOB_MILLISECONDS + ceil(1000 * seconds),  # for the progress bar
    }


def means_job(shape: Shape, dtype: str, shard_tokens: int, slots: int) -> dict[str, int]:
    held = shard_tokens * cache_bytes_per_token(shape, dtype)
    sums = 2 * slots * cache_bytes_per_token(shape, "float32")
    return TABLE_JOB | {"mem_mb": 1000 + ceil((held + sums) / MB)}


def _size(dtype: str) -> int:
    return 4 if dtype == "float32" else 2
