"""Numbers and lists as people read them."""

from collections.abc import Iterable
from math import inf, isinf, isnan

SCOPE_OF_AUDIT = (
    "This scorecard speaks of internal validity alone, not of external, measurement, construct or "
    "interpretive validity. Cross-entropy delta shows necessity, not sufficiency."
)
CRITERIA = {
    "I1": "necessity",
    "I2": "sufficiency",
    "I3": "specificity",
    "I4": "consistency",
    "I5": "confound control",
}


def number(value: float, beside: float | None = None) -> str:
    """Two decimals, or as many as it takes to show which side of a threshold it is on."""
    if isnan(value):
        return "n/a"
    if isinf(value):
        return "+inf" if value > 0 else "-inf"
    digits = 2 if abs(value) < 1000 else 0
    while beside is not None and digits < 12:
        if _side(round(value, digits), beside) == _side(value, beside):
            break
        digits += 1
    return f"{value:z.{digits}f}"


def _side(value: float, limit: float) -> tuple[bool, bool]:
    return value < limit, value > limit


def threshold(value: float) -> str:
    return f"{value:.2f}" if round(value, 2) == value else f"{value:g}"


def interval(low: float, high: float, beside: float | None = None) -> str:
    if isnan(low) or isnan(high):
        return ""
    if high == inf and not isinf(low):
        return f"at least {number(low, beside)}"
    return f"[{number(low, beside)}, {number(high, beside)}]"


def listed(words: Iterable[str]) -> str:
    *rest, last = words
    return f"{', '.join(rest)} and {last}" if rest else last


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def size(count: int) -> str:
    """Of bytes."""
    power = min(3, max(0, (count.bit_length() - 1) // 10))
    return f"{count / 1024**power:,.{1 if power else 0}f} {('B', 'KB', 'MB', 'GB')[power]}"
