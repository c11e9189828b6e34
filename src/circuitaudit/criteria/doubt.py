"""Whether the evidence settles a condition, and how much more would if it does not."""

from collections.abc import Iterable
from dataclasses import dataclass
from math import ceil, inf, isfinite, isinf

from circuitaudit.analysis.estimates import Estimate, for_comparison

FEWEST_UNITS = 10  # and draws
# An estimate sits on its threshold if it would take over this many times the evidence to leave it.
MOST_GROWTH = 100


@dataclass(frozen=True)
class Doubt:
    """The totals that would settle a condition. 0 asks for no more, and inf means that none would.

    Both are 0 where the doubt has no interval behind it to work a count out from.
    """

    units: float = 0
    draws: float = 0

    @property
    def is_on_threshold(self) -> bool:
        return isinf(self.units + self.draws)


def doubt_of(estimate: Estimate, threshold: float, is_above: bool) -> Doubt | None:
    """None if the whole interval is on the given side of the threshold, with enough units."""
    needed = _needed(estimate, threshold, is_above)
    if estimate.units < FEWEST_UNITS:
        return Doubt(units=max(needed or 0, FEWEST_UNITS))
    return None if needed is None else Doubt(units=needed)


def doubt_of_baseline(
    random: Estimate, threshold: float, is_above: bool, draws: int
) -> Doubt | None:
    """The same for random necessity, whose `units` are the fewer of its prompts and its draws."""
    doubt = doubt_of(random, threshold, is_above)
    if doubt and random.units == draws:
        doubt = Doubt(draws=doubt.units)
    return of_all([doubt, too_few_draws(draws)])


def too_few_draws(draws: int) -> Doubt | None:
    return Doubt(draws=FEWEST_UNITS) if draws < FEWEST_UNITS else None


def of_all(doubts: Iterable[Doubt | None]) -> Doubt | None:
    """For a verdict that needs every one of its conditions settled."""
    unsettled = [doubt for doubt in doubts if doubt]
    if not unsettled:
        return None
    return Doubt(max(doubt.units for doubt in unsettled), max(doubt.draws for doubt in unsettled))


def of_any(doubts: Iterable[Doubt | None]) -> Doubt | None:
    """For a verdict that one settled condition decides. The cheapest to settle is named."""
    listed = list(doubts)
    unsettled = [doubt for doubt in listed if doubt]
    if None in listed:
        return None
    return min(unsettled, key=lambda doubt: doubt.units + doubt.draws or inf)


def _needed(estimate: Estimate, threshold: float, is_above: bool) -> float | None:
    """How many units would bring the interval clear of the threshold. None if it is clear."""
    is_clear = estimate.low > threshold if is_above else estimate.high < threshold
    if is_clear:
        return None
    half_width = (estimate.high - estimate.low) / 2
    if not isfinite(half_width):
        return 0
    distance = abs(estimate.value - threshold)
    growth = for_comparison((half_width / distance) ** 2) if distance else inf
    if growth > MOST_GROWTH:
        return inf
    # A lopsided interval can reach the threshold from further away than its half-width.
    return _rounded_up(max(estimate.units * growth, estimate.units + 1))


def _rounded_up(count: float) -> int:
    """To two digits, since it is only a guide."""
    whole = ceil(for_comparison(count))
    later_digits = str(whole)[2:]
    step = 10 ** len(later_digits)
    return ceil(whole / step) * step
