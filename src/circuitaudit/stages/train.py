"""Trains one seed of the toy model."""

from pathlib import Path

from circuitaudit.job import Job
from circuitaudit.models.training import train
from circuitaudit.storage import store


def run(job: Job) -> None:
    with store.sealed(Path(job.outputs["checkpoints"]), job.key) as folder:
        train(job.settings["seed"], folder)
