"""The plan as Snakemake's rules ask for it.

Every cached path holds a digest of all that it depends on, so a file that exists is up to date.
Snakemake's own triggers, which both miss changes and see ones that are none, are kept out of it.
"""

from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from snakemake.io import ancient, directory
from snakemake.ioflags import update

from circuitaudit.pipeline import paths
from circuitaudit.pipeline.order import priorities
from circuitaudit.pipeline.registry import all_stages, log_pattern, output_patterns
from circuitaudit.pipeline.run_control import RunControl
from circuitaudit.pipeline.survey import STALE
from circuitaudit.stages.stage import Job, files_in


class Audit:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow = workflow
        self.run = RunControl(workflow, config)
        self.plan = self.run.plan
        self._published = self.plan.published
        self._priorities = priorities(self.plan)
        self._makers = {
            path: job for job in self.plan.jobs.values() for path in job.outputs.values()
        }

    @property
    def targets(self) -> list[str]:
        return [path for job in self._published.values() for path in job.outputs.values()]

    def reads(self, rule: str, fields: Sequence[str]) -> Callable[[Any], dict[str, list[Any]]]:
        """A rule's inputs: the files in these fields of its stage."""

        def inputs(wildcards: Any) -> dict[str, list[Any]]:
            is_published = rule in paths.PUBLISHED
            job = self._published[rule] if is_published else self.plan.jobs[wildcards.key]
            named = {field: sorted(set(files_in(getattr(job.stage, field)))) for field in fields}
            if unnamed := set(job.inputs).difference(*named.values()):
                raise ValueError(f"rule {rule} does not name the field that holds {min(unnamed)}")
            if job.key in self.run.finished:
                # Rebuilding an input for another job's sake must not redo this one.
                return {
                    field: [ancient(path) for path in files if Path(path).exists()]
                    for field, files in named.items()
                }
            if is_published:  # it may exist and yet be stale, so nothing is ancient
                return named | {"stale": [str(STALE)]}
            return {field: list(map(ancient, files)) for field, files in named.items()}

        return inputs

    def writes(self, rule: str, names: Sequence[str] | None = None) -> dict[str, Any]:
        """A rule's outputs. The names must be those that its stage declares."""
        stage = all_stages()[rule]
        if names is not None and set(names) != set(stage.outputs):
            raise ValueError(f"rule {rule} must name its outputs: {', '.join(stage.outputs)}")
        outputs: dict[str, Any] = {}
        for name, pattern in output_patterns(stage, self.plan.only).items():
            path = pattern if Path(pattern).suffix else directory(pattern)
            # Snakemake would else remove the last results before it has new ones.
            outputs[name] = update(path) if rule == "publish" else path
        return outputs

    def log(self, rule: str) -> str:
        return log_pattern(all_stages()[rule])

    def label(self, wildcards: Any, output: Any) -> str:
        return self._makers[output[0]].label

    def command(self, wildcards: Any, output: Any) -> list[str]:
        assert self.run.workers
        return self.run.workers.command(self._makers[output[0]], self._cores)

    def priority(self, wildcards: Any) -> int:
        return self._priorities.get(wildcards.get("key"), 0)

    def threads(self, wildcards: Any) -> int:
        job = self.plan.jobs[wildcards.key]
        if job.stage.worker != "model" or not self._is_local:
            return job.resources["threads"]
        # The worker uses every core. Claiming one less lets a table job, or the next job, start.
        assert self.run.workers
        return max(1, (self._cores - 1) // self.run.workers.slots(job, self._cores))

    def resource(self, name: str) -> Callable[..., int]:
        """Memory and time double with each retry."""
        growth = 1 if name == "gpu" else 2

        def amount(wildcards: Any, attempt: int) -> int:
            job: Job = self.plan.jobs[wildcards.key]
            return job.resources[name] * growth ** (attempt - 1)

        return amount

    @property
    def _is_local(self) -> bool:
        return bool(self._workflow.is_main_process and self._workflow.local_exec)

    @property
    def _cores(self) -> int:
        """Those that this process may use for jobs of its own."""
        settings = self._workflow.resource_settings
        if self._workflow.is_main_process and not self._is_local:
            return int(settings.local_cores or 1)
        return int(settings.cores or 1)
