"""I2: the circuit alone does most of the task."""

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.verdict import Verdict, not_finite, outcome
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import number, threshold


def band(recovered: float) -> str:
    if recovered > 0.9:
        return "strong"
    return "moderate" if recovered >= 0.7 else "weak" if recovered >= 0.5 else "not sufficient"


def judge(
    estimates: Estimates,
    method: str,
    limits: Thresholds,
    scope: str = "all",
    complement: str = "the complement",
) -> Verdict:
    own, empty = (estimates.get(q, method, scope) for q in ("sufficiency", "empty_sufficiency"))
    if own.is_missing or empty.is_missing:
        return not_finite(method)
    least = limits.sufficiency
    found = f"Under {method} ablation of {complement}, R is {number(own.value, least)}"
    if empty.value >= least:
        reason = (
            f"{found}, but it is {number(empty.value, least)} with the circuit ablated too, so "
            "this shows nothing about the circuit."
        )
        return Verdict("untested", method, reason, own)
    passes = own.value >= least
    reason = f"{found}, which {'reaches' if passes else 'is under'} {threshold(least)}."
    return Verdict(outcome(passes), method, reason, own, own.is_clear_of(least), band(own.value))
