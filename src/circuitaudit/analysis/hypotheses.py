"""The five hypothesis tests of Shi et al. 2024. Each p-value is NaN if a score is."""

import numpy as np
from scipy.special import bdtr, bdtrc

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.evidence import part_scope
from circuitaudit.analysis.scores import Scores, Values, named
from circuitaudit.circuits.parts import Circuit

TIE = 1e-4
EQUIVALENCE_MARGIN = 0.1
SHARE = 0.9
PERMUTATIONS = 1000
INDEPENDENCE_PROMPTS = 1000  # the test's cost grows with the square of this


def add_tests(out: Estimates, method: str, circuit: Circuit, scores: Scores, seed: int) -> None:
    model = scores["intact"]
    out.add_value("equivalence_p", method, "all", *equivalence(scores["isolation"], model))
    out.add_value("independence_p", method, "all", *independence(scores["knockout"], model, seed))
    _add_against_random(out, method, scores)
    _add_minimality(out, method, circuit, scores)


def _add_against_random(out: Estimates, method: str, scores: Scores) -> None:
    model = scores["intact"]
    # Distances are negated for sufficiency, where the circuit should be the closer one.
    alone = [-distance(draw, model) for draw in named(scores, "random_alone:").values()]
    knocked_out = [distance(draw, model) for draw in named(scores, "random_knockout:").values()]
    if alone:
        p = beats(-distance(scores["isolation"], model), alone)
        out.add_value("sufficiency_p", method, "all", p, len(alone))
        p = beats(distance(scores["knockout"], model), knocked_out)
        out.add_value("partial_necessity_p", method, "all", p, len(knocked_out))


def _add_minimality(out: Estimates, method: str, circuit: Circuit, scores: Scores) -> None:
    alone = scores["isolation"]
    needless = [
        distance(larger, scores.get(f"deflated:{draw}", alone))
        for draw, larger in named(scores, "inflated:").items()
    ]
    if not needless:
        return
    for part in circuit.parts:
        p = falls_short(distance(alone, scores[f"without:{part}"]), needless)
        corrected = float(np.minimum(1.0, p * len(circuit.parts)))
        out.add_value("minimality_p", method, part_scope(circuit, part), corrected, len(needless))


def distance(first: Values, second: Values) -> float:
    return float(np.mean((first - second) ** 2))


def _wins(observed: float, draws: list[float]) -> float:
    if np.isnan([observed, *draws]).any():
        return np.nan
    return sum(observed > draw for draw in draws)


def beats(observed: float, draws: list[float]) -> float:
    """Null: `observed` exceeds a draw at most 90% of the time."""
    return float(bdtrc(_wins(observed, draws) - 1, len(draws), SHARE))


def falls_short(observed: float, draws: list[float]) -> float:
    """Null: `observed` exceeds a draw at least 90% of the time."""
    return float(bdtr(_wins(observed, draws), len(draws), SHARE))


def equivalence(alone: Values, model: Values) -> tuple[float, int]:
    """Null: the chance that `alone` is the higher is within 0.1 of a half. Also gives n."""
    differences = alone - model
    if np.isnan(differences).any():
        return np.nan, len(differences)
    untied = differences[np.abs(differences) >= TIE]
    count = len(untied)
    higher = int((untied > 0).sum())
    fewer = min(higher, count - higher)
    chance = 0.5 + EQUIVALENCE_MARGIN
    both_tails = bdtr(fewer, count, chance) + bdtrc(count - fewer - 1, count, chance)
    return min(1.0, float(both_tails)), count


def independence(first: Values, second: Values, seed: int) -> tuple[float, int]:
    """HSIC by permutation. With the number of prompts used."""
    if np.isnan([first, second]).any():
        return np.nan, len(first)
    rng = np.random.default_rng(seed)
    rows = rng.permutation(len(first))[:INDEPENDENCE_PROMPTS]
    ours = _centred_kernel(first[rows])
    theirs = _centred_kernel(second[rows])
    orders = (rng.permutation(len(rows)) for _ in range(PERMUTATIONS))
    shuffled = np.array([np.vdot(ours, theirs[order][:, order]) for order in orders])
    reached = (shuffled >= np.vdot(ours, theirs) - 1e-12).sum()
    return (1 + reached) / (1 + PERMUTATIONS), len(rows)


def _centred_kernel(values: Values) -> Values:
    gaps = np.abs(values[:, None] - values)
    if gaps.max() < TIE:  # a constant: its rounding errors must not count as dependence
        return np.zeros_like(gaps)
    kernel = np.exp(-0.5 * (gaps / np.median(gaps[gaps > 0])) ** 2)
    return kernel - kernel.mean(0) - kernel.mean(1, keepdims=True) + kernel.mean()
