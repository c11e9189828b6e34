"""Verdicts, summaries and cautions, from estimates written out here."""

import itertools
from math import inf, nan

import numpy as np
import pytest

from circuitaudit.analysis import cross_entropy
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.cautions import cautions
from circuitaudit.criteria.judge import Setup, judge_claim
from circuitaudit.criteria.summary import summarise
from circuitaudit.criteria.verdict import Verdict
from circuitaudit.methods import compared
from circuitaudit.storage.schema import frame
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.wording import interval, number

GOOD = {
    "necessity": 0.9,
    "random_necessity": 0.0,
    "random_p": 0.03,
    "necessity_frozen_norm": 0.9,
    "sufficiency": 0.95,
    "empty_sufficiency": 0.0,
    "faithfulness": 0.95,
}
CONTROL = {
    "task_necessity": 0.9,
    "necessity": 0.2,
    "specificity": 4.5,
    "specificity_normalized": 4.5,
    "necessity_difference": 0.7,
}
CONTEXTS = ("template:a", "template:b", "seed:a", "seed:b")


def judged(changes=None, methods=("mean", "resample"), controls=("c",), contexts=CONTEXTS, **setup):
    """A claim that passes everything, but for `changes`, keyed "quantity [method [scope]]".

    A value is a number, (number, low, high), or None for one that was not measured.
    """
    scopes = ["all", *contexts]
    values = {
        (q, "none", s): 3.0
        for q in ("baseline", "gap")
        for s in ["all", *(f"control:{c}" for c in controls)]
    }
    values |= {(q, m, s): v for q, v in GOOD.items() for m in methods for s in scopes}
    values |= {
        (q, m, f"control:{c}"): v for q, v in CONTROL.items() for m in methods for c in controls
    }
    for key, changed in (changes or {}).items():
        quantity, *rest = key.split()
        for method in rest[:1] or methods:
            values[quantity, method, rest[1] if rest[1:] else "all"] = changed
    for quantity in ("necessity", "sufficiency"):
        own = [np.atleast_1d(values[quantity, method, "all"])[0] for method in compared(methods)]
        values[f"{quantity}_spread", "none", "all"] = np.ptp(own) if own else None
    rows = [
        (*key, *(v if isinstance(v, tuple) else (v, v - 0.01, v + 0.01)), 30)
        for key, v in values.items()
        if v is not None
    ]
    listed = [
        {
            "axis": scope.split(":")[0],
            "context": scope.split(":")[1],
            "prompts": 12,
            "counted": True,
        }
        | setup.get("context_columns", {}).get(scope, {})
        for scope in contexts
    ]
    estimates = Estimates(frame("estimates", rows))
    own = Setup(methods, setup.get("thresholds", Thresholds()), dict.fromkeys(controls, False))
    judgement = judge_claim(estimates, frame("contexts", listed), own)
    return judgement, " ".join(cautions(estimates, judgement, own))


def outcomes(judgement):
    return "".join(verdict.outcome[0] for verdict in judgement.verdicts.values())


NOT_ROBUST = {"necessity mean template:a": 0.0, "sufficiency mean seed:b": 0.0}
INVERTED = {"specificity mean control:c": 0.9, "necessity mean control:c": 1.0}


@pytest.mark.parametrize(
    ("arguments", "expected", "wording"),
    [
        ({"changes": {"sufficiency": 0.3}}, "pfppp", "Causally implicated, not localized"),
        ({"changes": {"necessity": 0.05}}, "fpppp", "A capable route, not shown necessary"),
        ({"changes": INVERTED}, "ppfpp", "Real mechanism, not task-specific"),
        ({"changes": NOT_ROBUST}, "pppfp", "Locally established, not yet robust"),
        (
            {"methods": ["mean"]},
            "ppppu",
            "Sufficient under mean ablation; not tested under alternatives",
        ),
        ({}, "ppppp", "full internal validity"),
        ({"changes": {"sufficiency resample": 0.5}}, "ppppf", "method-conditional"),
        ({"changes": {"necessity": 0.0, "sufficiency": 0.0}}, "ffpfp", "neither"),
    ],
)
def test_the_partial_pass_table(arguments, expected, wording):
    judgement, _ = judged(**arguments)
    assert outcomes(judgement) == expected
    assert wording in judgement.summary


