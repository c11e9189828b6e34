"""I5: the finding does not hang on the ablation method."""

from collections.abc import Mapping

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.verdict import Verdict, not_finite, outcome
from circuitaudit.methods import compared, family
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import listed, number, threshold

QUANTITIES = {"necessity": "necessity", "sufficiency": "R"}


def judge(
    estimates: Estimates, by_method: Mapping[str, Mapping[str, Verdict]], limits: Thresholds
) -> Verdict:
    if not (methods := compared(list(by_method))):
        only = family(next(iter(by_method)))
        reason = f"Only {only} ablation was run, so there is nothing to compare it with."
        return Verdict("untested", ", ".join(by_method), reason)
    label = ", ".join(methods)
    spreads = {quantity: estimates.get(f"{quantity}_spread") for quantity in QUANTITIES}
    judged = [by_method[method][criterion] for method in methods for criterion in ("I1", "I2")]
    if any(verdict.estimate.is_missing for verdict in judged):
        return not_finite(label)

    faults, ranges = [], []
    for criterion in ("I1", "I2"):
        outcomes = {method: by_method[method][criterion].outcome for method in methods}
        if len(set(outcomes.values())) > 1:
            each = listed(f"{found} under {method}" for method, found in outcomes.items())
            faults.append(f"{criterion} is {each}")
    for quantity, name in QUANTITIES.items():
        values = [estimates.get(quantity, method).value for method in methods]
        ranges.append(f"{name} ranges from {number(min(values))} to {number(max(values))}")
        if spreads[quantity].value > limits.method_spread:
            faults.append(f"{name} spreads by more than {threshold(limits.method_spread)}")
    across = f"Across {listed(methods)} ablation, {listed(ranges)}"
    if faults:
        reason = f"{across}; the finding is method-conditional: {'; '.join(faults)}."
    elif by_method[methods[0]]["I1"].outcome == "untested":
        return Verdict("untested", label, f"{across}, but I1 is untested under each.")
    else:
        reason = f"{across}, with the same I1 and I2."
    widest = max(spreads.values(), key=lambda spread: spread.value)
    return Verdict(outcome(not faults), label, reason, widest)
