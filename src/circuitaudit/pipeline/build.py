"""From a study to its plan."""

from dataclasses import dataclass
from pathlib import Path

from circuitaudit.errors import AuditError, Problems
from circuitaudit.pipeline import remarks
from circuitaudit.pipeline.claim_jobs import ClaimJobs
from circuitaudit.pipeline.claims import ClaimResolver, ResolvedClaim, Subject
from circuitaudit.pipeline.dataset import Dataset
from circuitaudit.pipeline.draws import DrawRanges
from circuitaudit.pipeline.given_circuits import GivenCircuits
from circuitaudit.pipeline.graph import Graph
from circuitaudit.pipeline.inputs import Inputs, PromptSet
from circuitaudit.pipeline.models import FileDigests, Model, Models
from circuitaudit.pipeline.plan import Plan
from circuitaudit.pipeline.study_folder import StudyFolder
from circuitaudit.study.file import StudyFile
from circuitaudit.study.study import Study


@dataclass(frozen=True)
class ResolvedStudy:
    study: Study  # with defaults filled in, models pinned and every task named
    folder: Path
    claims: list[ResolvedClaim]
    files: dict[str, str]
    models: Models


def resolve(source: StudyFile, digests: FileDigests | None) -> ResolvedStudy:
    """Finds every fault that can be found without running a model."""
    models, problems, claims = Models(source.folder, digests), Problems(), []
    folder = StudyFolder(source.folder)
    inputs = Inputs(folder, source.study.tasks, models)
    resolver = ClaimResolver(models, inputs, GivenCircuits(folder), source.study.engine.backend)
    seen: set[str] = set()
    for name, spec in source.study.claims.items():
        try:
            claims.append(resolver.resolve(name, spec))
        except AuditError as error:
            # Claims that share a file or a model share its faults, which are told once.
            for problem in (problem for problem in error.problems if problem not in seen):
                seen.add(problem)
                problems.add(source.label, f"claims.{name}.{problem}")
    problems.raise_any()
    used = {
        task.name
        for claim in claims
        for task in (claim.subject.task, *claim.contrasts, *(task for _, task in claim.controls))
    }
    filled = {
        "claims": {claim.name: claim.spec for claim in claims},
        "tasks": {name: spec for name, spec in inputs.tasks.items() if name in used},
    }
    return ResolvedStudy(
        source.study.model_copy(update=filled), source.folder, claims, folder.files, models
    )


def build_plan(resolved: ResolvedStudy, directory: Path) -> Plan:
    """`directory` is where the workflow runs."""
    study, graph = resolved.study, Graph(resolved.study.only)
    known: dict[tuple[Model, str, PromptSet], Dataset] = {}

    def datasets(subject: Subject, prompts: PromptSet) -> Dataset:
        if (key := (subject.model, subject.backend, prompts)) not in known:
            known[key] = Dataset(graph, study, subject.model, subject.backend, prompts)
        return known[key]

    ranges = DrawRanges(directory, study.engine.shard_draws)
    tables = {
        c.name: ClaimJobs(graph, study, datasets, ranges, c).tables() for c in resolved.claims
    }
    models = {str(model): model for dataset in known.values() for model in dataset.described}
    local = {"models": list(models.values())}
    settings = {"study": study.model_dump(mode="json"), "inputs": resolved.files}
    publish = graph.add("publish", "", {"claims": tables}, settings, local)
    for rule in () if study.only else ("report", "paper"):
        graph.add(rule, "", {"tables": publish.outputs}, {"published": publish.key}, local)
    notes = [note for claim in resolved.claims for note in remarks.notes(claim, study.engine)]
    return Plan(graph.jobs, study.only, str(resolved.folder), list(dict.fromkeys(notes)))
