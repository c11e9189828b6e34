"""The plan as Snakemake's rules ask for it.

Every cached path holds a digest of all that it depends on, so a file that exists is up to date.
Snakemake's own triggers, which both miss changes and see ones that are none, are kept out of it.
"""

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import psutil
from snakemake.io import ancient, directory

from circuitaudit.errors import AuditError
from circuitaudit.job import Job, paths_in
from circuitaudit.locations import DEFAULT_STUDY
from circuitaudit.models.folder import weight_files
from circuitaudit.pipeline import launch, paths
from circuitaudit.pipeline.build import build_plan, resolve
from circuitaudit.pipeline.execute import explain
from circuitaudit.pipeline.models import FileDigests
from circuitaudit.pipeline.plan import Plan
from circuitaudit.storage import store
from circuitaudit.study.file import load_study

STALE = paths.RESULTS / store.SEALS / "stale"
FOLDER_OUTPUTS = ("checkpoints", "paper")
DEFAULT_RATE_LIMIT = (100, 1)  # Snakemake's: jobs, and seconds


class Audit:
    def __init__(self, workflow: Any, config: Mapping[str, Any]) -> None:
        self._workflow, self._finished = workflow, set[str]()
        with _plain_errors():
            # A cluster job parses the Snakefile again, perhaps with no network.
            self.plan = self._plan(config) if workflow.is_main_process else Plan.load(paths.PLAN)
            if workflow.is_main_process:
                self._survey()
                # `onstart` saves it otherwise; a module, or a run with no job, never gets there.
                is_done = {job.key for job in self.plan.published.values()} <= self._finished
                if is_done or not workflow.modifier.is_main_snakefile():
                    self.plan.save(paths.PLAN)
        self._published = self.plan.published

    def _plan(self, config: Mapping[str, Any]) -> Plan:
        """Study files are read anew: Snakemake has lost repeated keys, and how 10.10 was typed."""
        workflow, files, overrides = self._workflow, [], dict(config)
        if workflow.modifier.is_main_snakefile():
            files = list(map(Path, workflow.overwrite_configfiles))
            overrides = dict(workflow.config_settings.config or {})
        elif workflow.modifier.path_modifier.replace_prefix(str(STALE)) != str(STALE):
            raise AuditError("the circuitaudit module writes to results/. Remove its `prefix`.")
        if "study" in overrides:
            files = [Path(str(overrides.pop("study")))]
        folder = None
        if request := launch.read_request():
            files = [*map(Path, request["files"]), *files]
            overrides, folder = request["study"] | overrides, Path(request["folder"])
        if not files and "claims" not in overrides:
            files = [DEFAULT_STUDY]
        digests = FileDigests(paths.DIGESTS)
        plan = build_plan(resolve(load_study(files, overrides, folder), digests), Path.cwd())
        digests.save()
        for note in plan.notes:
            print(f"Note: {note}", file=sys.stderr)
        return plan

    def _survey(self) -> None:
        """Finds the finished jobs, removes damaged files, and marks stale published ones."""
        for job in self.plan.jobs.values():
            present = [path for path in map(Path, job.outputs.values()) if path.exists()]
            unsound = [path for path in present if not store.is_sound(path, job.key)]
            if job.rule == "fetch" and not weight_files(Path(job.local["model"])):
                unsound = present
            if len(present) == len(job.outputs) and not unsound:
                self._finished.add(job.key)
            elif job.rule in paths.PUBLISHED:
                _mark_stale(present)
            else:
                for path in unsound:
                    print(f"{path} is damaged, and is rebuilt if needed.", file=sys.stderr)
                    store.remove(path)

    @property
    def targets(self) -> list[str]:
        return [path for job in self._published.values() for path in job.outputs.values()]

    def outputs(self, rule: str) -> dict[str, Any]:
        patterns = paths.outputs(rule, self.plan.only).items()
        return {
            name: directory(path) if name in FOLDER_OUTPUTS else path for name, path in patterns
        }

    def log(self, rule: str) -> str:
        return paths.log(rule)

    def inputs(self, rule: str) -> Callable[[Any], list[Any]]:
        def inputs(wildcards: Any) -> list[Any]:
            job = self._job(rule, wildcards)
            needed = list(dict.fromkeys(paths_in(job.inputs)))
            if job.key in self._finished:
                # Rebuilding an input for another job's sake must not redo this one.
                return [ancient(path) for path in needed if Path(path).exists()]
            if rule in paths.PUBLISHED:  # it may exist and yet be stale, so nothing is ancient
                return [*needed, str(STALE)]
            return list(map(ancient, needed))

        return inputs

    def params(self, rule: str) -> dict[str, Callable[[Any], str]]:
        return {
            "label": lambda wildcards: self._job(rule, wildcards).label,
            "job": lambda wildcards: json.dumps(vars(self._job(rule, wildcards))),
        }

    def threads(self, wildcards: Any) -> int:
        return self.plan.jobs[wildcards.key].resources["threads"]

    @property
    def resources(self) -> dict[str, Callable[..., int]]:
        """Memory and time double with each retry."""

        def resource(name: str, growth: int) -> Callable[..., int]:
            def amount(wildcards: Any, attempt: int) -> int:
                return self.plan.jobs[wildcards.key].resources[name] * growth ** (attempt - 1)

            return amount

        return {
            name: resource(name, 1 if name == "gpu" else 2) for name in ("mem_mb", "runtime", "gpu")
        }

    def _job(self, rule: str, wildcards: Any) -> Job:
        return self._published[rule] if rule in paths.PUBLISHED else self.plan.jobs[wildcards.key]

    def on_start(self) -> None:
        with _plain_errors():
            self._lock = launch.lock(Path.cwd())  # held until this process ends
            self.plan.save(paths.PLAN)
        _lift_default_rate_limit(self._workflow.scheduler)
        if self._workflow.local_exec and "mem_mb" not in self._workflow.global_resources:
            # Each job holds its own copy of the model, so many cores could fill the memory.
            largest = max(job.resources["mem_mb"] for job in self.plan.jobs.values())
            largest <<= self._workflow.execution_settings.retries
            available = psutil.virtual_memory().available // 1024**2
            self._workflow.register_resource("mem_mb", max(available, largest))

    def on_success(self) -> None:
        from circuitaudit.report.terminal import print_results

        if not launch.read_request() and all(Path(path).exists() for path in self.targets):
            print_results(paths.CE_DELTA if self.plan.only else paths.RESULTS)

    def on_error(self) -> None:
        from circuitaudit.pipeline.salvage import salvage

        with _plain_errors():
            launch.tell(AuditError(*salvage(self.plan)))


def _lift_default_rate_limit(scheduler: Any) -> None:
    """Under a limit, each finished job leaves a timer that reruns the scheduler every second.

    After 200 jobs that takes most of a core, and no flag removes the limit. A user's own stays.
    """
    limit = scheduler.job_rate_limiter
    if limit and (limit.max_jobs, limit.timespan) == DEFAULT_RATE_LIMIT:
        scheduler.job_rate_limiter = None


def _mark_stale(outputs: list[Path]) -> None:
    """Makes STALE, an input of the published files, newer than they are and unlike before."""
    now = time.time()
    with store.atomic(STALE) as partial:
        partial.write_text(str(now), encoding="utf-8")
    for path in outputs:
        if path.stat().st_mtime > now - 1:
            os.utime(path, (now - 2, now - 2))


@contextmanager
def _plain_errors() -> Iterator[None]:
    """Snakemake would put a traceback around any exception, SystemExit too."""
    try:
        yield
    except (AuditError, OSError) as error:
        launch.tell(error if isinstance(error, AuditError) else AuditError(explain(error)))
        os._exit(launch.BAD_INPUT)
