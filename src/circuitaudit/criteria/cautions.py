"""Cautions that rest on the estimates. They change no verdict, and go wherever the summary goes."""

from collections.abc import Iterator

from circuitaudit.analysis.estimates import Estimates, for_comparison
from circuitaudit.criteria import consistency, necessity
from circuitaudit.criteria.confounds import QUANTITIES
from circuitaudit.criteria.judge import Judgement, Setup
from circuitaudit.methods import reads_counterfactuals
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import listed, number, threshold

SIGNIFICANCE, FEWEST_DRAWS = 0.05, 19
LEAST_FAITHFULNESS, MOST_RECOVERED = 0.70, 1.3
STEP_RANGE = 2


def cautions(estimates: Estimates, judgement: Judgement, setup: Setup) -> list[str]:
    found = list(_thresholds(setup.thresholds))
    if estimates.does_the_task():
        for check in (_strength, _controls, _stress_tests, _counterfactuals, _replicas):
            found += check(estimates, judgement, setup)
    return found


def _thresholds(limits: Thresholds) -> Iterator[str]:
    defaults = Thresholds().model_dump()
    if changed := [
        f"{name} {threshold(value)} (default {threshold(defaults[name])})"
        for name, value in limits.model_dump().items()
        if value != defaults[name]
    ]:
        yield f"The thresholds are not the defaults: {listed(changed)}."


def _strength(estimates: Estimates, judgement: Judgement, setup: Setup) -> Iterator[str]:
    method = setup.methods[0]
    for criterion, verdict in judgement.verdicts.items():
        if verdict.decisive is False:
            by_difference = criterion == "I3" and setup.thresholds.specificity == 1
            unclear = "the task's and the control's necessity may be equal"
            why = unclear if by_difference else "an interval includes its threshold"
            yield f"{criterion} is not decisive: {why}."
    limits, i1 = setup.thresholds, judgement.verdicts["I1"]
    if i1.outcome == "fail" and i1.estimate.value > limits.necessity:
        random = number(estimates.get("random_necessity", method).value, limits.random)
        yield f"I1 fails on its baseline alone: random circuits have a necessity of {random}."
    p = estimates.get("random_p", method)
    if p.n >= FEWEST_DRAWS and p.value > SIGNIFICANCE:
        yield f"Some random circuits are as necessary as this one (p = {number(p.value, 0.05)})."
    if judgement.verdicts["I2"].passed:
        faithfulness = estimates.get("faithfulness", method).value
        if faithfulness < LEAST_FAITHFULNESS:
            yield (
                f"Faithfulness is only {number(faithfulness, LEAST_FAITHFULNESS)}: much of R is "
                "there without the circuit."
            )
        if (recovered := estimates.get("sufficiency", method).value) > MOST_RECOVERED:
            yield (
                f"R is {number(recovered, MOST_RECOVERED)}: the circuit alone outdoes the model, "
                "so it leaves out parts that work against the answer."
            )


def _controls(estimates: Estimates, judgement: Judgement, setup: Setup) -> Iterator[str]:
    for each in setup.comparisons(estimates, setup.methods[0]):
        if each.is_inverted:
            yield (
                f"The control {each.name} is inverted: its necessity ({each.control.value:.3g}) is "
                f"above the task's ({each.task.value:.3g})."
            )
        normalised = each.normalised
        differs = (normalised.value > 1) != (each.ratio.value > 1)
        if each.is_usable and not normalised.is_missing and differs:
            yield (
                f"Normalised specificity against {each.name} is {number(normalised.value, 1)}, "
                "on the other side of 1."
            )


def _stress_tests(estimates: Estimates, judgement: Judgement, setup: Setup) -> Iterator[str]:
    method, *others = setup.methods
    # I5 may leave zero out, so it is compared here, also where it is the primary method.
    for other in (name for name in others if "zero" in (method, name)):
        for criterion in ("I1", "I2"):
            found = judgement.by_method[other][criterion].outcome
            if found != judgement.verdicts[criterion].outcome:
                yield f"Under {other} ablation, {criterion} would be '{found}'."
    frozen = necessity.judge(estimates, method, setup.thresholds, quantity="necessity_frozen_norm")
    if not frozen.estimate.is_missing and frozen.outcome != judgement.verdicts["I1"].outcome:
        yield (
            f"With frozen norms, necessity is {number(frozen.estimate.value)} and I1 would be "
            f"'{frozen.outcome}'."
        )


def _counterfactuals(estimates: Estimates, judgement: Judgement, setup: Setup) -> Iterator[str]:
    limits = setup.thresholds
    method = next(filter(reads_counterfactuals, setup.methods), "")
    for quantity, name in QUANTITIES.items():
        found = estimates.scoped(quantity, method, "counterfactual")
        values = [estimate.value for estimate in found.values()]
        low, high = min(values, default=0), max(values, default=0)
        spread = for_comparison(high - low)
        if low < getattr(limits, quantity) <= high or spread > limits.method_spread:
            each = listed(f"{number(own.value)} against '{which}'" for which, own in found.items())
            yield f"The counterfactual matters: under {method} ablation, {name} is {each}."


def _replicas(estimates: Estimates, judgement: Judgement, setup: Setup) -> Iterator[str]:
    passed = [criterion for criterion in ("I1", "I2") if judgement.verdicts[criterion].passed]
    if passed and judgement.verdicts["I4"].outcome != "fail":
        for outcome, found in consistency.judge_axes(judgement.contexts, passed):
            if outcome == "fail":
                yield f"One axis of I4 went against it: {found}."
    counted = judgement.contexts[judgement.contexts["counted"]]
    seeds, checkpoints = (counted[counted["axis"] == axis] for axis in ("seed", "checkpoint"))
    if (seeds["origin"] == "proposed").any():
        yield (
            "Circuits were proposed seed by seed: that can show such a circuit in each seed, not "
            "that it is the same one."
        )
    if (checkpoints["origin"] != "claim").any():
        yield "Some checkpoints have a circuit of their own, so they do not test the claim's."
    steps = checkpoints["step"].dropna()
    if len(steps) > 1 and steps.max() < STEP_RANGE * steps.min():
        yield (
            f"The checkpoints span less than a twofold range of steps ({steps.min():,.0f} to "
            f"{steps.max():,.0f})."
        )
    elif len(checkpoints) > 1 and len(steps) < 2:
        yield "The checkpoints' steps are not given, so they may span less than a twofold range."
