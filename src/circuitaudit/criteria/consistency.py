"""I4: what passed overall passes again across templates, seeds and checkpoints."""

from collections.abc import Mapping

import pandas as pd

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.criteria import necessity, sufficiency
from circuitaudit.criteria.verdict import Outcome, Verdict
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import counted, listed

AXES = ("template", "seed", "checkpoint")
SHARE = 0.8


def judge_contexts(
    contexts: pd.DataFrame, estimates: Estimates, method: str, limits: Thresholds
) -> pd.DataFrame:
    """Fills in I1 and I2 for each context that counts."""
    scopes = list(
        zip(contexts["axis"] + ":" + contexts["context"], contexts["counted"], strict=True)
    )
    return contexts.assign(
        **{
            criterion: [
                judge(estimates, method, limits, scope).outcome if counts else "untested"
                for scope, counts in scopes
            ]
            for criterion, judge in (("I1", necessity.judge), ("I2", sufficiency.judge))
        }
    )


def judge(contexts: pd.DataFrame, overall: Mapping[str, Verdict], method: str) -> Verdict:
    if all(verdict.outcome == "untested" for verdict in overall.values()):
        return Verdict("untested", method, "I1 and I2 are untested, so nothing can replicate.")
    passed = [criterion for criterion, verdict in overall.items() if verdict.passed]
    axes = judge_axes(contexts, passed)
    outcomes = [outcome for outcome, _ in axes]
    outcome: Outcome = "untested"
    if outcomes.count("pass") >= 2 or outcomes.count("fail") >= 2:
        outcome = "pass" if outcomes.count("pass") >= 2 else "fail"
    reason = f"Under {method} ablation, {'; '.join(found for _, found in axes)}."
    replicated = Estimate() if outcome == "untested" else Estimate(outcomes.count("pass"))
    return Verdict(outcome, method, reason, replicated)


def judge_axes(contexts: pd.DataFrame, passed: list[str]) -> list[tuple[Outcome, str]]:
    """Whether the criteria that passed overall replicate on each axis, and that in words."""
    return [_axis(axis, contexts[contexts["axis"] == axis], passed) for axis in AXES]


def _axis(axis: str, contexts: pd.DataFrame, passed: list[str]) -> tuple[Outcome, str]:
    counting = contexts[contexts["counted"]]
    if contexts.empty:
        return "untested", f"{axis}s are untested (none is listed)"
    if len(counting) < 2:
        return "untested", f"{axis}s are untested ({len(counting)} of {len(contexts)} counted)"
    if not passed:
        return "fail", f"{axis}s have nothing to replicate (neither I1 nor I2 passed)"
    passes = {criterion: int((counting[criterion] == "pass").sum()) for criterion in passed}
    tally = listed(f"{criterion} in {count}" for criterion, count in passes.items())
    left_out = len(contexts) - len(counting)
    tally += f" of {counted(len(counting), axis)}" + (f", {left_out} left out" if left_out else "")
    if min(passes.values()) / len(counting) >= SHARE:
        return "pass", f"it replicates across {axis}s ({tally})"
    unfailed = min(int((counting[criterion] != "fail").sum()) for criterion in passed)
    if unfailed / len(counting) >= SHARE:
        return "untested", f"{axis}s are untested ({tally}; too many give no verdict)"
    return "fail", f"it does not replicate across {axis}s ({tally})"
