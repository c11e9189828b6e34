"""I1: knocking the circuit out hurts, and knocking out a random one does not."""

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.verdict import Verdict, not_finite, outcome
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import number, threshold


def band(necessity: float) -> str:
    if necessity > 0.8:
        return "strong"
    return "moderate" if necessity >= 0.3 else "weak" if necessity >= 0.1 else "not necessary"


def judge(
    estimates: Estimates,
    method: str,
    limits: Thresholds,
    scope: str = "all",
    quantity: str = "necessity",
) -> Verdict:
    own, random = (estimates.get(name, method, scope) for name in (quantity, "random_necessity"))
    if own.is_missing or (random.n and random.is_missing):
        return not_finite(method)
    needed = own.value > limits.necessity
    decisive = own.is_clear_of(limits.necessity)
    found = f"Under {method} ablation, necessity is {number(own.value, limits.necessity)}"
    if random.n:
        decisive = decisive and random.is_clear_of(limits.random)
    elif needed:
        return Verdict("untested", method, f"{found}, but no random circuit was drawn.", own)
    chance = number(random.value, limits.random)
    if not needed:
        reason = f"{found}, which is not over {threshold(limits.necessity)}."
    elif random.value < limits.random:
        reason = f"{found}, while that of random circuits is {chance}."
    else:
        reason = (
            f"{found}, but random ablation also hurts: {chance}, which is not under "
            f"{threshold(limits.random)}."
        )
    passes = needed and random.value < limits.random
    return Verdict(outcome(passes), method, reason, own, decisive, band(own.value))
