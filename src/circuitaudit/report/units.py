"""Tables and findings for neurons, features and directions. A claim may have thousands."""

from collections.abc import Iterator
from urllib.parse import quote

import pandas as pd

from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.report.cells import Grid, shown, text
from circuitaudit.report.parts import described
from circuitaudit.report.results import ClaimResults
from circuitaudit.wording import number

NEURONPEDIA = "https://www.neuronpedia.org/"
NAMED_IN_A_LAYER = 3
MOST_RANKED = 30


def neuronpedia_links(results: ClaimResults) -> dict[str, str]:
    known = results["parts"].dropna(subset="neuronpedia")
    ids = zip(known["part"], known["neuronpedia"], strict=True)
    return {part: NEURONPEDIA + quote(name) for part, name in ids}


def _largest_first(results: ClaimResults) -> pd.DataFrame:
    """By the size of their necessity alone where that was measured, and then by push."""
    alone = results.scoped("necessity", "node")
    sizes = {part: abs(estimate.value) for part, estimate in alone.items()}
    parts = results["parts"]
    parts = parts.assign(size=parts["part"].map(sizes).astype(float))
    return parts.sort_values(["size", "push"], ascending=False, kind="stable")


def layers_grid(results: ClaimResults) -> Grid:
    rows = []
    for _, parts in _largest_first(results).groupby("layer", dropna=False):
        layer = parts["layer"].iloc[0]
        largest = parts["part"].head(NAMED_IN_A_LAYER).tolist()
        where = "every" if pd.isna(layer) else f"{layer:.0f}"
        rows.append([where, described(parts["part"]), ", ".join(largest)])
    return Grid(["Layer", "Parts", "Largest"], rows)


def largest_grid(results: ClaimResults) -> Grid:
    rows = []
    for part in _largest_first(results).head(MOST_RANKED).to_dict("records"):
        scope = f"node:{part['part']}"
        firing = results.estimates.get("firing_share", scope=scope)
        rows.append(
            [
                part["part"],
                shown(results.get("necessity", scope)),
                "" if pd.isna(part["push"]) else f"{part['push']:.3g}",
                "" if firing.is_missing else f"{100 * firing.value:.3g}%",
                text(part["neuronpedia"]),
            ]
        )
    header = ["Part", "Necessity alone", "Push", "Fires on", "Neuronpedia"]
    filled = [column for column in range(len(header)) if any(row[column] for row in rows)]
    return Grid([header[at] for at in filled], [[row[at] for at in filled] for row in rows])


def dictionaries_grid(results: ClaimResults) -> Grid:
    active = results.estimates.scoped("active_features", NO_METHOD, "dictionary")
    fits = results.estimates.scoped("unexplained_variance", NO_METHOD, "dictionary")
    rows = [[name, number(fit.value), f"{active[name].value:.1f}"] for name, fit in fits.items()]
    return Grid(["Dictionary", "Variance unexplained", "Features active on a token"], rows)


def unit_findings(results: ClaimResults) -> Iterator[str]:
    errors = results.get("error_necessity")
    if errors.n:
        yield (
            "A dictionary's error is what its features fail to rebuild. The errors' necessity is "
            f"{shown(errors)}, and the circuit's is {shown(results.get('necessity'))}."
        )
    if results.is_mediator and results.get("sufficiency").n:
        recovered = shown(results.get("sufficiency"))
        yield f"R, with all else at its site ablated, is {recovered}. No verdict uses it."
    errors_live = results.get("sufficiency", "complement:features")
    if errors_live.n:
        recovered = shown(results.get("sufficiency"))
        yield f"R is {recovered}, and {shown(errors_live)} with every error left live."
    push = results.get("random_push")
    if not push.is_missing:
        yield f"The random circuits push the model {number(push.value)} times as far as this one."
    read = results.estimates.get("restoration_read")
    if read.n:
        yield f"The part of the direction that the MLP's output reads restores {shown(read)}."
