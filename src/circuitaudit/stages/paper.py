"""Writes the figures and LaTeX for a paper from the published tables."""

from pathlib import Path

from circuitaudit.job import Job
from circuitaudit.report.paper import write_paper
from circuitaudit.storage import store
from circuitaudit.storage.tables import SUMMARY, Tables


def run(job: Job) -> None:
    tables = Tables.read(Path(job.inputs["tables"]["scorecard"]).parent, SUMMARY)
    with store.sealed(Path(job.outputs["paper"]), job.key) as partial:
        write_paper(tables, partial)
