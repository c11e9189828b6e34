"""I1: knocking the circuit out hurts, and knocking out a random one does not."""

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.doubt import doubt_of, doubt_of_baseline, of_all, of_any
from circuitaudit.criteria.setup import Setup
from circuitaudit.criteria.verdict import Verdict, not_finite, outcome
from circuitaudit.wording import number, threshold


def band(necessity: float) -> str:
    if necessity > 0.8:
        return "strong"
    if necessity >= 0.3:
        return "moderate"
    return "weak" if necessity >= 0.1 else "not necessary"


def judge(
    estimates: Estimates, method: str, setup: Setup, scope: str = "all", quantity: str = "necessity"
) -> Verdict:
    limits = setup.thresholds
    necessity = estimates.get(quantity, method, scope)
    random = estimates.get("random_necessity", method, scope)
    draws = estimates.draws(method, scope)
    if necessity.is_missing or random.is_not_finite:
        return not_finite(method)

    hurts = necessity.value > limits.necessity
    found = f"Under {method} ablation, necessity is {number(necessity.value, limits.necessity)}"
    if hurts and not draws:
        return Verdict("untested", method, f"{found}, but no random circuit was drawn.", necessity)

    random_hurts = random.value >= limits.random
    circuit_doubt = doubt_of(necessity, limits.necessity, hurts)
    random_doubt = doubt_of_baseline(random, limits.random, random_hurts, draws)
    chance = number(random.value, limits.random)
    if not hurts:
        reason = f"{found}, which is not over {threshold(limits.necessity)}."
        doubt = of_any([circuit_doubt, random_doubt]) if random_hurts else circuit_doubt
    elif random_hurts:
        reason = (
            f"{found}, but random ablation also hurts: {chance}, which is not under "
            f"{threshold(limits.random)}."
        )
        doubt = random_doubt
    else:
        reason = f"{found}, while that of random circuits is {chance}."
        doubt = of_all([circuit_doubt, random_doubt])
    passes = hurts and not random_hurts
    return Verdict(outcome(passes), method, reason, necessity, doubt, band(necessity.value))
