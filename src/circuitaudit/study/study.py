"""The top-level keys of a study. config/README.md explains every key."""

from typing import Annotated, Literal

from pydantic import Field

from circuitaudit.study import limits
from circuitaudit.study.bases import DictionarySpec, DirectionSpec
from circuitaudit.study.claim import Claim
from circuitaudit.study.model import Engine
from circuitaudit.study.section import Count, Section
from circuitaudit.study.task import TaskSpec
from circuitaudit.study.thresholds import Thresholds


class Study(Section):
    claims: Annotated[dict[str, Claim], Field(min_length=1, max_length=limits.CLAIMS)]
    tasks: dict[str, TaskSpec] = {}
    dictionaries: dict[str, DictionarySpec] = {}
    directions: dict[str, DirectionSpec] = {}
    thresholds: Thresholds = Thresholds()
    seed: Count = 0
    bootstrap: Annotated[Count, Field(ge=20, le=limits.BOOTSTRAP)] = 2000
    engine: Engine = Engine()
    only: Literal["ce_delta"] | None = None
    scored_on: Literal["test", "discovery"] = "test"
    quick: bool = False  # fewer prompts and draws, for trying things
