"""Scores parts by attribution patching. docs/discovery.md defines the scores."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Protocol

import numpy as np
from torch import Tensor

from circuitaudit.circuits.candidates import Candidates
from circuitaudit.circuits.graph import sources_before
from circuitaudit.circuits.parts import Node
from circuitaudit.engine.backend import Edit
from circuitaudit.engine.codes import Codes
from circuitaudit.engine.edge_attribution import EdgeScorer
from circuitaudit.engine.gradients import FinishedRun, model_of, tokens_per_batch
from circuitaudit.engine.intervention import Intervention
from circuitaudit.engine.node_attribution import Changes, NodeScorer
from circuitaudit.engine.prepared import Prepared
from circuitaudit.engine.readers import Score, Values
from circuitaudit.engine.runner import Runner


class Scorer(Protocol):
    def scores(
        self, embeddings: Tensor, edit: Edit | None, metric: Callable[[Tensor], Tensor]
    ) -> Tensor:
        """[sequences, candidates]. `metric` scores the prompts from a final stream."""


def attributions(
    runner: Runner, candidates: Candidates, method: str, steps: int | None = None
) -> Iterator[Values]:
    """[prompts, candidates] for each batch. With `steps` it is EAP-IG, and without it EAP."""
    model = model_of(runner.backend)
    for prepared in _batches(runner, candidates):
        scorer = _scorer(prepared, candidates, prepared.codes(method))
        on_prompt = model.embed(prepared.batch.tokens())
        path = [on_prompt]
        if steps:
            start = model.embed(prepared.batch.tokens("counterfactual"))
            path = [start.lerp(on_prompt, step / steps) for step in range(steps)]
        metric = _metric(prepared)
        yield _mean_by_prompt(prepared, (scorer.scores(each, None, metric) for each in path))
        del scorer  # before the next batch's is made


def attributions_alone(
    runner: Runner, candidates: Candidates, isolation: Intervention
) -> Iterator[Values]:
    """The same for what an isolation run ablates, with the gradients of that run."""
    model = model_of(runner.backend)
    for prepared in _batches(runner, candidates):
        embeddings = model.embed(prepared.batch.tokens())
        metric = _metric(prepared)
        live = isolation.circuit.nodes
        by_edit = [
            _scorer(prepared, candidates, [codes], live).scores(embeddings, edit, metric)
            for codes, edit in zip(
                prepared.codes(isolation.values), prepared.edits(isolation), strict=True
            )
        ]
        yield _mean_by_prompt(prepared, iter(by_edit))


def _batches(runner: Runner, candidates: Candidates) -> Iterator[Prepared]:
    shape = runner.backend.shape
    if candidates.is_edges:
        more_floats = sources_before(None, shape) * shape.width
    else:
        more_floats = 4 * max(group.size for group in candidates.groups)
    tokens = tokens_per_batch(shape, runner.batch_tokens, more_floats)
    for prepared in replace(runner, batch_tokens=tokens).prepared():
        yield prepared
        runner.progress((prepared.rows[-1] + 1) / len(runner.rows))


def _scorer(
    prepared: Prepared,
    candidates: Candidates,
    replacements: Sequence[Codes],
    live: Sequence[Node] = (),
) -> Scorer:
    model = model_of(prepared.runner.backend)
    changes = Changes(prepared.intact_values(), replacements, prepared.runner.coders)
    if candidates.is_edges:
        return EdgeScorer(model, changes.at)
    return NodeScorer(model, changes, prepared.batch, candidates, live)


def _metric(prepared: Prepared) -> Callable[[Tensor], Tensor]:
    model = model_of(prepared.runner.backend)
    reader = prepared.reader(Score)
    return lambda final_stream: reader.tensor(FinishedRun(model, final_stream), None)


def _mean_by_prompt(prepared: Prepared, runs: Iterator[Tensor]) -> Values:
    """Averages over the runs, and sums each prompt's sequences."""
    total = next(runs).double()
    count = 1
    for scores in runs:
        total += scores
        count += 1
    by_sequence = (total / count).cpu().numpy()
    return np.add.reduceat(by_sequence, prepared.batch.first_sequence)
