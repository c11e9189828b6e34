"""From a task's settings, or a corpus file, to tokens."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from circuitaudit.digest import digest
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import Shape
from circuitaudit.models.tokenizer import Tokenizer
from circuitaudit.study import limits
from circuitaudit.study.task import TaskSpec
from circuitaudit.tasks.builtin import generate
from circuitaudit.tasks.encode import EncodedTask, encode_task
from circuitaudit.tasks.files import read_task
from circuitaudit.tasks.prompts import Prompt, Prompts

WINDOW = 128


def load_task(
    spec: TaskSpec | Mapping[str, Any], tokenizer: Tokenizer, shape: Shape, most: int | None = None
) -> EncodedTask:
    """The `file` of `spec` is an absolute path. Each set keeps at most `most` rows."""
    if not isinstance(spec, TaskSpec):
        spec = TaskSpec(**{**spec, "file": spec["file"] and str(spec["file"])})
    if spec.builtin:
        task = generate(spec.builtin, tokenizer, spec.prompts, spec.seed)
        task = replace(task, **spec.model_dump(include={"bos", "metric"}, exclude_none=True))
    else:
        keys = {"bos", "metric", "answer_prefix", "held_out", "columns"}
        task = read_task(Path(spec.file or ""), **spec.model_dump(include=keys))
    encoded = encode_task(
        task, tokenizer, shape, drop_unequal=spec.drop_unequal, trust_token_ids=spec.trust_token_ids
    )
    test = {name: _thinned(prompts, most) for name, prompts in encoded.test.items()}
    return replace(encoded, test=test, discovery=_thinned(encoded.discovery, most))


def load_corpus(path: Path, tokenizer: Tokenizer, shape: Shape, most: int | None = None) -> Prompts:
    """Consecutive windows with no BOS. The last may be short."""
    tokens = tokenizer.ids(limits.read_text(path, limits.CORPUS_BYTES))
    if len(tokens) < 2:
        raise AuditError(f"{path}: a corpus needs at least two tokens of text.")
    size = min(WINDOW, shape.context)
    # A last window of one token would predict nothing.
    windows = [tokens[start : start + size] for start in range(0, len(tokens) - 1, size)]
    rows = tuple(Prompt(window, window, text=tokenizer.text(window)) for window in windows)
    return _thinned(Prompts(rows), most)


def _thinned(prompts: Prompts, most: int | None) -> Prompts:
    """Templates take turns, and the choice of rows does not look at their counterfactuals."""
    rows = prompts.rows
    if most is None or len(rows) <= most:
        return prompts
    shuffled = sorted(range(len(rows)), key=lambda index: digest(rows[index].tokens))
    taken = Counter[str]()
    turns = {}
    for index in shuffled:
        taken[rows[index].template] += 1
        turns[index] = taken[rows[index].template]
    chosen = sorted(shuffled, key=lambda index: turns[index])[:most]
    return replace(prompts, rows=tuple(rows[index] for index in sorted(chosen)))
