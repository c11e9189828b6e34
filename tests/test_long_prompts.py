"""Long prompts and large models take less memory and disk, and give the same numbers."""

import json
import random
import weakref
from contextlib import chdir
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pandas as pd
import pytest
import torch

import audits
import tiny
from circuitaudit.circuits.parts import Circuit, Node
from circuitaudit.engine import cache
from circuitaudit.engine.footprint import number_bytes
from circuitaudit.engine.incremental.backend import IncrementalBackend
from circuitaudit.engine.intervention import knockout
from circuitaudit.engine.libraries import hooked
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.model import forward
from circuitaudit.engine.outcomes import DirectEffectChange
from circuitaudit.engine.replies import decode
from circuitaudit.errors import AuditError
from circuitaudit.jobs.resident import run_in_batches_that_fit
from circuitaudit.models.folder import sizes_in_folder
from circuitaudit.plan.costs import needs_of
from circuitaudit.plan.resolve.models import FileDigests
from circuitaudit.plan.resolve.study import resolve
from circuitaudit.runtime import survey
from circuitaudit.stages.check.verify import sample_of
from circuitaudit.study.file import load_study
from circuitaudit.tasks.prompts import Generation, Prompt, Prompts

TABLE_RULES = (
    "estimates",
    "ce_estimates",
    "replication",
    "scorecard",
    "publish",
    "report",
    "paper",
)


def study_in(folder, model, changes=(), **engine):
    folder.mkdir(exist_ok=True)
    tiny.write_csv(folder / "rows.csv", tiny.prompt_rows(8))
    claim = {"model": str(model), "task": "rows.csv", "circuit": ["a1.h1", "m0.n1"]}
    claim |= {"methods": ["mean"], "random_circuits": 1} | dict(changes)
    return audits.write_study(folder, {"claim": claim}, engine={"shard_tokens": 20} | engine)


def scores_of(study):
    jobs = audits.run_jobs(study, skip=TABLE_RULES)
    files = [study.parent / job.outputs["scores"] for job in jobs if "scores" in job.outputs]
    return np.concatenate([pd.read_parquet(file)["score"] for file in files])


def test_shards_past_the_cache_s_limit_are_computed_again(model_of, tmp_path):
    limit = 60_000  # one shard of the two
    whole = study_in(tmp_path / "whole", model_of("llama"))
    part = study_in(tmp_path / "part", model_of("llama"), cache_gb=limit / 2**30)
    np.testing.assert_array_equal(scores_of(part), scores_of(whole))
    kept, every = (
        [file.stat().st_size for file in study.parent.glob("results/**/shards/*.safetensors")]
        for study in (part, whole)
    )
    assert 10 * min(kept) < sum(kept) < limit < sum(every)
    plans = [audits.plan_of(study) for study in (part, whole)]
    assert needs_of(plans[0]).cache < needs_of(plans[1]).cache
    changed = plans[0].jobs.keys() - plans[1].jobs.keys()
    assert {plans[0].jobs[key].rule for key in changed} == {"publish", "report", "paper"}

    with chdir(part.parent):  # with the limit raised, the other shard is to be stored as well
        as_before, raised = map(survey.finished_jobs, plans)
        (job,) = (plans[1].jobs[key] for key in as_before - raised)
        survey.clear_the_way(plans[1], raised)
        assert not Path(job.outputs["activations"]).exists()
        assert Path(job.outputs["scores"]).exists()


@pytest.mark.parametrize("shared", [0, 2])
def test_one_side_of_a_shard_is_computed_again_alone(backend_of, monkeypatch, shared):
    """A start that the two sides share has the values of the prompt's pass."""
    backend, start = backend_of("llama"), (9,) * shared
    texts = [((*start, first, 3, 4), (*start, first + 4, 3, 4)) for first in (1, 2)]
    rows = [Prompt(*pair, ((1,),), ((2,),), "all", None, {}) for pair in texts]
    whole = cache.record(backend, rows, ["prompt", "counterfactual"], 3)
    counted = Mock(wraps=backend.record)
    monkeypatch.setattr(backend, "record", counted)
    again = cache.refilled(cache.emptied(whole), backend, rows, 3, only="counterfactual")
    assert counted.call_count == (3 if shared else 2)
    used = whole["rows.counterfactual"]
    for site, table in cache.tables_of(again).items():
        assert table[used].equal(whole[cache.name_of(site)][used])
    with pytest.raises(KeyError):
        cache.Recording(again, rows, "cpu").places("prompt")


