"""The files that stages hand to one another: circuits, and the scores on a set of prompts."""

import json
from collections.abc import Mapping, Sequence
from functools import lru_cache
from math import log
from pathlib import Path
from typing import Any

import pandas as pd
from safetensors import safe_open

from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scope import SPELLING_FACTOR
from circuitaudit.analysis.scores import Scores, read_scores
from circuitaudit.circuits.parts import Circuit
from circuitaudit.errors import AuditError
from circuitaudit.jobs.stage import File, Job, Record
from circuitaudit.storage import store
from circuitaudit.storage.parquet import read_cached, read_table
from circuitaudit.study.user_code import UserFunction
from circuitaudit.tasks.prompts import Generation, Prompt, Prompts


class SampleFiles(Record):
    prompts: File
    baseline: list[File]
    runs: dict[str, list[File]]  # score tables, by method
    restore: list[File] = []
    keeps_correct: bool = False
    guesses_prefix: bool = False  # whether its answers' spelling is a default, not the user's word

    def read(self, draws: int = 0) -> Sample:
        """With the first `draws` random circuits."""
        baseline = read_scores([*self.baseline, *self.restore])
        runs = {method: read_cached(paths) for method, paths in self.runs.items()}
        return Sample.of(read_cached(self.prompts), baseline, runs, draws, self.keeps_correct)

    def check_spelling(self, task: str) -> None:
        if self.guesses_prefix:
            check_spelling(read_cached(self.prompts), read_scores(self.baseline), task)


def check_spelling(prompts: pd.DataFrame, baseline: Scores, task: str) -> None:
    """Stops a claim whose numbers would be of an answer that the model does not give."""
    if "other_spelling" not in baseline:
        return
    misspelt = baseline["other_spelling"] > log(SPELLING_FACTOR)
    if 2 * misspelt.sum() <= len(misspelt):
        return
    row = prompts[misspelt].iloc[0]
    has_space = row["pieces"][len(row["tokens"])].startswith(" ")
    scored, other = ('" "', '""') if has_space else ('""', '" "')
    raise AuditError(
        f"on {misspelt.sum()} of the {len(misspelt)} prompts of {task}, the model finds the "
        f"answer {SPELLING_FACTOR} times likelier {'without' if has_space else 'with'} a "
        f"leading space. Set `answer_prefix: {other}` on that task"
        f"{', and end no prompt in a space' if has_space else ''}. To score it as it is, set "
        f"`answer_prefix: {scored}`."
    )


def write_circuit(job: Job, circuit: Circuit, matches: Sequence[Mapping[str, Any]] = ()) -> None:
    job.write_json("circuit", circuit.to_json() | {"matches": matches})


def stored_circuit(path: str) -> Circuit:
    return Circuit.from_json(store.read_json(Path(path)))


def stored_matches(path: str) -> list[dict[str, Any]]:
    return store.read_json(Path(path))["matches"]


def from_table(table: pd.DataFrame) -> Prompts:
    first = table.iloc[0]
    function = UserFunction(first["metric"], first["function"]) if "function" in table else None
    rows = tuple(
        Prompt(
            tuple(row["tokens"].tolist()),
            tuple(row["counterfactual"].tolist()),
            tuple(tuple(member.tolist()) for member in row["answer"]),
            tuple(tuple(member.tolist()) for member in row["foil"]),
            row["template"],
            row["cluster"] or None,
            dict(zip(row["position_names"], row["position_indices"].tolist(), strict=True)),
            row["prompt"],
            tuple(row["other_spelling"].tolist()),
            cells=json.loads(row["cells"]) if function else {},
            function=function,
            spans={name: tuple(at) for name, at in json.loads(row.get("spans", "{}")).items()},
        )
        for row in table.to_dict("records")
    )
    generation = None
    if "generation" in table:
        settings = json.loads(first["generation"])
        generation = Generation(**settings | {"stop": tuple(settings["stop"])})
    others = tuple(tuple(tokens.tolist()) for tokens in first.get("others", ()))
    return Prompts(rows, first["metric"], bool(first["has_counterfactual"]), generation, others)


def stored_means(method: str, path: str | None) -> dict[str, Path]:
    return {method: store.verified(path)} if path else {}


def stored_prompts(path: str) -> Prompts:
    return _parsed_prompts(store.verified(path).absolute())


@lru_cache(maxsize=4)
def _parsed_prompts(path: Path) -> Prompts:
    """Once for all the jobs of all shards, or the time would grow with the square of the rows."""
    return from_table(read_table(path)[0])


def is_emptied(shard: Path) -> bool:
    """Whether a shard of activations was past `engine.cache_gb`, and so its tables have no rows."""
    with safe_open(shard, "np") as file:
        return any(not file.get_slice(name).get_shape()[0] for name in list(file.keys()))
