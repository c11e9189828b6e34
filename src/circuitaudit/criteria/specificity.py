"""I3: the circuit is more necessary for its task than for a related control."""

from dataclasses import dataclass

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.criteria.verdict import Verdict, outcome
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import number, threshold


@dataclass(frozen=True)
class Comparison:
    """The circuit on its task and on one control, under one method."""

    name: str
    everywhere: bool  # both were ablated at all positions, since the control lacks the circuit's
    can_do: bool
    task: Estimate
    control: Estimate
    ratio: Estimate
    difference: Estimate
    normalised: Estimate

    @classmethod
    def of(cls, estimates: Estimates, method: str, name: str, everywhere: bool) -> "Comparison":
        scope = f"control:{name}"
        names = "task_necessity necessity specificity necessity_difference specificity_normalized"
        values = (estimates.get(quantity, method, scope) for quantity in names.split())
        return cls(name, everywhere, estimates.does_the_task(scope), *values)

    @property
    def is_usable(self) -> bool:
        return self.can_do and not self.ratio.is_missing

    @property
    def is_inverted(self) -> bool:
        return self.is_usable and self.control.value > max(self.task.value, 0)

    def passes(self, limits: Thresholds) -> bool:
        return self.task.value > limits.necessity and self.ratio.value > limits.specificity

    def band(self, limits: Thresholds) -> str:
        """A large ratio of two small necessities is no strong result."""
        if self.is_inverted:
            return "inverted"
        if self.task.value <= limits.necessity:
            return "not necessary"
        return (
            "strong" if self.ratio.value > 3 else "moderate" if self.ratio.value >= 1.5 else "weak"
        )

    def is_decisive(self, limits: Thresholds) -> bool:
        """For a threshold of 1 the difference serves, which is finite where the ratio is not."""
        if limits.specificity == 1:
            return self.difference.is_clear_of(0)
        return self.ratio.is_clear_of(limits.specificity)

    def describe(self, limits: Thresholds) -> str:
        if not self.can_do:
            return f"the model does not do the control {self.name}"
        if not self.is_usable:
            return f"the control {self.name} gave no finite score"
        where = ", at all positions on both" if self.everywhere else ""
        return (
            f"necessity is {number(self.task.value, limits.necessity)} on the task and "
            f"{number(self.control.value)} on {self.name} (ratio "
            f"{number(self.ratio.value, limits.specificity)}{where})"
        )


def judge(comparisons: list[Comparison], method: str, limits: Thresholds) -> Verdict:
    if not comparisons:
        return Verdict("untested", method, "The claim names no control task.")
    found = f"Under {method} ablation, " + "; ".join(each.describe(limits) for each in comparisons)
    if not (usable := [each for each in comparisons if each.is_usable]):
        return Verdict("untested", method, f"{found}.")
    best = max(usable, key=lambda c: (c.passes(limits), c.ratio.value, c.difference.value))
    if best.passes(limits):
        why = ""
    elif best.task.value <= limits.necessity:
        why = f", and the task's is not over {threshold(limits.necessity)}"
    else:
        why = f", and the ratio is not over {threshold(limits.specificity)}"
    decisive, band = best.is_decisive(limits), best.band(limits)
    return Verdict(outcome(not why), method, f"{found}{why}.", best.ratio, decisive, band)
