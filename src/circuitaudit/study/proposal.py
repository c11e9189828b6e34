"""The keys of a proposal: a circuit that is to be found on the discovery rows."""

from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, model_validator

from circuitaudit.study.section import Distinct, Positive, Section

Kind = Literal["heads", "nodes", "neurons", "edges"]
KINDS: tuple[str, ...] = get_args(Kind)
STEPS = 5
MOST_STEPS = 1000


class Proposal(Section):
    parts: Kind | Annotated[list[str], Distinct, Field(min_length=1)] | None = None
    by: Literal["ablation", "eap", "eap_ig"] | None = None
    steps: Annotated[Positive, Field(le=MOST_STEPS)] = STEPS
    positions: bool = False
    top: Positive | None = None
    threshold: float | None = None
    faithfulness: Annotated[float, Field(gt=0, le=1)] | None = None
    mlps: bool = False

    @classmethod
    def expand(cls, value: Any) -> Any:
        """One dictionary may be named without its list."""
        parts = value.get("parts") if isinstance(value, dict) else None
        if isinstance(parts, str) and parts not in KINDS:
            return value | {"parts": [parts]}
        return value

    @model_validator(mode="after")
    def _check(self) -> Self:
        if self.mlps and self.parts is not None:
            raise ValueError("give `mlps` or `parts`, not both. `parts: nodes` is heads and MLPs")
        if self.positions and self.parts == "edges":
            raise ValueError("edges have no positions. Remove `positions`")
        if self.steps != STEPS and self.scored_by != "eap_ig":
            raise ValueError("'steps' goes with `by: eap_ig`. Remove it")
        return self._exactly_one("top", "threshold", "faithfulness")

    @property
    def scored_by(self) -> str:
        return self.by or ("ablation" if self.parts is None else "eap_ig")

    @property
    def kind(self) -> str:
        """One of KINDS, or `features`."""
        if self.parts is None:
            return "nodes" if self.mlps else "heads"
        return self.parts if isinstance(self.parts, str) else "features"

    @property
    def dictionaries(self) -> list[str]:
        return self.parts if isinstance(self.parts, list) else []

    @property
    def is_signed(self) -> bool:
        """With no `parts`, ablation keeps the most necessary nodes, not those of largest effect."""
        return self.parts is None and self.scored_by == "ablation"
