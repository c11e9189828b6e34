"""Writes report.html from the published tables."""

from pathlib import Path

from circuitaudit.job import Job
from circuitaudit.report.html import report_html
from circuitaudit.storage import store
from circuitaudit.storage.tables import Tables


def run(job: Job) -> None:
    tables = Tables.read(Path(job.inputs["tables"]["scorecard"]).parent)
    with store.sealed(Path(job.outputs["report"]), job.key) as partial:
        partial.write_bytes(report_html(tables).encode())
