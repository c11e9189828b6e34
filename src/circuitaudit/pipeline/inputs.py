"""Resolves the study's tasks and corpora. Each is read once for all claims."""

from dataclasses import dataclass
from pathlib import Path

from circuitaudit.digest import digest
from circuitaudit.errors import AuditError, suggest
from circuitaudit.pipeline.models import Model, Models
from circuitaudit.pipeline.study_folder import StudyFolder
from circuitaudit.study.task import TaskSpec
from circuitaudit.tasks.builtin import BUILTIN_TASKS
from circuitaudit.tasks.encode import EncodedTask
from circuitaudit.tasks.load import load_corpus, load_task
from circuitaudit.tasks.prompts import Prompts
from circuitaudit.tasks.source import PromptSource, table_columns


@dataclass(frozen=True, eq=False)
class PromptSet:
    prompts: Prompts
    content: str  # the digest of all that its stored table holds
    label: str
    source: PromptSource  # how the `prompts` rule makes it again


@dataclass(frozen=True)
class ResolvedTask:
    name: str
    spec: TaskSpec
    encoded: EncodedTask
    test: dict[str, PromptSet]  # by counterfactual
    discovery: PromptSet | None

    @property
    def main(self) -> PromptSet:
        return next(iter(self.test.values()))

    @property
    def breakdown(self) -> dict[str, list[str]]:
        """Each `breakdown` column's values, by the `prompt_id` of `main`."""
        rows = self.main.prompts.rows
        return {column: [row.labels[column] for row in rows] for column in rows[0].labels}


class Inputs:
    def __init__(
        self,
        folder: StudyFolder,
        tasks: dict[str, TaskSpec],
        models: Models,
        most_prompts: int | None = None,
    ) -> None:
        self._most = most_prompts
        self._folder = folder
        self._models = models
        self.tasks = dict(tasks)  # grows by those that claims name directly

    def task(self, name: str, model: Model) -> ResolvedTask:
        if name not in self.tasks:
            if name not in BUILTIN_TASKS and not self._looks_like_a_file(name):
                choices = [*self.tasks, *BUILTIN_TASKS]
                raise AuditError(f"'{name}' is no task, built-in or file. {suggest(name, choices)}")
            self.tasks[name] = (
                TaskSpec(builtin=name) if name in BUILTIN_TASKS else TaskSpec(file=name)
            )
        return self._folder.once(
            ("task", name, *_tokenising(model)), lambda: self._task(name, model)
        )

    def _task(self, name: str, model: Model) -> ResolvedTask:
        spec = self.tasks[name]
        located = spec.model_copy(update={"file": spec.file and str(self._folder.path(spec.file))})
        encoded = load_task(located, self._models.tokenizer(model), model.shape, self._most)
        self._folder.record(spec.file)

        def prompt_set(prompts: Prompts, label: str, counterfactual: str | None) -> PromptSet:
            source = PromptSource(
                tokenizer=model.folder,
                shape=model.shape,
                most=self._most,
                task=located,
                counterfactual=counterfactual,
            )
            return self._prompt_set(prompts, label, source, model)

        test = {
            which: prompt_set(
                prompts, name if prompts is encoded.main else f"{name} ({which})", which
            )
            for which, prompts in encoded.test.items()
        }
        discovery = prompt_set(encoded.discovery, f"{name} (discovery)", None)
        return ResolvedTask(
            name, spec, encoded, test, discovery if encoded.discovery.rows else None
        )

    def corpus(self, file: str, model: Model) -> PromptSet:
        def read() -> PromptSet:
            path = self._folder.path(file)
            prompts = load_corpus(path, self._models.tokenizer(model), model.shape, self._most)
            self._folder.record(file)
            source = PromptSource(
                tokenizer=model.folder, shape=model.shape, most=self._most, corpus=path
            )
            return self._prompt_set(prompts, path.stem, source, model)

        return self._folder.once(("corpus", file, *_tokenising(model)), read)

    def _prompt_set(
        self, prompts: Prompts, label: str, source: PromptSource, model: Model
    ) -> PromptSet:
        columns = table_columns(prompts, self._models.tokenizer(model))
        return PromptSet(prompts, digest(columns), label, source)

    def _looks_like_a_file(self, name: str) -> bool:
        return bool(Path(name).suffix) or self._folder.path(name).exists()


def _tokenising(model: Model) -> tuple[object, ...]:
    return model.tokenizer_digest, model.shape.context, model.shape.vocabulary