@pytest.mark.parametrize(
    ("arguments", "expected", "why"),
    [
        ({"changes": {"baseline none": (0.2, -0.1, 0.5)}}, "uuuuu", "does not do the task"),
        ({"changes": {"gap none": (0.2, -0.1, 0.5)}}, "uuuuu", "does not do the task"),
        ({"changes": {"gap none": (3.0, nan, nan)}}, "uuuuu", "no interval"),
        ({"changes": {"random_necessity": None}}, "upppu", "but "),
        ({"changes": {"necessity": nan}}, "upppu", "no finite score"),
        ({"changes": {"random_necessity": nan}}, "upppu", "no finite score"),
        ({"changes": {"sufficiency": nan}}, "puppu", "no finite score"),
        ({"changes": {"empty_sufficiency": 0.7}}, "puppp", "with the circuit ablated too"),
        ({"controls": []}, "ppupp", "no control"),
        ({"changes": {"gap none control:c": (0.1, -0.1, 0.3)}}, "ppupp", "does not do the control"),
        ({"changes": {"specificity mean control:c": nan}}, "ppupp", "no finite score"),
        ({"contexts": CONTEXTS[:3]}, "pppup", "seeds are untested (1 of 1 counted)"),
        ({"changes": {"necessity mean seed:b": 0.0}}, "pppup", "does not replicate across seeds"),
        (
            {"changes": {f"empty_sufficiency mean {s}": 0.8 for s in ("template:a", "seed:a")}},
            "pppup",
            "too many give no verdict",
        ),
        ({"context_columns": {"seed:b": {"counted": False}}}, "pppup", "1 of 2 counted"),
        ({"changes": {"random_necessity": None, "empty_sufficiency": 0.8}}, "uupuu", ""),
        ({"methods": ["mean", "mean_global"]}, "ppppu", "Only mean ablation"),
    ],
)
def test_each_way_of_being_untested(arguments, expected, why):
    judgement, _ = judged(**arguments)
    assert outcomes(judgement) == expected
    for verdict in (v for v in judgement.verdicts.values() if v.outcome == "untested"):
        assert why in verdict.reason
        assert verdict.decisive is None and verdict.band is None


def test_only_a_fail_is_worded_as_one():
    needs = {"not localized": 1, "not shown necessary": 0, "not shown sufficient": 1}
    needs |= {"not task-specific": 2, "not yet robust": 3, "method-conditional": 4}
    for pattern in itertools.product(["pass", "fail", "untested"], repeat=5):
        line = summarise(
            {f"I{n}": Verdict(o, "mean", "") for n, o in enumerate(pattern, 1)}
        ).lower()
        assert all(pattern[index] == "fail" for words, index in needs.items() if words in line)
        assert ("full internal validity" in line) == (set(pattern) == {"pass"})
        assert ("method-conditional" in line) == (pattern[4] == "fail")
        assert ("not tested under alternatives" in line) == (pattern[4] == "untested")
        assert "sufficient under" not in line or pattern[1] == "pass"


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"necessity": 0.10}, "f"),
        ({"random_necessity": 0.05}, "f"),
        ({"sufficiency": 0.70}, "pp"),
        ({"specificity mean control:c": 1.0}, "ppf"),
        ({"task_necessity mean control:c": 0.10, "specificity mean control:c": inf}, "ppf"),
        ({"specificity mean control:c": (inf, 5.0, inf)}, "ppp"),
    ],
)
def test_thresholds_at_their_edges(changes, expected):
    assert outcomes(judged(changes)[0]).startswith(expected)


def test_i1_says_when_only_the_random_baseline_fails():
    assert (
        "random ablation also hurts" in judged({"random_necessity": 0.3})[0].verdicts["I1"].reason
    )


def test_i3_takes_the_best_control_and_names_them_all():
    verdict = judged(INVERTED, controls=["c", "other"])[0].verdicts["I3"]
    assert (verdict.outcome, verdict.estimate.value, verdict.band) == ("pass", 4.5, "strong")
    assert " c " in verdict.reason and " other " in verdict.reason


@pytest.mark.parametrize(("failing", "expected"), [(1, "p"), (2, "u")])
def test_an_axis_needs_four_contexts_in_five(failing, expected):
    contexts = ["seed:a", "seed:b", *(f"template:{n}" for n in range(5))]
    changes = {f"necessity mean template:{n}": 0.0 for n in range(failing)}
    assert outcomes(judged(changes, contexts=contexts)[0])[3] == expected


@pytest.mark.parametrize(
    ("methods", "expected"), [(["mean", "resample", "zero"], "p"), (["mean", "zero"], "f")]
)
def test_zero_is_compared_only_without_both_other_families(methods, expected):
    judgement, found = judged({"sufficiency zero": -0.2}, methods)
    assert outcomes(judgement)[4] == expected
    assert "Under zero ablation, I2 would be 'fail'" in found


