"""The keys of a claim."""

from typing import Annotated, Any, Literal

from pydantic import Field

from circuitaudit.methods import Method
from circuitaudit.study import limits
from circuitaudit.study.circuit import CircuitSpec
from circuitaudit.study.model import ModelSpec
from circuitaudit.study.proposal import Proposal
from circuitaudit.study.section import Count, Distinct, OneOrMore, Positive, Section

Evidence = Literal[
    "per_prompt",
    "completeness",
    "minimality",
    "hypothesis_tests",
    "size_curve",
    "repair",
    "rivals",
    "stability",
]
SEARCHING_EVIDENCE = ("repair", "rivals", "stability")  # these read the discovery rows


class Control(Section):
    task: str
    related_because: str | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        return {"task": value} if isinstance(value, str) else value


class Replica(Section):
    model: ModelSpec
    name: str | None = None
    circuit: CircuitSpec | None = None

    @classmethod
    def expand(cls, value: Any) -> Any:
        is_model = isinstance(value, str) or (
            isinstance(value, dict) and not {"model", "circuit"} & set(value)
        )
        return {"model": value} if is_model else value


class Replicas(Section):
    seeds: Annotated[list[Replica], OneOrMore, Field(max_length=limits.REPLICAS)] = []
    checkpoints: Annotated[list[Replica], OneOrMore, Field(max_length=limits.REPLICAS)] = []
    propose: Proposal | None = None
    match_window: Count = 1


class Claim(Section):
    model: ModelSpec
    task: str
    circuit: CircuitSpec
    controls: Annotated[list[Control], OneOrMore] = []
    contrasts: Annotated[list[str], OneOrMore, Distinct] = []
    methods: Annotated[list[Method], OneOrMore, Distinct, Field(min_length=1)] | None = None
    random_circuits: Annotated[Count, Field(le=limits.DRAWS)] = 30
    optimal_random_circuits: Count = 10  # the most under optimal ablation, where each takes a fit
    random_prompts: Positive | None = None  # for each draw; by default all
    random_match: Literal["any", "layer"] = "any"
    complement: Literal["auto", "heads", "all"] | None = None
    intact_below: Count = 0  # the complement leaves out the layers under this one
    replicas: Replicas = Replicas()
    corpus: Annotated[list[str], OneOrMore, Distinct] = []
    evidence: Annotated[list[Evidence], OneOrMore, Distinct] = ["per_prompt"]
