"""`verify` forgives rounding, and nothing else."""

from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import torch
import transformers

import audits
import tiny
from circuitaudit.engine import precision
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.runner import Runner
from circuitaudit.errors import AuditError
from circuitaudit.plan.plan import SavedPlan
from circuitaudit.runtime import worker
from circuitaudit.stages.check import verify
from circuitaudit.stages.check.verify import Repeated, compare, disagreements
from circuitaudit.storage.parquet import read_cached, read_table

SAVED = Path(__file__).parent / "dictionaries"
TOKENS = torch.arange(10).view(2, 5)


@pytest.mark.parametrize("family", ["gpt2", "gpt_neox", "gemma3"])
def test_upcasting_holds_one_module_at_a_time(model_of, family, monkeypatch):
    monkeypatch.setattr(precision, "UNEMBED_ROWS", 16)
    backend = load_backend("nnsight", model_of(family), dtype="bfloat16")
    parameters, upcast = list(backend.model.parameters()), []
    assert {parameter.dtype for parameter in parameters} == {torch.bfloat16}
    with backend.computing_in("float32"):
        for module in backend.model.modules():
            module.register_forward_hook(
                lambda *_: upcast.append(sum(p.dtype != torch.bfloat16 for p in parameters))
            )
        found, _ = backend.forward(TOKENS, {}, [])
    assert 1 <= max(upcast) <= 2  # a weight and its bias
    assert {parameter.dtype for parameter in parameters} == {torch.bfloat16}
    whole = transformers.AutoModelForCausalLM.from_pretrained(model_of(family), dtype="bfloat16")
    tolerance = 0.02 if family == "gemma3" else 1e-5  # its embedding is scaled in bfloat16
    torch.testing.assert_close(found, whole.float()(TOKENS).logits[:, -1:], atol=tolerance, rtol=0)


def test_float64_reaches_into_norms_and_softmax(backend_of):
    """A change far under float32's steps comes through in proportion."""
    backend = backend_of("llama", "nnsight")

    def logits(nudge):
        return backend.forward(TOKENS, {("stream", 0): lambda x: x + nudge}, [])[0]

    with backend.computing_in("float64"):
        small, large = logits(1e-11) - logits(0), logits(1e-7) - logits(0)
    torch.testing.assert_close(small * 1e11, large * 1e7, atol=0.01, rtol=0.01)


@pytest.fixture(scope="module")
def rounding_run(tmp_path_factory):
    """Like Pythia-70m, this model has attention scores so large that float32 blurs them."""
    folder = tmp_path_factory.mktemp("rounding")
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.save_model(folder / "model"))
    for block in model.transformer.h:
        block.attn.c_attn.bias.data[32:64] += 3e5  # on every key alike, so the softmax ignores it
    model.save_pretrained(folder / "model")
    tiny.write_csv(folder / "rows.csv", tiny.prompt_rows(8))
    claim = {"model": "model", "task": "rows.csv", "circuit": ["a0.h1", "m1"], "methods": ["mean"]}
    jobs = audits.run_jobs(audits.write_study(folder, {"c": claim | {"random_circuits": 1}}))
    return folder, next(job for job in jobs if job.rule == "verify")


def test_float64_decides_where_float32_runs_differ_by_rounding(rounding_run):
    folder, job = rounding_run
    table = read_cached(str(folder / job.outputs["differences"]))
    assert set(table["precision"]) == {"float64"}
    assert table["allowed"].max() < 0.2


def test_a_planted_fault_fails_in_float64_too(rounding_run, monkeypatch):
    folder, job = rounding_run

    sound = verify.Verify._by_incremental

    def with_fault(stage, replies):
        values = sound(stage, replies)
        return values | {"knockout": values["knockout"] + 0.2}

    monkeypatch.setattr(verify.Verify, "_by_incremental", with_fault)
    with chdir(folder), pytest.raises(AuditError, match="disagree on the run 'knockout'"):
        job.stage.run(job)


