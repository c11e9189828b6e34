"""What the incremental backend skips or shares changes no number, and does save work."""

import random
from dataclasses import replace

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tiny
from circuitaudit.circuits import graph
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.engine import intervention as plan
from circuitaudit.engine.model import forward, layers
from circuitaudit.engine.outcomes import CrossEntropy, DirectEffectChange, Divergence, Score
from circuitaudit.tasks.prompts import Prompt, Prompts

METHODS = ["zero", *tiny.MEANS, "resample", "resample_shuffled"]
START = tuple(random.Random(0).choices(range(tiny.WORDS), k=40))


def behind(start, prompts, start_of_counterfactual=None):
    rows = [
        replace(
            row,
            tokens=start + row.tokens,
            counterfactual=(start_of_counterfactual or start) + row.counterfactual,
            positions={name: at + len(start) for name, at in row.positions.items()},
        )
        for row in prompts.rows
    ]
    return replace(prompts, rows=tuple(rows))


def in_two_templates(prompts):
    """Each template has a start of its own, and those two begin alike."""
    starts = {"x": START[:12], "y": START[:9] + START[20:23]}
    rows = [behind(starts[row.template], Prompts((row,))).rows[0] for row in prompts.rows]
    return replace(prompts, rows=tuple(rows))


def named_in_the_start(prompts):
    rows = behind(START[:12], prompts).rows
    rows = [replace(row, positions={"A": 3, "B": 9 + at % 2}) for at, row in enumerate(rows)]
    return replace(prompts, rows=tuple(rows))


def of_other_lengths(prompts):
    rows = [
        replace(r, counterfactual=(r.counterfactual * 2)[: 2 + at])
        for at, r in enumerate(prompts.rows)
    ]
    return behind(START[:10], replace(prompts, rows=tuple(rows)))


def with_repeats(prompts):
    return behind(
        START[:2], replace(prompts, rows=tuple(r for r in prompts.rows[:4] for _ in "ab"))
    )


LAYOUTS = {
    "one start": lambda prompts: behind(START[:12], prompts),
    "another on the counterfactual": lambda p: behind(START[:12], p, START[:3] + START[20:29]),
    "a start for each template": in_two_templates,
    "positions in the start": named_in_the_start,
    "other lengths": of_other_lengths,
    "repeats": with_repeats,
}


@pytest.fixture
def products(monkeypatch):
    """Grows by the multiplications of each matrix product."""
    counts, original = [], layers.Linear.__call__

    def counting(self, x):
        counts.append(x.numel() * len(self.weight))
        return original(self, x)

    monkeypatch.setattr(layers.Linear, "__call__", counting)
    return counts


def runs_of(circuit, method):
    complement = circuit.complement("all")
    return [
        plan.knockout(circuit, method),
        plan.isolation(circuit, method, complement),
        plan.knockout(circuit, method, frozen_norms=True),
        plan.restoration(circuit),
    ]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("family", ["gpt_neox", "gemma3_text"])
def test_shared_starts_give_the_numbers_of_nnsight(backend_of, family, layout):
    rng = random.Random(f"{family}{layout}")
    prompts = LAYOUTS[layout](tiny.random_prompts(rng))
    ours = tiny.runner(backend_of(family), prompts)
    theirs = tiny.runner(backend_of(family, "nnsight"), prompts)
    nodes = tiny.random_nodes(rng, ours.backend.shape)
    nodes = Circuit.of([*nodes.parts, Node(0, 0), Node(1, 1, ("B",))])
    edges = tiny.random_edges(rng, ours.backend.shape)
    knockouts = [plan.knockout(nodes, method) for method in METHODS]
    work = {
        Score: [*knockouts, *runs_of(nodes, "mean")[1:], *runs_of(edges, "resample")[:3]],
        CrossEntropy: [plan.intact(), knockouts[1]],
        DirectEffectChange: knockouts[:1],
        Divergence: knockouts[:1],
    }
    for reader, runs in work.items():
        assert_allclose(ours.measure(runs, reader), theirs.measure(runs, reader), 1e-3, 1e-4)


def test_a_shared_start_is_stored_and_computed_once(backend_of, products):
    rng = random.Random(0)
    prompts = tiny.random_prompts(rng, count=60, long_answers=False)
    circuit = tiny.random_nodes(rng, backend_of("gpt2").shape)

    def costs(start):
        products.clear()
        runner = tiny.runner(backend_of("gpt2"), behind(start, prompts))
        for method in ("mean", "resample", "zero"):
            runner.measure(runs_of(circuit, method))
            runner.measure([plan.intact(), plan.knockout(circuit, method)], CrossEntropy)
        files = [runner.activations, runner.means["mean"]]
        return sum(products), sum(t.nbytes for file in files for t in file.values())

    # It makes each prompt eight times as long.
    assert (np.divide(costs(START), costs(())) < 1.35).all()
    assert len(behind(START, prompts).shards(500)) == len(prompts.shards(500)) == 1


