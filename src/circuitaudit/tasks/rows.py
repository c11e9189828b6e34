"""A task as its source gives it, before tokenising."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal

from circuitaudit.study.task import Metric

POSITION_NAME = re.compile(r"[A-Za-z0-9_-]+")

Split = Literal["test", "discovery"]
Text = str | tuple[int, ...]  # text, or token ids that must not be tokenised again
Answer = str | int  # text with its prefix already in front, or a token id


@dataclass(frozen=True)
class Row:
    prompt: Text
    counterfactuals: Mapping[str, Text]  # by name; the first gives the verdicts
    answers: tuple[Answer, ...]
    foils: tuple[Answer, ...]
    template: str = "all"
    split: Split = "test"
    cluster: str | None = None
    character_positions: Mapping[str, int] = field(default_factory=dict)
    token_positions: Mapping[str, int] = field(default_factory=dict)  # counted without BOS
    where: str = ""  # for messages, such as "ioi.csv, line 7"


@dataclass(frozen=True)
class Task:
    rows: tuple[Row, ...]
    bos: bool = False
    metric: Metric = "logit_diff"
    held_out: bool = False  # the scored rows are declared unused in finding the circuit
    foreign_ids: bool = False  # its answers are ids from a file, of some unknown tokenizer
    assumed: tuple[str, ...] = ()  # what the reader took for granted, to show the user
