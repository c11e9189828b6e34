"""What was found on the discovery rows, in sentences."""

from collections.abc import Iterator

from circuitaudit.report.cells import shown
from circuitaudit.report.results import ClaimResults
from circuitaudit.wording import counted, listed, number

NAMED_PARTS = 12


def discovery_findings(results: ClaimResults) -> Iterator[str]:
    for found in results["found_circuits"].to_dict("records"):
        kind = found["kind"]
        where = f"It is in results/{found['file']}."
        if kind == "proposed":
            yield f"The proposed circuit is in results/{found['file']}."
        elif kind == "repaired":
            changes = f"adds {_some_of(found['added'])} and removes {_some_of(found['removed'])}"
            yield f"Repair {changes}. {_measured(results, kind)} {where}"
        else:
            yield f"The rival is {_some_of(found['circuit'])}. {_measured(results, kind)} {where}"
    overlap = results.get("stability")
    if not overlap.is_missing:
        yield (
            "The top parts on resampled discovery rows overlap the circuit by "
            f"{number(overlap.value)} (Jaccard)."
        )


def _measured(results: ClaimResults, kind: str) -> str:
    necessity = shown(results.get("necessity", f"circuit:{kind}"), results.limit("I1"))
    recovered = shown(results.get("sufficiency", f"circuit:{kind}"), results.limit("I2"))
    return f"Its necessity is {necessity} and its R is {recovered}."


def _some_of(circuit: str) -> str:
    parts = circuit.split()
    if len(parts) > NAMED_PARTS:
        return counted(len(parts), "part")
    return listed(parts) if parts else "nothing"