@pytest.mark.parametrize(
    ("family", "dtype", "circuit"),
    [
        ("gemma2", "float32", ["input->a1.h2<k>", "a0.h1->m2", "m1->logits"]),
        ("qwen3", "bfloat16", ["input->a1.h2<k>", "a0.h1->m2", "m1->logits"]),
        ("gpt2", "float32", ["m0.n3@end", "a0.h1", "topk.f1", "line"]),
        # bfloat16 can swap a near tie among the top k, which is a large step where k is 3.
        ("gpt2", "bfloat16", ["m0.n3@end", "a0.h1", "standard.f1", "line"]),
    ],
)
def test_both_precisions_run_every_kind_of_part(
    model_of, tmp_path, monkeypatch, family, dtype, circuit
):
    def failing_in_float32(stored, single, double, tolerance):
        table = compare(stored, single, double, tolerance)
        assert disagreements(table).empty
        return table if double else table.assign(allowed=-1.0)

    monkeypatch.setattr(verify, "compare", failing_in_float32)
    tiny.write_csv(tmp_path / "rows.csv", tiny.prompt_rows(4))
    np.save(tmp_path / "line.npy", np.arange(32.0))
    claim = {"model": str(model_of(family)), "task": "rows.csv", "circuit": circuit}
    study = audits.write_study(
        tmp_path,
        {"claim": claim | {"methods": ["mean"], "random_circuits": 1}},
        engine={"dtype": dtype},
        dictionaries={
            name: {"source": str(SAVED / "sae_lens" / name)} for name in ("topk", "standard")
        },
        directions={"line": {"file": "line.npy", "site": "blocks.2.hook_resid_mid"}},
    )
    (job,) = (job for job in audits.run_jobs(study) if job.rule == "verify")
    assert set(read_cached(str(tmp_path / job.outputs["differences"]))["precision"]) == {"float64"}


def test_circuits_of_one_kind_share_a_job(model_of, tmp_path):
    tiny.write_csv(tmp_path / "rows.csv", tiny.prompt_rows(4))
    circuits = [["a0.h1"], ["a1.h0@end", "a1.h2"], ["m0.n3"], ["m1.n5@end"], ["m0->logits"]]
    claim = {"model": str(model_of("gpt2")), "task": "rows.csv", "methods": ["mean"]}
    claims = {f"c{number}": claim | {"circuit": parts} for number, parts in enumerate(circuits)}
    jobs = audits.plan_of(audits.write_study(tmp_path, claims)).jobs.values()
    kinds = [job.stage.kinds for job in jobs if job.rule == "verify"]
    assert kinds == [["head"], ["neuron"], ["edge", "leaves"]]  # no edge comes from the input


def wrong_runs(stored, single, double):
    return list(disagreements(compare(stored, single, double, 2e-3))["run"])


def test_the_rounding_of_frozen_norms_excuses_no_other_run():
    exact = {"intact": np.ones(2), "knockout_frozen_norm": np.ones(2)}
    single = Repeated(exact | {"knockout_frozen_norm": np.full(2, 1.1)})
    stored = {run: values + 0.2 for run, values in exact.items()}
    assert wrong_runs(stored, single, Repeated(exact)) == ["intact"]


def test_only_a_near_tie_may_flip_an_accuracy():
    single = Repeated({"intact": np.array([0.0, 1.0])}, {"intact": np.array([-0.01, 2.0])})
    double = Repeated({"intact": np.array([1.0, 1.0])}, {"intact": np.array([0.01, 2.0])})
    assert wrong_runs({"intact": np.array([0.0, 1.0])}, single, double) == []
    assert wrong_runs({"intact": np.array([1.0, 0.0])}, single, double) == ["intact"]


def test_a_missing_number_is_a_disagreement():
    library = Repeated({"intact": np.ones(2)})
    assert wrong_runs({"intact": np.array([1.0, np.nan])}, library, library) == ["intact"]


@pytest.mark.parametrize("switch", [("allow_tf32", True), ("fp32_precision", "tf32")])
def test_a_job_turns_tf32_off_and_says_so(model_of, tmp_path, monkeypatch, request, switch):
    monkeypatch.chdir(tmp_path)
    tiny.write_csv(tmp_path / "rows.csv", tiny.prompt_rows(4))
    claim = {"model": str(model_of("gpt2")), "task": "rows.csv", "circuit": ["a0.h1"]}
    plan = audits.plan_of(audits.write_study(tmp_path, {"c": claim}))
    plan.save(tmp_path / "plan.json")
    jobs = {job.rule: job for job in plan.jobs.values()}
    jobs["prompts"].stage.run(jobs["prompts"])
    products, seen, measure = torch.backends.cuda.matmul, set(), Runner.measure
    monkeypatch.setattr(worker, "_write_to", lambda log: None)
    monkeypatch.setattr(
        Runner, "measure", lambda *args: seen.add(products.fp32_precision) or measure(*args)
    )
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    setattr(products, *switch)
    worker.execute(SavedPlan(tmp_path / "plan.json"), jobs["activations"].key)
    assert seen == {"ieee"} and getattr(products, switch[0]) == switch[1]
    assert read_table(Path(jobs["activations"].outputs["scores"]))[1]["tf32"] is False
