"""Caches every node's value on one shard of prompts, and scores the intact model."""

from pathlib import Path

from safetensors.torch import save_file

from circuitaudit.engine import cache
from circuitaudit.engine.intervention import Side, intact
from circuitaudit.engine.runner import Runner
from circuitaudit.engine.weights import fingerprint, read_weights
from circuitaudit.job import Job
from circuitaudit.stages.measuring import (
    job_backend,
    job_prompts,
    model_folder,
    score_table,
    scores_of,
)
from circuitaudit.storage import store
from circuitaudit.storage.parquet import write_outputs

BASELINES = {"intact": intact(), "counterfactual": intact("counterfactual")}


def run(job: Job) -> None:
    prompts, ids = job_prompts(job), range(*job.settings["rows"])
    rows, batch_tokens = prompts.rows[ids.start : ids.stop], job.local["batch_tokens"]
    sides: list[Side] = ["prompt"] if prompts.is_corpus else ["prompt", "counterfactual"]
    with job_backend(job) as backend:
        tensors = cache.record(backend, rows, sides, batch_tokens)
        runner = Runner(backend, prompts, rows, tensors, batch_tokens=batch_tokens)
        scores = {} if prompts.is_corpus else scores_of(runner, BASELINES)
    with store.sealed(Path(job.outputs["activations"]), job.key) as partial:
        save_file(tensors, partial)
    del backend, runner, tensors
    weights = fingerprint(read_weights(model_folder(job))) if ids.start == 0 else ""
    write_outputs(job, scores=score_table(scores, ids).assign(weights=weights))
