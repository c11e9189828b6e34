"""Caches the value of every part on one shard of prompts, and scores the intact model."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Annotated

from circuitaudit.analysis.scores import Values
from circuitaudit.circuits.bases import Site
from circuitaudit.engine.intervention import Side, intact
from circuitaudit.jobs.files import stored_prompts
from circuitaudit.jobs.measuring import ModelStage, score_table, scores_of
from circuitaudit.jobs.stage import Job, NotInKey
from circuitaudit.tasks.prompts import Prompt, Prompts

if TYPE_CHECKING:
    from torch import Tensor

    from circuitaudit.engine.backend import Backend
    from circuitaudit.engine.runner import Runner

BASELINES = {"intact": intact(), "counterfactual": intact("counterfactual")}


class Activations(ModelStage):
    outputs = {
        "activations": "activations/shards/{key}.safetensors",
        "scores": "measurements/baseline/{key}.parquet",
    }

    rows: tuple[int, int]
    sites: list[Site] = []  # beside those of the heads and MLPs
    is_kept: Annotated[bool, NotInKey] = True  # or else whoever needs the values computes them
    has_replies: Annotated[bool, NotInKey] = False

    def passes(self) -> float:
        return 3

    def run(self, job: Job) -> None:
        from safetensors.torch import save_file

        from circuitaudit.engine.cache import emptied
        from circuitaudit.engine.model.weights import fingerprint, read_weights
        from circuitaudit.engine.runner import Runner
        from circuitaudit.engine.teacher_forcing import stored_replies
        from circuitaudit.jobs.resident import RESIDENT

        RESIDENT.drop_runner()
        backend = RESIDENT.backend(self.model)
        prompts = stored_prompts(self.prompts)
        rows = prompts.rows[slice(*self.rows)]
        tensors = recorded(backend, prompts, rows, self.sites, self.model.batch_tokens)
        runner = Runner(backend, prompts, rows, tensors, batch_tokens=self.model.batch_tokens)
        scores = intact_scores(runner)
        if prompts.generation:
            for name in scores:
                tensors |= stored_replies(BASELINES[name].on, scores[name])
        with job.writing("activations") as partial:
            save_file(tensors if self.is_kept else emptied(tensors), partial)
        del runner, tensors
        is_first = self.rows[0] == 0
        folder, adapter = self.model.checked_folder(), self.model.adapter
        weights = fingerprint(read_weights(folder, adapter, in_passing=True)) if is_first else ""
        job.write_tables(scores=score_table(scores, range(*self.rows)).assign(weights=weights))


def recorded(
    backend: "Backend",
    prompts: Prompts,
    rows: Sequence[Prompt],
    sites: Sequence[Site],
    batch_tokens: int,
) -> dict[str, "Tensor"]:
    """The intact values on `rows`, which are some of `prompts`."""
    from circuitaudit.engine import cache

    sides: list[Side] = ["prompt"] if prompts.is_corpus else ["prompt", "counterfactual"]
    return cache.record(backend, rows, sides, batch_tokens, sites)


def intact_scores(runner: "Runner") -> dict[str, Values]:
    """By the name of the run. One that has no meaning for these prompts is left out."""
    from circuitaudit.engine.outcomes import Correct, OtherSpelling

    prompts = runner.prompts
    if prompts.is_corpus:
        return {}
    scores = scores_of(runner, BASELINES if prompts.has_counterfactuals else {"intact": intact()})
    if prompts.has_foils:
        (scores["correct"],) = runner.measure([intact()], Correct)
    if any(row.other_spelling for row in prompts.rows):
        (scores["other_spelling"],) = runner.measure([intact()], OtherSpelling)
    return scores
