"""How often a random circuit passes in a real model."""

from collections.abc import Callable
from itertools import product

import numpy as np
import pandas as pd

from benchmarks.setup import BATCH_TOKENS, builtin_prompts, cached_runner, gpt2
from circuitaudit.analysis.bootstrap import Resampling
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scope import Scope
from circuitaudit.analysis.scores import Draws, Values
from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.circuits.complement import HEADS
from circuitaudit.circuits.graph import all_nodes
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.circuits.pushes import Pushes, push_key
from circuitaudit.circuits.random import random_circuit
from circuitaudit.circuits.sites import Site
from circuitaudit.criteria import necessity, sufficiency
from circuitaudit.criteria.setup import Setup
from circuitaudit.criteria.verdict import Verdict
from circuitaudit.engine import cache
from circuitaudit.engine.backend import Backend
from circuitaudit.engine.intervention import intact, isolation, knockout
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.means import compute_means
from circuitaudit.engine.runner import Runner
from circuitaudit.engine.spread import measure_spread, tokens_at
from circuitaudit.models.hub import fetch_description, fetch_weights
from circuitaudit.stages.ablate import ablations
from circuitaudit.stages.measuring import scores_of
from circuitaudit.tasks.prompts import Prompts

PROMPTS = 36
NEURON_MODEL = "distilbert/distilgpt2"
NEURON_PROMPTS = 32
NEURONS, MORE_NEURONS = 20, 100  # in a circuit
MOST_MOVED = 1000
END = ("end",)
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


def random_neurons(count: int) -> dict[tuple[str, int], dict[str, int]]:
    """Neurons at the last token, in DistilGPT2 on subject-verb agreement, by pool and size."""
    folder = fetch_description(NEURON_MODEL, None)
    fetch_weights(NEURON_MODEL, folder)
    backend = load_backend("incremental", folder)
    shape = backend.shape
    runner = _runner_with_neurons(backend, builtin_prompts("sva", NEURON_PROMPTS))
    firsts = [Node.neuron(layer, 0).at(END) for layer in range(shape.layers)]
    spread = measure_spread([runner], Circuit.of(firsts), METHOD)
    by_key = {key: push.numpy() for key, push in spread.items()}
    every_push = np.concatenate([by_key[push_key(node)] for node in firsts])
    pools = {
        "most moved": np.argsort(-every_push)[:MOST_MOVED],
        "active": np.flatnonzero(_mean_activations(runner) > 0),
    }
    tallies = {}
    for (name, pool), size in product(pools.items(), (NEURONS, MORE_NEURONS)):
        rng = np.random.default_rng(0)
        circuits = []
        for _ in range(count):
            chosen = rng.choice(pool, size, replace=False).tolist()
            neurons = [Node.neuron(*divmod(index, shape.mlp_width)) for index in chosen]
            circuits.append(Circuit.of(neuron.at(END) for neuron in neurons))
        passing = []
        for circuit in necessary(runner, circuits):
            pushes = Pushes(circuit, by_key)
            drawn = [random_circuit(circuit, shape, 0, n, "any", pushes) for n in range(DRAWS)]
            if passes(runner, circuit, drawn, [necessity.judge]):
                passing.append(circuit)
        members = {node for circuit in passing for node in circuit.nodes}
        alone = necessary(runner, [Circuit.of([node]) for node in members])
        strong = {node for single in alone for node in single.nodes}
        tallies[name, size] = {
            "pool": len(pool),
            "pass I1": len(passing),
            "and hold a neuron that is necessary alone": sum(
                not strong.isdisjoint(circuit.nodes) for circuit in passing
            ),
        }
    return tallies


def _mean_activations(runner: Runner) -> Values:
    """At the last token, for each neuron of each layer in turn."""
    layers = range(runner.backend.shape.layers)
    by_batch = []
    for prepared in runner.prepared():
        tokens = tokens_at(prepared.batch, END, "cpu")
        values = prepared.intact_values()
        by_batch.append(np.hstack([values.take(("neurons", layer), tokens) for layer in layers]))
    return np.vstack(by_batch).mean(axis=0)


def _runner_with_neurons(backend: Backend, prompts: Prompts) -> Runner:
    sites = [Site("neurons", layer) for layer in range(backend.shape.layers)]
    stored = cache.record(backend, prompts.rows, ["prompt", "counterfactual"], BATCH_TOKENS, sites)
    means = {METHOD: compute_means(prompts, METHOD, [(prompts.rows, stored)])}
    return Runner(backend, prompts, prompts.rows, stored, means, batch_tokens=BATCH_TOKENS)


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