@pytest.mark.parametrize(
    "claim",
    [
        {
            "circuit": {"propose": {"parts": "direction", "everywhere": True}},
            "steer": {"doses": [1]},
        },
        {"circuit": ["a1.h1"], "evidence": ["repair"]},
    ],
)
def test_one_shard_is_let_go_before_the_next_is_computed(model_of, tmp_path, monkeypatch, claim):
    refilled, earlier = cache.refilled, []

    def alone(*arguments):
        assert not any(table() is not None for table in earlier)
        tensors = refilled(*arguments)
        earlier.append(weakref.ref(tensors["embeddings.0"]))
        return tensors

    monkeypatch.setattr(cache, "refilled", alone)
    study = study_in(tmp_path, model_of("llama"), claim, cache_gb=0, shard_tokens=5)
    (job,) = (
        job for job in audits.run_jobs(study, skip=TABLE_RULES) if job.rule in ("sweep", "repair")
    )
    assert len(job.stage.shards) > 1 and earlier


def test_fewer_long_prompts_are_verified():
    def sample(length):
        row = Prompt((1,) * length, (2,) * length, ((1,),), ((2,),), "all", None, {})
        return sample_of(Prompts((row,) * 12), (2, 12))

    assert [sample(length) for length in (20, 1000, 4000)] == [[2, 5, 8, 11], [2, 11], [11]]


def test_a_job_that_runs_out_of_gpu_memory_halves_its_batch(
    model_of, tmp_path, monkeypatch, caplog
):
    record = IncrementalBackend.record
    room = 30

    def record_if_it_fits(backend, tokens, *others):
        if tokens.numel() > room:
            raise torch.OutOfMemoryError
        return record(backend, tokens, *others)

    monkeypatch.setattr(IncrementalBackend, "record", record_if_it_fits)
    monkeypatch.setattr("circuitaudit.jobs.resident.SMALLEST_BATCH", 8)
    study = study_in(tmp_path, model_of("llama"), shard_tokens=99, batch_tokens=64)
    jobs = {job.rule: job for job in audits.plan_of(study).jobs.values()}
    with chdir(tmp_path), caplog.at_level("INFO", "circuitaudit"):
        jobs["prompts"].run()
        run_in_batches_that_fit(jobs["activations"])
        assert "batch_tokens at 32" in caplog.text
        assert (tmp_path / jobs["activations"].outputs["scores"]).exists()
        room = 0
        with pytest.raises(torch.OutOfMemoryError):
            run_in_batches_that_fit(jobs["activations"])


def test_a_search_halves_the_batch_of_each_of_its_shards(model_of, tmp_path, monkeypatch):
    def run(stage, job):
        batches.append({shard.model.batch_tokens for shard in stage.shards})
        if len(batches) == 1:
            raise torch.OutOfMemoryError

    batches = []
    study = study_in(tmp_path, model_of("llama"), {"circuit": ["a1.h1"], "evidence": ["repair"]})
    (job,) = (job for job in audits.plan_of(study).jobs.values() if job.rule == "repair")
    monkeypatch.setattr(type(job), "run", lambda job: run(job.stage, job))
    run_in_batches_that_fit(job)
    assert batches == [{1536}, {768}]


def test_a_backward_pass_keeps_no_pattern_and_no_float32_unembedding(model_of, monkeypatch):
    model = load_backend("incremental", model_of("llama"), dtype="bfloat16").model
    length = 60

    def gradient():
        shapes = set()

        def note(tensor):
            shapes.add((tensor.dtype, *tensor.shape[-2:]))
            return tensor

        embedded = model.embed(torch.arange(length)[None] % tiny.WORDS).requires_grad_()
        with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
            score = model.logits(forward.Forward(model).run(embedded)[0, -1:])[0, 0]
        return torch.autograd.grad(score, embedded)[0], shapes

    expected, shapes = gradient()
    assert (torch.float32, length, length) in shapes
    monkeypatch.setattr(forward, "QUERY_CHUNK", 25)
    found, shapes = gradient()
    assert not any(shape[-1] == length for shape in shapes)
    assert not any(shape[0] == torch.float32 and tiny.WORDS + 2 in shape for shape in shapes)
    assert (found - expected).norm() < 0.02 * expected.norm()


