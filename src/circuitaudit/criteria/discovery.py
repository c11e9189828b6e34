"""The cautions that come from a rival circuit, and from an unstable selection of parts."""

from collections.abc import Iterator
from dataclasses import replace

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria import sufficiency
from circuitaudit.criteria.setup import Setup
from circuitaudit.wording import number

STABLE_OVERLAP = 0.5


def discovery_cautions(estimates: Estimates, setup: Setup) -> Iterator[str]:
    rival = sufficiency.judge(
        estimates, setup.primary, replace(setup, covered_share=0), "circuit:rival"
    )
    if rival.passed and estimates.does_the_task():
        recovered = number(rival.estimate.value, setup.thresholds.sufficiency)
        yield (
            f"A rival circuit, made of other parts, passes I2 too (R is {recovered}), so this one "
            "is not the only one that suffices."
        )
    overlap = estimates.get("stability", setup.primary).value
    if overlap < STABLE_OVERLAP:
        yield (
            "The top parts on resampled discovery rows overlap the circuit by only "
            f"{number(overlap, STABLE_OVERLAP)} (Jaccard), so other prompts or scores would give "
            "other parts."
        )
