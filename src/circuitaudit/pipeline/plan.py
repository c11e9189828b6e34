"""The plan: every job of a study. Cluster jobs read it from a file."""

import json
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError
from circuitaudit.job import Job, paths_in
from circuitaudit.pipeline import paths
from circuitaudit.storage import store

PARTIAL = "-partial"  # ends the key of results that lack a failed claim


@dataclass(frozen=True)
class Plan:
    jobs: dict[str, Job]  # by key, each after those that it needs
    only: str | None
    folder: str  # of the study
    notes: list[str]

    @property
    def published(self) -> dict[str, Job]:
        """By rule."""
        return {job.rule: job for job in self.jobs.values() if job.rule in paths.PUBLISHED}

    def upstream(self, inputs: Any) -> Iterator[Job]:
        """The jobs that these files come from, at any distance, latest first."""
        needed = set(paths_in(inputs))
        for job in reversed(self.jobs.values()):
            if needed.intersection(job.outputs.values()):
                needed.update(paths_in(job.inputs))
                yield job

    def save(self, path: Path) -> None:
        content = vars(self) | {"jobs": [vars(job) for job in self.jobs.values()]}
        with store.atomic(path) as partial:
            partial.write_text(json.dumps(content), encoding="utf-8")

    @classmethod
    def load(cls, path: Path) -> "Plan":
        try:
            content = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError):
            raise AuditError(f"{path} is missing or damaged. Run the study there first.") from None
        return cls(**content | {"jobs": {job["key"]: Job(**job) for job in content["jobs"]}})

    @classmethod
    def current_results(cls, directory: Path) -> Path | None:
        """The folder with the tables of the last run started here, if it published them."""
        if not (directory / paths.PLAN).exists():
            return None
        job = cls.load(directory / paths.PLAN).published["publish"]
        tables = [directory / path for path in job.outputs.values()]
        for key in (job.key, job.key + PARTIAL):
            if all(store.is_sound(table, key) for table in tables):
                return tables[0].parent
        return None
