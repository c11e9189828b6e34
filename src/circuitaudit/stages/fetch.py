"""Downloads a model's weights, so that compute nodes need no network."""

from pathlib import Path

from circuitaudit.job import Job
from circuitaudit.models.hub import fetch_weights
from circuitaudit.storage import store


def run(job: Job) -> None:
    fetch_weights(job.settings["name"], Path(job.local["model"]))
    store.write_json(Path(job.outputs["receipt"]), job.settings, job.key)
