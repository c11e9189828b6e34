"""How often a random circuit of the IOI circuit's size passes both I1 and I2 in GPT-2."""

from collections.abc import Callable

import numpy as np

from benchmarks.setup import builtin_prompts, cached_runner, gpt2
from circuitaudit.analysis.bootstrap import Bootstrap
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.quantities import add_ablations
from circuitaudit.analysis.scores import Scores
from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.criteria import necessity, sufficiency
from circuitaudit.criteria.verdict import Verdict
from circuitaudit.engine.intervention import knockout
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.runner import Runner
from circuitaudit.stages.ablate import ablations
from circuitaudit.stages.activations import BASELINES
from circuitaudit.stages.measuring import scores_of
from circuitaudit.stages.random_baseline import random_knockout
from circuitaudit.study.thresholds import Thresholds

PROMPTS = 144
DRAWS = 30


def false_positives(count: int) -> dict[str, int]:
    """The heads come from the whole model, IOI's own included, and take IOI's position labels."""
    runner = cached_runner(load_backend("incremental", gpt2()), builtin_prompts("ioi", PROMPTS))
    shape, rng = runner.backend.shape, np.random.default_rng(0)
    heads = [node for node in all_nodes(shape) if not node.is_mlp]
    labels = [node.positions for node in BUILTIN_CIRCUITS["ioi_wang2022"].circuit.nodes]
    circuits = [
        Circuit.of(
            Node(heads[index].layer, heads[index].head, positions)
            for index, positions in zip(rng.permutation(len(heads)), labels, strict=False)
        )
        for _ in range(count)
    ]
    # Each step runs only for the circuits that could still pass both.
    limits, baseline = Thresholds(), scores_of(runner, BASELINES)
    knockouts = runner.measure([knockout(circuit, "mean") for circuit in circuits])
    necessities = [1 - scores.mean() / baseline["intact"].mean() for scores in knockouts]
    needed = [c for c, own in zip(circuits, necessities, strict=True) if own > limits.necessity]
    sufficient = [c for c in needed if _passes(sufficiency.judge, runner, c, baseline, 0)]
    both = [c for c in sufficient if _passes(necessity.judge, runner, c, baseline, DRAWS)]
    return {"necessity over 0.10": len(needed), "and I2": len(sufficient), "both": len(both)}


def _passes(
    judge: Callable[..., Verdict],
    runner: Runner,
    circuit: Circuit,
    baseline: Scores,
    draws: int,
) -> bool:
    shape = runner.backend.shape
    planned = ablations(circuit, "mean", "auto")
    for draw in range(draws):
        planned[f"random:{draw}"] = random_knockout(circuit, shape, "mean", 0, draw, "any")
    scores = baseline | scores_of(runner, planned)
    out = Estimates()
    add_ablations(out, "mean", "all", Bootstrap(range(PROMPTS), 100, 0, "task"), scores)
    return judge(out, "mean", Thresholds()).passed
