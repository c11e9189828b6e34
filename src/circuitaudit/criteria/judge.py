"""All five verdicts of one claim."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from math import isnan

import pandas as pd

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.criteria import confounds, consistency, necessity, specificity, sufficiency
from circuitaudit.criteria.specificity import Comparison
from circuitaudit.criteria.summary import NO_TASK, summarise
from circuitaudit.criteria.verdict import Verdict
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import interval, number


@dataclass(frozen=True)
class Setup:
    """What the criteria need to know besides the estimates."""

    methods: Sequence[str]
    thresholds: Thresholds = field(default_factory=Thresholds)
    controls: Mapping[str, bool] = field(default_factory=dict)  # whether ablated at all positions
    complement: str = "the complement"

    def comparisons(self, estimates: Estimates, method: str) -> list[Comparison]:
        return [Comparison.of(estimates, method, *control) for control in self.controls.items()]


@dataclass(frozen=True)
class Judgement:
    verdicts: dict[str, Verdict]
    by_method: dict[str, dict[str, Verdict]]  # I1 to I3
    contexts: pd.DataFrame
    summary: str


def judge_claim(estimates: Estimates, contexts: pd.DataFrame, setup: Setup) -> Judgement:
    limits, primary = setup.thresholds, setup.methods[0]
    by_method = {
        method: {
            "I1": necessity.judge(estimates, method, limits),
            "I2": sufficiency.judge(estimates, method, limits, complement=setup.complement),
            "I3": specificity.judge(setup.comparisons(estimates, method), method, limits),
        }
        for method in setup.methods
    }
    contexts = consistency.judge_contexts(contexts, estimates, primary, limits)
    overall = {criterion: by_method[primary][criterion] for criterion in ("I1", "I2")}
    verdicts = by_method[primary] | {
        "I4": consistency.judge(contexts, overall, primary),
        "I5": confounds.judge(estimates, by_method, limits),
    }
    if estimates.does_the_task():
        return Judgement(verdicts, by_method, contexts, summarise(verdicts))

    reason = (
        f"The model does not do the task: its score, {_shown(estimates.get('baseline'))}, and its "
        f"gap to the counterfactuals, {_shown(estimates.get('gap'))}, must both be clearly above 0."
    )
    gap = estimates.get("gap")
    if gap.is_missing:
        reason = "The intact model gave no finite score."
    elif isnan(gap.low):
        reason = "One prompt gives no interval, so the model is not shown to do the task."

    def untested(own: Mapping[str, Verdict]) -> dict[str, Verdict]:
        return {c: Verdict("untested", v.method, reason, v.estimate) for c, v in own.items()}

    by_method = {method: untested(own) for method, own in by_method.items()}
    blank_contexts = contexts.assign(I1="untested", I2="untested")
    return Judgement(untested(verdicts), by_method, blank_contexts, NO_TASK)


def _shown(estimate: Estimate) -> str:
    return f"{number(estimate.value)} {interval(estimate.low, estimate.high)}".strip()