def test_a_finding_under_zero_alone_is_cautioned_where_zero_is_primary():
    changes = {"necessity mean": 0.02, "necessity resample": 0.02}
    judgement, found = judged(changes, ["zero", "mean", "resample"])
    assert outcomes(judgement)[0] == "p"
    assert all(f"Under {m} ablation, I1 would be 'fail'" in found for m in ("mean", "resample"))


@pytest.mark.parametrize(
    ("computed", "exact"),
    [((0.8 - 0.72) / 0.8, 0.1), (0.9 - 0.7, 0.2), (161 / 300 / (230 / 300), 0.7)],
)
def test_a_ratio_of_counts_that_ties_with_a_threshold_equals_it(computed, exact):
    estimates = Estimates()
    estimates.add("necessity", "mean", "all", computed, 200)
    assert computed != exact == estimates.get("necessity", "mean").value


def test_a_spread_alone_fails_i5():
    verdict = judged({"necessity resample": 0.6})[0].verdicts["I5"]
    assert verdict.outcome == "fail" and "0.60 to 0.90" in verdict.reason


STEPS = {"checkpoint:a": {"step": 600}, "checkpoint:b": {"step": 1000, "origin": "given"}}
COUNTERFACTUALS = {
    "sufficiency mean counterfactual:a": 0.9,
    "sufficiency mean counterfactual:b": -0.15,
}


@pytest.mark.parametrize(
    ("arguments", "caution"),
    [
        ({"changes": {"sufficiency": (0.75, 0.6, 0.9)}}, "I2 is not decisive"),
        ({"changes": {"random_necessity": (0.02, -0.1, 0.1)}}, "I1 is not decisive"),
        (
            {"changes": {"necessity_difference mean control:c": (0.7, -0.1, 1)}},
            "I3 is not decisive",
        ),
        ({"thresholds": Thresholds(sufficiency=0.5)}, "sufficiency 0.50 (default 0.70)"),
        ({"changes": INVERTED}, "inverted"),
        ({"changes": {"sufficiency mean template:a": 0.1}}, "does not replicate across templates"),
        ({"changes": {"specificity_normalized mean control:c": 0.8}}, "other side of 1"),
        ({"changes": {"random_necessity": 0.3}}, "random circuits have a necessity of 0.30"),
        ({"changes": {"random_p": 0.13}}, "p = 0.13"),
        ({"changes": {"faithfulness": 0.6}}, "Faithfulness is only 0.60"),
        ({"changes": {"sufficiency": 1.4}}, "outdoes the model"),
        ({"changes": {"necessity_frozen_norm": 0.0}}, "frozen norms"),
        ({"contexts": list(STEPS), "context_columns": STEPS}, "twofold"),
        ({"contexts": list(STEPS), "context_columns": STEPS}, "a circuit of their own"),
        ({"context_columns": {"seed:b": {"origin": "proposed"}}}, "not that it is the same one"),
        ({"changes": COUNTERFACTUALS}, "R is 0.90 against 'a' and -0.15 against 'b'"),
    ],
)
def test_cautions(arguments, caution):
    assert caution in judged(**arguments)[1]


def test_a_sound_claim_has_no_caution_even_if_frozen_norms_diverge():
    judgement, found = judged({"necessity_frozen_norm": nan})
    assert (outcomes(judgement), found) == ("ppppp", "")


def test_numbers_never_seem_to_contradict_their_verdict():
    assert number(0.6996, 0.7) == "0.6996"
    assert number(-0.001) == "0.00"
    assert interval(2.5, inf) == "at least 2.50"


def test_cross_entropy_bands_and_flags():
    bands = [cross_entropy.band(nats) for nats in (0.05, 0.3, 0.5, 2.0, 3.4, nan)]
    assert bands == ["not necessary", "minor", "significant", "significant", "critical", None]

    def flags(zero, mean, spread=0.0):
        estimates = Estimates()
        for quantity, method, nats in (
            ("", "zero", zero),
            ("", "mean", mean),
            ("_sd", "zero", spread),
        ):
            estimates.add(f"ce_delta{quantity}", method, "all", nats, 9)
        return " ".join(cross_entropy.flags(estimates, "zero", "all", ["mean", "zero"]))

    assert "twice" in flags(0.5, 0.2) and "varies" in flags(0.3, 0.2, spread=0.4)
    assert flags(0.09, 0.01) == flags(0.35, 0.2) == ""
