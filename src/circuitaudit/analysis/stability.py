"""How much a selection of parts depends on the prompts that it was made on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from circuitaudit.analysis.bootstrap import Bootstrap
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.scores import Values
from circuitaudit.circuits.ranking import Ranking

RESAMPLES = 200


def add_stability(
    out: Estimates,
    method: str,
    claimed: Sequence[str],
    names: Sequence[str],
    by_prompt: Values,
    bootstrap: Bootstrap,
    signed: bool,
) -> None:
    """`by_prompt` is [prompts, names]. Each resample selects as many parts as are claimed."""
    selections: Counter[str] = Counter()
    overlaps = []
    for scores in bootstrap.totals(by_prompt)[1:]:
        selected = set(map(str, Ranking(names, scores, signed).top(len(claimed))))
        selections.update(selected)
        if selected:  # or else there are too few rows to resample
            overlaps.append(len(selected.intersection(claimed)) / len(selected.union(claimed)))
    rows = bootstrap.size.rows
    out.add_value("stability", method, "all", float(np.mean(overlaps or [np.nan])), rows)
    for name in sorted({*claimed, *selections}) if overlaps else []:
        scope = f"edge:{name}" if "->" in name else f"node:{name}"
        out.add_value("selection_share", method, scope, selections[name] / len(overlaps), rows)
