"""How often a random circuit passes in a real model."""

from collections.abc import Callable

import numpy as np
import pandas as pd

from benchmarks.setup import builtin_prompts, cached_runner, gpt2
from circuitaudit.analysis.bootstrap import Resampling
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scope import Scope
from circuitaudit.analysis.scores import Draws
from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.circuits.complement import HEADS
from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.circuits.random import random_circuit
from circuitaudit.criteria import necessity, sufficiency
from circuitaudit.criteria.setup import Setup
from circuitaudit.criteria.verdict import Verdict
from circuitaudit.engine.intervention import intact, isolation, knockout
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.runner import Runner
from circuitaudit.stages.ablate import ablations
from circuitaudit.stages.measuring import scores_of

PROMPTS = 72
DRAWS = 30
METHOD = "mean"
SETUP = Setup([METHOD])


def random_heads(count: int) -> dict[str, int]:
    """Circuits of the IOI circuit's size and positions, from all of GPT-2's heads.

    Each step runs only for the circuits that could still pass both I1 and I2.
    """
    runner = cached_runner(load_backend("incremental", gpt2()), builtin_prompts("ioi", PROMPTS))
    shape = runner.backend.shape
    rng = np.random.default_rng(0)
    heads = [node for node in all_nodes(shape) if not node.is_mlp]
    labels = [node.positions for node in BUILTIN_CIRCUITS["ioi_wang2022"].circuit.nodes]
    circuits = [
        Circuit.of(
            Node(heads[index].layer, heads[index].head, positions)
            for index, positions in zip(rng.permutation(len(heads)), labels, strict=False)
        )
        for _ in range(count)
    ]
    needed = necessary(runner, circuits)
    alone = runner.measure([intact(), *(isolation(each, METHOD, HEADS) for each in needed)])
    recovered = [scores.mean() / alone[0].mean() for scores in alone[1:]]
    least = SETUP.thresholds.sufficiency
    enough = [each for each, share in zip(needed, recovered, strict=True) if share >= least]
    both = 0
    for circuit in enough:
        drawn = [random_circuit(circuit, shape, 0, draw, "any") for draw in range(DRAWS)]
        both += passes(runner, circuit, drawn, [necessity.judge, sufficiency.judge])
    return {"necessity over 0.10": len(needed), "and R of 0.70": len(enough), "both": both}


def necessary(runner: Runner, circuits: list[Circuit]) -> list[Circuit]:
    """Those whose knockout hurts enough for I1."""
    full, *ablated = runner.measure([intact(), *(knockout(each, METHOD) for each in circuits)])
    return [
        circuit
        for circuit, scores in zip(circuits, ablated, strict=True)
        if 1 - scores.mean() / full.mean() > SETUP.thresholds.necessity
    ]


def passes(
    runner: Runner,
    circuit: Circuit,
    drawn: list[Circuit],
    judges: list[Callable[[Estimates, str, Setup], Verdict]],
) -> bool:
    """By the point estimates, decisive or not."""
    baseline = scores_of(runner, {"intact": intact()})
    runs = scores_of(runner, ablations(circuit, METHOD, "auto"))
    random = np.column_stack(runner.measure([knockout(each, METHOD) for each in drawn]))
    draws = Draws(np.arange(len(drawn)), random, np.ones(random.shape, dtype=bool))
    prompts = pd.DataFrame({"tokens": [np.array(row.tokens) for row in runner.rows], "cluster": ""})
    sample = Sample(prompts, baseline, {METHOD: runs}, {METHOD: draws})
    out = Estimates()
    Scope(out, "all", sample, Resampling(100, seed=0)).add_ablations(METHOD)
    return all(judge(out, METHOD, SETUP).passed for judge in judges)
