"""The ablation methods. docs/method.md defines each."""

from collections.abc import Sequence
from typing import Literal

Method = Literal[
    "zero", "mean", "mean_clean", "mean_global", "resample", "resample_shuffled", "optimal"
]
OPTIMAL: Method = "optimal"

NODE_DEFAULTS: tuple[Method, ...] = ("mean", "resample", "zero")
EDGE_DEFAULTS: tuple[Method, ...] = ("resample", "mean", "zero")
NO_COUNTERFACTUAL_DEFAULTS: tuple[Method, ...] = ("mean_global", "resample_shuffled", "zero")
CORPUS_METHODS: tuple[Method, ...] = ("zero", "mean_global")
DONORS = 5


def default_methods(is_edges: bool, has_counterfactuals: bool) -> tuple[Method, ...]:
    if not has_counterfactuals:
        return NO_COUNTERFACTUAL_DEFAULTS
    return EDGE_DEFAULTS if is_edges else NODE_DEFAULTS


def family(method: str) -> str:
    """zero, mean, resample or optimal."""
    return method.partition("_")[0]


def reads_counterfactuals(method: str) -> bool:
    return method not in ("zero", "mean_clean", OPTIMAL)


def without_stress_test(methods: Sequence[str]) -> list[str]:
    """Leaves zero out beside both mean and resample, since it breaks nearly any model."""
    has_both = {"mean", "resample"} <= {family(method) for method in methods}
    return [method for method in methods if not (method == "zero" and has_both)]


def compared(methods: Sequence[str]) -> list[str]:
    """Those that I5 compares: none with one family, and otherwise always the primary one."""
    if len({family(method) for method in methods}) < 2:
        return []
    primary = methods[0]
    return [primary, *(other for other in without_stress_test(methods) if other != primary)]
