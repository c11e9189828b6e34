"""Reduces the activation shards to one method's means."""

from pathlib import Path

from safetensors.torch import save_file

from circuitaudit.engine.means import compute_means
from circuitaudit.job import Job
from circuitaudit.storage import store
from circuitaudit.storage.parquet import read_cached
from circuitaudit.tasks.stored import from_table


def run(job: Job) -> None:
    prompts = from_table(read_cached(job.inputs["prompts"]))
    shards = (
        (prompts.rows[start:stop], store.verified(path))
        for (start, stop), path in zip(
            job.settings["shards"], job.inputs["activations"], strict=True
        )
    )
    means = compute_means(prompts, job.settings["method"], shards)
    with store.sealed(Path(job.outputs["means"]), job.key) as partial:
        save_file(means, partial)
