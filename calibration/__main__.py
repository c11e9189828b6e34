"""make calibrate: does the scorecard tell true circuits from false ones?

Name some of the checks to run only those.
"""

import sys
from collections.abc import Iterator
from pathlib import Path

import circuitaudit
from calibration import cases, planted, thin
from calibration.coverage import Design, coverage
from calibration.false_positives import NEURONS, random_heads, random_neurons

FOLDER = Path("runs/calibration")
RANDOM_CIRCUITS = 100
MOST_PASSING = 0.02
NEURON_CIRCUITS = 100
MOST_NEURON_CIRCUITS_PASSING = 5
SIMULATIONS = 2000
RESAMPLES = 1000
DESIGNS = (Design(5), Design(10), Design(10, cluster_size=5), Design(20), Design(144))
COVERED_FROM_UNITS = 10
LEAST_COVERAGE = 0.92


def known_circuits() -> Iterator[str]:
    every_case = cases.CASES | thin.CASES | planted.CASES
    study = cases.write_study(FOLDER, every_case, **planted.STUDY_KEYS)
    planted.write_inputs(FOLDER)
    thin.write_inputs(FOLDER)
    scorecard = circuitaudit.audit(study, directory=FOLDER).scorecard
    for name, rows in scorecard.groupby("claim", sort=False):
        print(f"{name}: {' '.join(rows['verdict'])}. {rows['summary'].iloc[0]}", flush=True)
    yield from cases.misjudged(scorecard, every_case)


def intervals() -> Iterator[str]:
    for design in DESIGNS:
        shares = coverage(design, SIMULATIONS, RESAMPLES)
        shown = ", ".join(f"{quantity} {share:.1%}" for quantity, share in shares.items())
        print(f"With {design}, the intervals cover: {shown}.", flush=True)
        for quantity, share in shares.items():
            if design.units >= COVERED_FROM_UNITS and share < LEAST_COVERAGE:
                yield f"with {design}, the coverage of {quantity} is too low"


def heads() -> Iterator[str]:
    tally = random_heads(RANDOM_CIRCUITS)
    print(f"Of {RANDOM_CIRCUITS} random circuits of heads in GPT-2: {tally}", flush=True)
    if tally["both"] > MOST_PASSING * RANDOM_CIRCUITS:
        yield "too many random circuits of heads pass I1 and I2"


def neurons() -> Iterator[str]:
    tallies = random_neurons(NEURON_CIRCUITS)
    for (pool, size), tally in tallies.items():
        print(f"Of {NEURON_CIRCUITS} random circuits of {size} {pool} neurons: {tally}", flush=True)
    if tallies["active", NEURONS]["pass I1"] > MOST_NEURON_CIRCUITS_PASSING:
        yield "too many random circuits of active neurons pass I1"


CHECKS = {check.__name__: check for check in (known_circuits, intervals, heads, neurons)}


def main(names: list[str]) -> int:
    faults = [fault for name in names or CHECKS for fault in CHECKS[name]()]
    print("\n".join(faults) or "Calibration holds.")
    return bool(faults)


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
