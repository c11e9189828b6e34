"""The set of jobs. Two claims that need the same job get the same key, and so share it."""

from collections.abc import Mapping
from typing import Any

from circuitaudit.digest import digest
from circuitaudit.job import Job
from circuitaudit.pipeline import paths
from circuitaudit.pipeline.code import code_digest
from circuitaudit.pipeline.resources import TABLE_JOB


class Graph:
    def __init__(self, only: str | None) -> None:
        self.jobs: dict[str, Job] = {}
        self._only = only

    def add(
        self,
        rule: str,
        label: str,
        inputs: dict[str, Any],
        settings: dict[str, Any],
        local: dict[str, Any] | None = None,
        resources: Mapping[str, int] = TABLE_JOB,
        key: str | None = None,
    ) -> Job:
        key = key or self.key(rule, inputs, settings)
        if key not in self.jobs:
            wildcards = {"key": key, "method": settings.get("method")}
            outputs = paths.outputs(rule, self._only)
            self.jobs[key] = Job(
                rule,
                key,
                f"{rule}: {label}" if label else rule,
                code_digest(rule),
                inputs,
                {name: path.format(**wildcards) for name, path in outputs.items()},
                paths.log(rule).format(**wildcards),
                settings,
                local or {},
                dict(resources),
            )
        return self.jobs[key]

    @staticmethod
    def key(rule: str, inputs: dict[str, Any], settings: dict[str, Any]) -> str:
        """The inputs' paths hold their jobs' keys, so a change reaches all that depends on it."""
        return digest(rule, inputs, settings, code_digest(rule))