@pytest.mark.parametrize("method", ["mean", "mean_clean", "resample", "resample_shuffled"])
def test_an_edit_that_writes_intact_values_costs_nothing(backend_of, products, method):
    runner = tiny.runner(
        backend_of("gpt2"), named_in_the_start(tiny.random_prompts(random.Random(0)))
    )
    in_start = Circuit.of([Node(0, 1, ("A",)), Node(0, None, ("B",))])
    (intact,) = runner.measure([replace(plan.intact(), values=method)])
    products.clear()
    assert runner.measure([plan.knockout(in_start, method)])[0].tolist() == intact.tolist()
    assert not products
    assert np.abs(runner.measure([plan.knockout(in_start, "zero")])[0] - intact).max() > 1e-3


def test_a_run_on_some_rows_computes_only_those(backend_of, products):
    runner = tiny.runner(backend_of("llama"), tiny.random_prompts(random.Random(0), count=40), 64)
    whole = plan.knockout(Circuit.of([Node(0, 1)]), "mean")
    (expected,) = runner.measure([whole])
    costs, rows = [], list(range(1, 40, 4))
    for run in (whole, replace(whole, rows=frozenset(rows))):
        products.clear()
        (found,) = runner.measure([run])
        costs.append(sum(products))
    assert_allclose(found[rows], expected[rows], atol=1e-5)
    assert np.isnan(np.delete(found, rows)).all()
    assert costs[1] < 0.35 * costs[0]


def test_a_runner_keeps_its_intact_run_only_within_its_budget(backend_of, products):
    rng = random.Random(0)
    roomy = tiny.runner(
        backend_of("gpt2"), tiny.random_prompts(rng, count=30, long_answers=False), 32
    )
    tight = replace(roomy, intact_bytes=60_000)
    runs = runs_of(tiny.random_nodes(rng, roomy.backend.shape), "mean")
    assert_allclose(tight.measure(runs), roomy.measure(runs), atol=1e-5)
    for runner, is_kept in ((roomy, True), (tight, False)):
        products.clear()
        runner.measure([plan.intact()])
        assert (not products) == is_kept


def test_a_runner_follows_its_seed_and_its_means(backend_of):
    prompts = tiny.random_prompts(random.Random(0), count=40)
    knockouts = [plan.knockout(Circuit.of([Node(0, 1)]), m) for m in ("resample_shuffled", "mean")]
    runner = tiny.runner(backend_of("gpt2"), prompts)
    before = runner.measure(knockouts)
    doubled = {name: 2 * mean for name, mean in runner.means["mean"].items()}
    other = runner.using(seed=1, means={"mean": doubled})
    after = other.measure(knockouts)
    assert (np.abs(np.subtract(before, after)).max(1) > 1e-3).all()
    assert np.array_equal(after, replace(other).measure(knockouts))
    assert np.array_equal(before, runner.measure(knockouts))


def test_ten_times_the_prompts_take_at_most_eleven_times_the_arithmetic(backend_of, products):
    everything = Circuit.of(graph.all_nodes(backend_of("gpt2").shape)[::2])

    def cost(count):
        rng = random.Random(0)
        texts = [tuple(rng.choices(range(tiny.WORDS), k=12)) for _ in range(2 * count)]
        rows = [
            Prompt(*pair, ((1,),), ((2,),)) for pair in zip(texts[::2], texts[1::2], strict=True)
        ]
        products.clear()
        tiny.runner(backend_of("gpt2"), Prompts(tuple(rows))).measure(runs_of(everything, "mean"))
        return sum(products)

    assert cost(200) <= 11 * cost(20)


@pytest.mark.parametrize("family", ["gemma3_text", "gemma2", "gpt2"])
@pytest.mark.parametrize(("chunk", "fused_from"), [(3, 99), (7, 4), (99, 1)])
def test_attention_in_chunks_or_fused_is_attention(
    backend_of, monkeypatch, family, chunk, fused_from
):
    backend = backend_of(family)
    tokens = torch.tensor([START[:20], START[:10] + START[25:35]])
    valid = np.ones((2, 20), dtype=bool)

    def value_and_gradient():
        embedded = backend.model.embed(tokens).requires_grad_()
        last = forward.Forward(backend.model).run(embedded)[:, -1, 0].sum()
        (gradient,) = torch.autograd.grad(last, embedded)
        return backend.record(tokens, valid).at(("mlp", 2)), gradient / gradient.abs().max()

    expected = value_and_gradient()
    monkeypatch.setattr(forward, "QUERY_CHUNK", chunk)
    monkeypatch.setattr(forward, "FUSED_QUERIES", fused_from)
    torch.testing.assert_close(value_and_gradient(), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("overflowed", [torch.nan, torch.inf])
def test_fused_attention_hides_no_overflow(backend_of, overflowed):
    model = backend_of("llama").model
    embedded = model.embed(torch.arange(forward.FUSED_QUERIES)[None] % tiny.WORDS)
    embedded[0, 5] = overflowed
    assert forward.Forward(model).run(embedded)[0, 5:].isnan().all()