@pytest.mark.parametrize(
    ("family", "name"), [("gemma2", "nnsight"), ("gpt2", "nnsight"), ("gpt_oss", "transformers")]
)
def test_a_library_attends_in_chunks_with_the_same_values(backend_of, monkeypatch, family, name):
    backend, tokens = backend_of(family, name), torch.arange(60)[None] % tiny.WORDS
    expected = backend.forward(tokens, {}, [], last=60)[0]
    monkeypatch.setattr(hooked, "QUERY_CHUNK", 7)
    softmax, rows = torch.nn.functional.softmax, []

    def watched(scores, *others, **options):
        rows.extend(scores.shape[2:-1])
        return softmax(scores, *others, **options)

    monkeypatch.setattr(torch.nn.functional, "softmax", watched)
    torch.testing.assert_close(backend.forward(tokens, {}, [], last=60)[0], expected)
    assert max(rows) == 7
    assert backend.patterns(tokens, np.ones((1, 60), bool)).shape[-2:] == (60, 60)


@pytest.mark.parametrize(("family", "dtype"), [("llama", "float32"), ("gpt2", "bfloat16")])
def test_a_model_split_between_the_cpu_and_disk_gives_the_unsplit_numbers(
    model_of, caplog, family, dtype
):
    folder = model_of(family)
    most = sizes_in_folder(folder).count * number_bytes(dtype) * 0.8 / 2**30
    with caplog.at_level("INFO", "circuitaudit"):
        split = load_backend("transformers", folder, dtype=dtype, split_gb={"cpu": most})
    assert "weights on: cpu, disk." in caplog.text
    whole = load_backend("transformers", folder, dtype=dtype)
    prompts = tiny.random_prompts(random.Random(0), 3, long_answers=False)
    circuit = Circuit.of([Node(0, 1), Node(1), Node(2, 0, ("end",))])
    runs = [knockout(circuit, "mean"), knockout(circuit, "resample", frozen_norms=True)]

    def numbers(backend):
        runner = tiny.runner(backend, prompts)
        assert backend.direct_path()
        effects = runner.measure(runs[:1], DirectEffectChange)
        replying = replace(prompts, generation=Generation(3))
        replies = decode(runner.using(prompts=replying), runs[1:])
        return [*runner.measure(runs), *effects, backend.mlp_out(2).float().numpy(), replies]

    np.testing.assert_equal(numbers(split), numbers(whole))


def test_a_split_is_planned_on_a_library_and_on_its_gpus(model_of, tmp_path):
    split = {"cuda:1": 70, "cuda:0": 60}
    study = study_in(tmp_path, model_of("llama"), split_gb=split)
    (job, *_) = (job for job in audits.plan_of(study).jobs.values() if job.rule == "ablate")
    assert (job.stage.model.backend, job.stage.model.split_gb) == ("transformers", split)
    assert (job.stage.model.device, job.resources["gpu"]) == ("cuda:0", 2)
    with pytest.raises(AuditError, match="Remove 'backend'"):
        audits.plan_of(study_in(tmp_path, model_of("llama"), split_gb=split, backend="nnsight"))


def test_a_file_of_retrieval_heads_is_planned_on_needles_of_one_length(tmp_path):
    scores = {f"{layer}-{head}": [0.0, 0.01] for layer in range(12) for head in range(12)}
    scores |= {"9-6": [0.9, 0.7], "10-0": [0.0, 0.8], "3-1": [0.5, 0.0]}
    (tmp_path / "head_score.json").write_text(json.dumps(scores))
    claim = {"model": "gpt2", "task": "long", "circuit": {"file": "head_score.json", "top": 2}}
    tasks = {"long": {"builtin": "needle", "length": 300, "prompts": 8}}
    study = audits.write_study(tmp_path, {"claim": claim}, tasks=tasks)
    subject = resolve(load_study([study]), FileDigests(tmp_path / "unsaved")).claims[0].subject
    assert set(subject.example.nodes) == {Node(9, 6), Node(10, 0)}
    rows = subject.task.test["counterfactual"].prompts.rows
    (length,) = {len(text) for row in rows for text in (row.tokens, row.counterfactual)}
    assert 285 < length <= 300
    for row in rows:
        (at,) = row.place("needle")
        assert np.flatnonzero(np.not_equal(row.tokens, row.counterfactual)).tolist() == [at]
        assert (row.answer, row.foil) == (((row.tokens[at],),), ((row.counterfactual[at],),))
        assert row.tokens.count(row.tokens[at]) == 1
        assert at / length == pytest.approx(
            int(row.template.removeprefix("depth-")) / 100, abs=0.08
        )
