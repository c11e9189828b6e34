"""The thresholds of the five criteria."""

from pydantic import BaseModel, ConfigDict


class Thresholds(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)

    necessity: float = 0.10
    random: float = 0.05
    sufficiency: float = 0.70
    specificity: float = 1.0
    method_spread: float = 0.20
