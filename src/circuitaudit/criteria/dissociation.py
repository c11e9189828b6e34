"""Across claims on one model: necessity by circuit and task, and double dissociation."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from itertools import permutations

import pandas as pd

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.criteria.doubt import FEWEST_UNITS
from circuitaudit.criteria.specificity import Comparison
from circuitaudit.wording import interval, number


@dataclass(frozen=True)
class _Claim:
    name: str
    method: str
    task: str  # a digest of its prompts
    controls: dict[str, str]  # their names, by the digest of their prompts
    estimates: Estimates

    def difference(self, other: "_Claim") -> Estimate:
        """Its normalised necessity on its task, minus that on the other's."""
        control = self.controls[other.task]
        comparison = Comparison.of(self.estimates, self.method, control, everywhere=False)
        if not (self.estimates.does_the_task() and comparison.is_usable):
            return Estimate()
        return self.estimates.get("normalized_difference", self.method, f"control:{control}")


def circuit_by_task(
    estimates: Estimates, method: str, task: str, everywhere: Mapping[str, bool]
) -> Iterator[tuple[object, ...]]:
    """`everywhere` has the scope of each control and contrast."""

    def necessity(scope: str) -> tuple[float, float, float]:
        found = estimates.get("necessity", method, scope)
        found = found if estimates.does_the_task(scope) else Estimate()
        return found.value, found.low, found.high

    yield task, "task", False, method, *necessity("all")
    for scope, at_all_positions in everywhere.items():
        role, _, name = scope.partition(":")
        yield name, role, at_all_positions, method, *necessity(scope)


def dissociations(
    claims: pd.DataFrame, controls: pd.DataFrame, estimates: Mapping[str, Estimates]
) -> Iterator[tuple[str, str, bool, str]]:
    """Each ordered pair of claims on one model that are each other's controls."""
    for _, on_one_model in claims.groupby("model_digest", sort=False):
        listed = []
        for row in on_one_model.to_dict("records"):
            name = row["claim"]
            its = controls[controls["claim"] == name]
            by_digest = dict(zip(its["task_digest"], its["control"], strict=True))
            method = row["methods"].split()[0]
            listed.append(_Claim(name, method, row["task_digest"], by_digest, estimates[name]))
        for first, second in permutations(listed, 2):
            if second.task in first.controls and first.task in second.controls:
                yield first.name, second.name, *_judge(first, second)


def _judge(first: _Claim, second: _Claim) -> tuple[bool, str]:
    differences = {first.name: first.difference(second), second.name: second.difference(first)}
    if any(difference.is_missing for difference in differences.values()):
        return False, "It is untested: for one of them, the other's task is no usable control."
    shown = " and by ".join(
        f"{number(difference.value)} {interval(difference.low, difference.high)} for {name}"
        for name, difference in differences.items()
    )
    reason = f"Normalised necessity on its own task exceeds that on the other's by {shown}"
    if any(difference.units < FEWEST_UNITS for difference in differences.values()):
        return False, f"{reason}, on under {FEWEST_UNITS} distinct prompts or clusters."
    return all(difference.is_above_zero for difference in differences.values()), f"{reason}."
