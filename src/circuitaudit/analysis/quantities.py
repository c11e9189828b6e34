"""The formulas of docs/method.md, on means that the bootstrap has resampled.

A resample may have a baseline of 0. Its ratio is then not finite, which is no error.
"""

import numpy as np

from circuitaudit.analysis.scores import Scores, Values


@np.errstate(all="ignore")
def ratio(numerator: Values, denominator: Values) -> Values:
    return numerator / denominator


def necessity(ablated: Values, full: Values) -> Values:
    return 1 - ratio(ablated, full)


def specificity(task: Values, control: Values) -> Values:
    unbounded = np.where(task > 0, np.inf, -np.inf)
    found = np.where(control > 0, ratio(task, control), unbounded)
    return np.where(np.isfinite(task) & np.isfinite(control), found, np.nan)


@np.errstate(all="ignore")
def of_ablations(means: Scores) -> Scores:
    """By quantity, from the runs `intact`, `knockout`, `empty` and, if it was run, `isolation`."""
    full = means["intact"]
    lost = necessity(means["knockout"], full)
    empty = ratio(means["empty"], full)
    # A counterfactual that reverses the answer doubles the range that resampling can span.
    scale = np.maximum(1, 1 - empty)
    found = {"necessity": lost, "necessity_scaled": lost / scale, "empty_sufficiency": empty}
    if "isolation" in means:
        recovered = ratio(means["isolation"], full)
        found["sufficiency"] = recovered
        found["sufficiency_scaled"] = 1 - (1 - recovered) / scale
        found["faithfulness"] = (recovered - empty) / (1 - empty)
    return found


def normalised_necessity(means: Scores) -> Values:
    """Necessity over that of ablating everything. NaN where that does no harm."""
    of_everything = necessity(means["empty"], means["intact"])
    normalised = ratio(necessity(means["knockout"], means["intact"]), of_everything)
    return normalised if of_everything[0] > 0 else np.full_like(normalised, np.nan)


@np.errstate(all="ignore")
def restoration(restored: Values, means: Scores) -> Values:
    floor = means["counterfactual"]
    return (restored - floor) / (means["intact"] - floor)


@np.errstate(all="ignore")
def spread(statistics: list[Values]) -> Values:
    return np.asarray(np.ptp(statistics, axis=0))
