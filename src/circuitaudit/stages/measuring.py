"""What the stages that load a model share."""

import logging
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from torch import Tensor

from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.stored import stored_circuit
from circuitaudit.engine.backend import Backend
from circuitaudit.engine.device import claim_device
from circuitaudit.engine.intervention import Intervention
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.readers import Values
from circuitaudit.engine.runner import Runner
from circuitaudit.errors import AuditError
from circuitaudit.job import Job
from circuitaudit.models.folder import weight_stamps
from circuitaudit.models.shape import Shape
from circuitaudit.storage import store
from circuitaudit.storage.parquet import read_cached, write_outputs
from circuitaudit.tasks.prompts import Prompts
from circuitaudit.tasks.stored import from_table

Settings = Mapping[str, Any]
Planner = Callable[[Circuit, Settings, Shape], dict[str, Intervention]]
PROGRESS_SECONDS = 10


def job_prompts(job: Job) -> Prompts:
    return from_table(read_cached(job.inputs["prompts"]))


def job_circuit(job: Job) -> Circuit:
    return stored_circuit(job.inputs["circuit"])


def job_means(job: Job) -> dict[str, Path | Mapping[str, Tensor]]:
    path = job.inputs.get("means")
    return {job.settings["method"]: store.verified(path)} if path else {}


def model_folder(job: Job, role: str = "model") -> Path:
    if job.inputs.get(role):
        store.verified(job.inputs[role])
    folder = Path(job.local[role])
    if role == "model" and job.local["stamps"] not in (None, weight_stamps(folder)):
        raise AuditError(
            f"the weights in {folder} changed during the run. Run the same command again."
        )
    return folder


@contextmanager
def job_backend(job: Job) -> Iterator[Backend]:
    with claim_device(job.local["device"]) as device:
        print(f"{job.settings['backend']} on {device} in {job.settings['dtype']}", flush=True)
        folder = model_folder(job)
        yield load_backend(job.settings["backend"], folder, device, job.settings["dtype"])


@contextmanager
def job_runner(job: Job) -> Iterator[Runner]:
    prompts = job_prompts(job)
    with job_backend(job) as backend:
        yield Runner(
            backend,
            prompts,
            prompts.rows[slice(*job.settings["rows"])],
            store.verified(job.inputs["activations"]),
            job_means(job),
            job.settings.get("seed", 0),
            job.local["batch_tokens"],
            _progress(job.label),
        )


def measure_scores(job: Job, planner: Planner) -> None:
    with job_runner(job) as runner:
        planned = planner(job_circuit(job), job.settings, runner.backend.shape)
        write_scores(job, scores_of(runner, planned))


def scores_of(runner: Runner, planned: Mapping[str, Intervention]) -> dict[str, Values]:
    return dict(zip(planned, runner.measure(list(planned.values())), strict=True))


def score_table(scores: Mapping[str, Values], prompt_ids: Sequence[int]) -> pd.DataFrame:
    values = np.concatenate([np.zeros(0), *scores.values()])
    return pd.DataFrame(
        {
            "run": pd.array(np.repeat(list(scores), len(prompt_ids)), dtype="str"),
            "prompt_id": np.tile(prompt_ids, len(scores)),
            "score": np.where(np.isfinite(values), values, np.nan),
        }
    )


def write_scores(job: Job, scores: Mapping[str, Values]) -> None:
    write_outputs(job, scores=score_table(scores, range(*job.settings["rows"])))


def _progress(label: str) -> Callable[[float], None]:
    shown = time.monotonic()

    def show(share: float) -> None:
        nonlocal shown
        if time.monotonic() - shown >= PROGRESS_SECONDS:
            shown = time.monotonic()
            logging.getLogger(__name__).info("  %s: %.0f%%", label, 100 * share)

    return show
