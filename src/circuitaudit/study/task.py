"""The keys of a task."""

from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from circuitaudit.study import limits
from circuitaudit.study.section import Count, Positive, Section

Metric = Literal["logit_diff", "prob_diff", "answer_prob", "accuracy"]


class TaskSpec(Section):
    file: str | None = None
    builtin: str | None = None
    prompts: Annotated[Positive, Field(le=limits.PROMPT_ROWS)] | None = None
    seed: Count = 0
    bos: bool | None = None
    metric: Metric | None = None
    answer_prefix: str | None = None
    held_out: bool = False
    columns: dict[str, str] | None = None
    drop_unequal: bool = False
    trust_token_ids: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"file": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check(self) -> Self:
        self._exactly_one("file", "builtin")._only_with("builtin", "prompts", "seed")
        return self._only_with("file", "answer_prefix", "columns", "trust_token_ids")
