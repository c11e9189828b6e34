"""The methods paragraph, in plain text, from the settings that the run really used."""

from collections.abc import Callable, Iterator, Sequence

from circuitaudit.methods import DONORS, compared
from circuitaudit.report.cells import text
from circuitaudit.report.results import ClaimResults
from circuitaudit.report.untested import EVIDENCE_NAMES
from circuitaudit.storage.tables import Tables
from circuitaudit.wording import counted, listed, threshold

METHODS = {
    "zero": "0",
    "mean": "its mean at that position over the counterfactuals of the same template and length",
    "mean_clean": "its mean at that position over the prompts of the same template and length",
    "mean_global": "its mean over the counterfactuals' tokens, the first position apart",
    "resample": "its value on the prompt's own counterfactual",
    "resample_shuffled": f"its value on other prompts' counterfactuals ({DONORS} donors)",
}
METRICS = {
    "logit_diff": "logit difference",
    "prob_diff": "probability difference",
    "answer_prob": "answer probability",
    "accuracy": "accuracy",
}


def methods_sentences(tables: Tables, claims: Sequence[ClaimResults]) -> Iterator[str]:
    study, limits = tables.study, {k: threshold(v) for k, v in tables.study["thresholds"].items()}
    version = tables.provenance["packages"].get("circuitaudit", "")
    yield f"We audited {counted(len(claims), 'claim')} with circuitaudit {version}".strip() + "."
    for own in claims:
        yield _subject(own)
    if tables.failed:
        yield f"The run gave no results for {listed(tables.failed)}."
    used = dict.fromkeys(method for own in claims for method in own.methods)
    replacements = "; ".join(f"under {method} ablation, {METHODS[method]}" for method in used)
    yield f"An ablated activation becomes: {replacements}."
    yield from _grouped(claims, _ablations)
    yield (
        "Necessity is one minus the ratio of the mean score with the circuit ablated to the intact "
        "model's, and R is that ratio with the circuit's complement ablated."
    )
    yield from _grouped(claims, _complement)
    yield from _grouped(claims, _random)
    yield from _grouped(claims, _controls)
    yield from _grouped(claims, _contexts)
    yield (
        f"I1 passes when necessity exceeds {limits['necessity']} and that of random circuits "
        f"averages under {limits['random']}; I2 when R is at least {limits['sufficiency']} (it is "
        "untested if R reaches that with the circuit ablated too); I3 when necessity on the task "
        f"exceeds {limits['necessity']} and its ratio to that on a control exceeds "
        f"{limits['specificity']}; I4 when, on two of three axes, whichever of I1 and I2 passed "
        "overall passes in at least 80% of the contexts; and I5 when the compared methods agree on "
        f"I1 and I2, and neither necessity nor R spreads by more than {limits['method_spread']}."
    )
    yield (
        "Verdicts rest on point estimates. Intervals are 95% paired percentile bootstrap intervals "
        f"from {study['bootstrap']:,} resamples (seed {study['seed']}) of the prompts, or of their "
        "clusters where a task names them."
    )
    yield from _grouped(claims, _evidence)
    yield from _grouped(claims, _backend)


def _grouped(
    claims: Sequence[ClaimResults], describe: Callable[[ClaimResults], str]
) -> Iterator[str]:
    """One sentence for all the claims that share a setting."""
    names: dict[str, list[str]] = {}
    for own in claims:
        names.setdefault(describe(own), []).append(own.name)
    for clause, sharing in names.items():
        if len(names) == 1:
            yield f"{clause[0].upper()}{clause[1:]}."
        else:
            yield f"For {listed(sharing)}, {clause}."


def _subject(own: ClaimResults) -> str:
    claim = own.claim
    revision = f" (revision {claim['revision'][:12]})" if text(claim["revision"]) else ""
    proposed = ", proposed on separate discovery prompts," if claim["proposed"] else ""
    return (
        f"The claim {own.name} is a circuit of {counted(len(claim['circuit'].split()), own.part)}"
        f"{proposed} in {claim['model']}{revision}, scored by {METRICS[claim['metric']]} on "
        f"{counted(claim['prompts'], 'prompt')} of {claim['task']}."
    )


def _ablations(own: ClaimResults) -> str:
    clause = f"the verdicts of I1 to I4 are under {own.primary} ablation"
    methods = compared(own.methods)
    clause += f", and I5 compares {listed(methods)}" if methods else ", and I5 is untested"
    if others := [method for method in own.methods[1:] if method not in methods]:
        clause += f" ({listed(others)} ablation is only reported)"
    return clause


def _complement(own: ClaimResults) -> str:
    if own.claim["is_edges"]:
        return "the complement is every other edge"
    if own.claim["complement"] == "all":
        return "the complement is every other head and MLP, by position, with the embeddings live"
    return "the complement is every other head, by position, with the MLPs and embeddings live"


def _random(own: ClaimResults) -> str:
    if not (draws := own.get("random_p").n):
        return "no random circuit was drawn"
    like = "size and positions"
    if own.claim["is_edges"]:
        like = "shape"
    elif own.claim["random_match"] == "layer":
        like = "size, positions and, where possible, layers"
    return f"the baseline is {counted(draws, 'random circuit')} of the same {like}"


def _controls(own: ClaimResults) -> str:
    names = own["controls"]["control"].tolist()
    if not names:
        return "there is no control task"
    return f"the control {'task is' if len(names) == 1 else 'tasks are'} {listed(names)}"


def _contexts(own: ClaimResults) -> str:
    contexts = own["contexts"]
    counting = contexts[contexts["counted"]]
    tested = []
    for axis, rows in counting.groupby("axis", sort=False):
        origins = sorted(set(rows["origin"].dropna()) - {"claim"})
        how = f" (with {listed(origins)} circuits)" if origins else ""
        if len(rows) > 1:
            tested.append(counted(len(rows), str(axis)) + how)
    if not tested:
        return "no axis of consistency has two contexts that count"
    return f"consistency is measured over {listed(tested)}"


def _evidence(own: ClaimResults) -> str:
    curve = f"faithfulness against size ({own.part}s ranked by {own.claim['rank']} score)"
    names = EVIDENCE_NAMES | {"size_curve": curve}
    measured = ["cross-entropy delta", *(names[asked] for asked in own.spec["evidence"])]
    return f"we also measured {listed(measured)}, which the verdicts do not use"


def _backend(own: ClaimResults) -> str:
    return f"the model ran in {own.claim['dtype']} on the {own.claim['backend']} backend"
