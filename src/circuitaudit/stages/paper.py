"""Writes the figures and LaTeX for a paper from the published tables."""

from pathlib import Path

from circuitaudit.stages.stage import File, Job, Stage
from circuitaudit.storage.tables import SUMMARY, Tables


class Paper(Stage):
    outputs = {"paper": "paper"}

    tables: list[File]
    published: str  # their job's key, which their paths do not hold

    def run(self, job: Job) -> None:
        from circuitaudit.report.paper import write_paper

        tables = Tables.read(Path(self.tables[0]).parent, SUMMARY)
        with job.writing("paper") as partial:
            write_paper(tables, partial)
