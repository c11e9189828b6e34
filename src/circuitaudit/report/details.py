"""The tables that the report adds to a claim's card, as plain text."""

from collections.abc import Iterator
from math import inf

from circuitaudit.analysis.estimates import Estimate
from circuitaudit.criteria.specificity import Comparison
from circuitaudit.report.cells import Grid, shown, text
from circuitaudit.report.results import ClaimResults
from circuitaudit.wording import counted

LEVEL = 0.05
NULLS = {
    "equivalence_p": (
        "Equivalence",
        "The chance that the circuit alone outscores the model on a prompt is within 0.1 of a "
        "half.",
        "untied prompt",
        "against",
    ),
    "independence_p": (
        "Independence",
        "With the circuit ablated, the prompts' scores are independent of the model's.",
        "prompt",
        "against",
    ),
    "sufficiency_p": (
        "Sufficiency",
        "The circuit alone is closer to the model than a random one at most 90% of the time.",
        "draw",
        "for",
    ),
    "partial_necessity_p": (
        "Partial necessity",
        "Ablating the circuit moves the model further than ablating a random one at most 90% of "
        "the time.",
        "draw",
        "for",
    ),
}
RANDOM_NULL = "The circuit is no more necessary than a random one of its size."
MINIMALITY_NULL = (
    "Removing the part moves the circuit further than removing a needless part does, at least 90% "
    "of the time."
)


def p_value(estimate: Estimate) -> str:
    """Never rounded to zero, nor to the level that it is judged at."""
    if estimate.is_missing:
        return "n/a"
    p = estimate.value
    if p < 0.001:
        return "< 0.001"
    digits = next((d for d in range(3, 9) if p == LEVEL or round(p, d) != LEVEL), 9)
    return f"{p:.{digits}f}"


def controls_grid(results: ClaimResults) -> Grid:
    rows = []
    for control in results["controls"].to_dict("records"):
        for method in results.methods:
            comparison = Comparison.of(
                results.estimates, method, control["control"], control["everywhere"]
            )
            against = (comparison.control, comparison.ratio, comparison.normalised)
            values = [shown(estimate) if comparison.can_do else "n/a" for estimate in against]
            rows.append([comparison.name, method, shown(comparison.task), *values])
    header = ["Necessity on task", "Necessity on control", "Ratio", "Normalised ratio"]
    return Grid(["Control", "Method", *header], rows)


def control_notes(results: ClaimResults) -> Iterator[str]:
    for control in results["controls"].to_dict("records"):
        name = control["control"]
        note = f"{name}: {text(control['related_because']) or 'No reason is given for it.'}"
        if not results.estimates.does_the_task(f"control:{name}"):
            note += " The model does not do it, so it tests nothing."
        if control["everywhere"]:
            note += " It lacks the circuit's positions, so both tasks are ablated at all positions."
        yield note


def evidence_grid(results: ClaimResults) -> Grid:
    ranked = f"{results.part}s ranked by {results.claim['rank']} score"
    worst = counted(results.get("sufficiency_worst_tenth").n, "prompt")
    measures = {
        "faithfulness": ("Faithfulness", "R, rescaled so that ablating the circuit too gives 0."),
        "kl_divergence": (
            "KL divergence",
            "Of the circuit alone from the model, in nats, over the next token.",
        ),
        "top1_agreement": (
            "Top-1 agreement",
            "The share of prompts where the circuit alone has the model's top token.",
        ),
        "sufficiency_worst_tenth": (
            "R, worst tenth",
            f"On the {worst} where the circuit alone falls furthest below the model.",
        ),
        "kl_divergence_worst_tenth": (
            "KL, worst tenth",
            f"On the {worst} with the largest divergence.",
        ),
        "incompleteness_max": (
            "Incompleteness, largest",
            "The gap between the circuit alone and the model when both lose the same parts, as a "
            "share of the model's score. Small is complete.",
        ),
        "incompleteness_mean": ("Incompleteness, mean", "The same, over all the subsets tried."),
        "cpr": ("CPR", f"The area under faithfulness against size, with {ranked}."),
        "cmd": ("CMD", "The area between that curve and 1. Small is good."),
    }
    rows = [
        [name, shown(results.get(quantity)), meaning]
        for quantity, (name, meaning) in measures.items()
        if results.get(quantity).n
    ]
    rows += [
        [f"Incompleteness, {subset}", shown(gap), "With that role's parts removed."]
        for subset, gap in results.scoped("incompleteness", "subset").items()
        if subset.startswith("role ")
    ]
    return Grid(["Measure", "Estimate [95%]", "Meaning"], rows)


def tests_grid(results: ClaimResults) -> Grid:
    rows = []
    for method in results.methods:
        if (p := results.estimates.get("random_p", method)).n:
            found = _outcome(p, "for")
            if 1 / (1 + p.n) > LEVEL:
                found = "too few draws to reject"
            name = f"Random circuits, {method}"
            rows.append([name, RANDOM_NULL, p_value(p), counted(p.n, "draw"), found])
    for quantity, (name, null, unit, side) in NULLS.items():
        p = results.get(quantity)
        if p.n or not p.is_missing:  # with every prompt tied, equivalence has p = 1 and n = 0
            rows.append([name, null, p_value(p), counted(p.n, unit), _outcome(p, side)])
    if parts := results.scoped("minimality_p", results.part):
        known = [p for p in parts.values() if not p.is_missing]
        least = min(known, key=lambda p: p.value, default=next(iter(parts.values())))
        found = _outcome(least, "against")
        if least.value <= LEVEL:
            rejected = sum(p.value <= LEVEL for p in known)
            found = f"rejected for {rejected:,} of {counted(len(known), results.part)}: not minimal"
        name = "Minimality (smallest p, Bonferroni-corrected)"
        rows.append([name, MINIMALITY_NULL, p_value(least), counted(least.n, "draw"), found])
    return Grid(["Test", "Null hypothesis", "p", "From", f"At {LEVEL}"], rows)


def _outcome(p: Estimate, side: str) -> str:
    if p.is_missing:
        return "no finite score"
    return f"rejected: evidence {side} the claim" if p.value <= LEVEL else "not rejected"


def nodes_grid(results: ClaimResults) -> Grid:
    return _ranked(["Part", "Necessity alone"], results.scoped("necessity", "node"))


def backups_grid(results: ClaimResults) -> Grid:
    backups = results.scoped("backup", "node")
    known = {head: rise for head, rise in backups.items() if not rise.is_missing}
    return _ranked(["Head", "Backup"], known)


def _ranked(header: list[str], by_name: dict[str, Estimate]) -> Grid:
    """The largest first, of either sign."""
    order = sorted(by_name, key=lambda n: inf if by_name[n].is_missing else -abs(by_name[n].value))
    return Grid(header, [[name, shown(by_name[name])] for name in order])


def minimality_grid(results: ClaimResults) -> Grid:
    """The parts of least use first."""
    columns = {
        title: (measured, form)
        for title, quantity, form in (
            ("Minimality", "minimality", shown),
            ("p", "minimality_p", p_value),
        )
        if (measured := results.scoped(quantity, results.part))
    }
    first = next((measured for measured, _ in columns.values()), {})
    order = sorted(first, key=lambda part: inf if first[part].is_missing else first[part].value)
    rows = [
        [part, *(form(measured[part]) for measured, form in columns.values())] for part in order
    ]
    return Grid([results.part.capitalize(), *columns], rows)
