"""From a task's settings, or a corpus file, to tokens."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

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
    spec: TaskSpec | Mapping[str, Any], tokenizer: Tokenizer, shape: Shape
) -> EncodedTask:
    """The `file` of `spec` is an absolute path."""
    if not isinstance(spec, TaskSpec):
        spec = TaskSpec(**{**spec, "file": spec["file"] and str(spec["file"])})
    if spec.builtin:
        task = generate(spec.builtin, tokenizer, spec.prompts, spec.seed)
        task = replace(task, **spec.model_dump(include={"bos", "metric"}, exclude_none=True))
    else:
        keys = {"bos", "metric", "answer_prefix", "held_out", "columns"}
        task = read_task(Path(spec.file or ""), **spec.model_dump(include=keys))
    return encode_task(
        task, tokenizer, shape, drop_unequal=spec.drop_unequal, trust_token_ids=spec.trust_token_ids
    )


def load_corpus(path: Path, tokenizer: Tokenizer, shape: Shape) -> Prompts:
    """Consecutive windows with no BOS. The last may be short."""
    tokens = tokenizer.ids(limits.read_text(path, limits.CORPUS_BYTES))
    if len(tokens) < 2:
        raise AuditError(f"{path}: a corpus needs at least two tokens of text.")
    size = min(WINDOW, shape.context)
    # A last window of one token would predict nothing.
    windows = [tokens[start : start + size] for start in range(0, len(tokens) - 1, size)]
    return Prompts(tuple(Prompt(window, window, text=tokenizer.text(window)) for window in windows))
