"""The rules agree with the stages, and the plan with its promises. No job runs here."""

import inspect
import json
import re
import socket
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from types import SimpleNamespace

import pytest
import yaml

import audits
import tiny
from calibration import cases
from circuitaudit.errors import AuditError
from circuitaudit.jobs.measuring import Measurement
from circuitaudit.jobs.registry import all_stages
from circuitaudit.jobs.stage import files_in
from circuitaudit.locations import SNAKEFILE
from circuitaudit.plan import keys
from circuitaudit.plan.plan import Plan
from circuitaudit.runtime import job_log, launch, worker
from circuitaudit.runtime.scheduling import allocations, priorities
from commands import ROOT, call, rules_in
from dry_runs import planned


@pytest.fixture(scope="module")
def study(constructed, tmp_path_factory):
    claim = {
        "model": str(constructed / "models/true"),
        "task": str(constructed / "asked.csv"),
        "circuit": cases.TRUE_CIRCUIT,
        "controls": [str(constructed / "told.csv")],
    }
    claims = {"second_by_name": claim, "first_by_name": claim | {"circuit": ["a0.h0"]}}
    return audits.write_study(tmp_path_factory.mktemp("two claims"), claims)


@pytest.mark.parametrize("circuit", [["a0.g1", "m0"], "a0.h99", {"roles": {"r": ["m0->a0.h0<q>"]}}])
def test_a_mistyped_part_is_refused_at_once_in_the_words_of_planning(study, tmp_path, circuit):
    launch.check_at_once(study)
    claim = yaml.safe_load(study.read_text())["claims"]["first_by_name"]
    mistyped = audits.write_study(tmp_path, {"c": claim | {"circuit": circuit}})
    with pytest.raises(AuditError) as at_once:
        launch.check_at_once(mistyped)
    with pytest.raises(AuditError) as planned:
        audits.plan_of(mistyped)
    assert at_once.value.problems == planned.value.problems


def test_a_worker_is_out_of_date_once_any_module_that_it_imported_changes(tmp_path, monkeypatch):
    record = worker.ImportRecord(tmp_path)
    record.update()
    (tmp_path / "users_helper.py").write_text("SCALE = 1")
    monkeypatch.syspath_prepend(tmp_path)
    __import__("users_helper")
    record.update()
    assert worker.ImportRecord.all_hold(tmp_path)
    (tmp_path / "users_helper.py").write_text("SCALE = 20")
    assert not worker.ImportRecord.all_hold(tmp_path)


def test_a_worker_gives_up_its_gpu_between_runs_and_not_between_jobs(tmp_path, monkeypatch):
    given_up = []
    resident = SimpleNamespace(give_up_gpu=lambda: given_up.append(True))
    monkeypatch.setattr(worker, "_resident", lambda: resident)
    listener, client = socket.socketpair()
    with listener, client:
        client.send(b"next job")
        worker.wait_for_client(listener, str(tmp_path))
        assert not given_up
        listener.recv(100)
        worker.wait_for_client(listener, str(tmp_path / "the mailbox of a run that ended"))
        assert given_up


def test_planning_imports_no_torch(study):
    program = (
        "import sys, circuitaudit.cli, circuitaudit.runtime.workflow\n"
        "circuitaudit.cli.main(['check', sys.argv[1]])\n"
        "assert not {'torch', 'transformers'} & set(sys.modules)"
    )
    assert "is valid" in call(sys.executable, "-c", program, study)


def test_a_saved_plan_gives_back_its_jobs(study, tmp_path):
    plan = audits.plan_of(study)
    plan.save(tmp_path / "plan.json")
    loaded = Plan.load(tmp_path / "plan.json")
    for key, job in plan.jobs.items():
        assert loaded.jobs[key].stage.keyed() == json.loads(json.dumps(job.stage.keyed()))
        assert loaded.jobs[key].inputs == job.inputs


def test_the_first_claim_goes_first_and_one_shard_at_a_time(study):
    plan = audits.plan_of(study)
    priority = priorities(plan)
    measurements = [job for job in plan.jobs.values() if isinstance(job.stage, Measurement)]
    measurements.sort(key=lambda job: -priority[job.key])
    tables = plan.published["publish"].stage.claims["second_by_name"]
    needed = {job.key for job in plan.upstream(files_in(tables))}
    is_needed = [job.key in needed for job in measurements]
    assert is_needed == sorted(is_needed, reverse=True) and not all(is_needed)
    shards = [job.stage.activations for job in measurements if job.key in needed]
    assert shards == sorted(shards, key=shards.index) and len(set(shards)) == 2
    # A shard that is not kept would be computed once before the means, and once after.
    preparing = [job for job in plan.jobs.values() if job.rule in ("activations", "means")]
    first = measurements[0]
    own = [job for job in preparing if job.stage.prompts == first.stage.prompts]
    assert min(priority[job.key] for job in own) > priority[first.key]


def test_allocations_serve_the_same_claims_and_never_wait_for_themselves(study):
    study = study.with_name("proposing.yaml")
    claims = yaml.safe_load(study.with_name("study.yaml").read_text())["claims"]
    claims["proposed"] = claims["first_by_name"] | {"circuit": {"propose": {"top": 2}}}
    study.write_text(yaml.safe_dump({"claims": claims}))
    plan = audits.plan_of(study)
    shared, served = allocations(plan), plan.claims_served()
    unit_of = {key: shared[key].name if key in shared else key for key in plan.jobs}
    maker = {path: job.key for job in plan.jobs.values() for path in job.outputs.values()}
    order, claims_in = TopologicalSorter(), defaultdict(set)
    for key, job in plan.jobs.items():
        order.add(unit_of[key], *{unit_of[maker[path]] for path in job.inputs} - {unit_of[key]})
        claims_in[unit_of[key]].add(served[key])
    order.prepare()  # raises on a cycle
    assert all(len(claims) == 1 for claims in claims_in.values())
    assert len(shared) > 5 * len(set(shared.values()))


JOB = """
from math import ceil
from package import tools
from package.shapes import Square

def run(size: int) -> int:
    from package.late import twice
    return twice(tools.area(Square(ceil(size))))

def other():
    return 1
"""
PACKAGE = {
    "job.py": JOB,
    "tools.py": "UNIT = 1\ndef area(of):\n    return UNIT * of.area()\ndef unused():\n    pass\n",
    "shapes.py": "class Square(int):\n    def area(self):\n        return self * self\n",
    "late.py": "def twice(x):\n    return 2 * x\n",
}


@pytest.mark.parametrize(
    ("file", "old", "new", "changes_the_key"),
    [
        ("job.py", "-> int:", '-> float:  # a comment\n    """A docstring."""', False),
        ("job.py", "return 1", "return 2", False),
        ("tools.py", "pass", "return 3", False),
        ("job.py", "import ceil", "import floor as ceil", True),
        ("tools.py", "UNIT = 1", "UNIT = 2", True),
        ("tools.py", "UNIT = 1", "UNIT = 1\nUNIT += 1", True),
        ("shapes.py", "self * self", "self + self", True),
        ("late.py", "2 * x", "3 * x", True),
    ],
)
def test_a_key_holds_the_code_that_a_job_can_run(tmp_path, file, old, new, changes_the_key):
    def key_of(files, folder):
        (folder / "package").mkdir(parents=True)
        for name, text in ({"__init__.py": ""} | files).items():
            (folder / "package" / name).write_text(text)
        fresh = {"__file__": str(folder / "package/plan/code.py"), "__name__": keys.__name__}
        exec(inspect.getsource(keys), fresh)  # so that it remembers nothing of the real package
        return fresh["code_of"]("package.job:run").digest

    edited = PACKAGE | {file: PACKAGE[file].replace(old, new)}
    assert (key_of(PACKAGE, tmp_path / "a") != key_of(edited, tmp_path / "b")) == changes_the_key


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("label\nDONE\n", None),
        ("label\n\nFAILED: no such row\n", "no such row"),
        ("label\nPROGRESS: 0.5\n", job_log.KILLED),
        ("DONE\n", job_log.KILLED),
        ("", None),
    ],
)
def test_a_log_tells_how_its_job_ended(tmp_path, text, failure):
    (tmp_path / "log").write_text(text)
    assert job_log.failure_in(tmp_path / "log") == failure
    assert job_log.failure_in(tmp_path / "never started") is None


def study_with_every_rule(folder, model):
    """But `fetch`, which needs the hub. Judged replies give many rules other inputs."""
    tiny.write_csv(folder / "rows.csv", tiny.prompt_rows(8))
    tiny.write_csv(folder / "other.csv", tiny.prompt_rows(8, seed=1))
    for name, column in (("a.txt", "prompt"), ("b.txt", "counterfactual")):
        (folder / name).write_text("\n".join(row[column] for row in tiny.prompt_rows(8)))
    judged = {"generate": 2, "judge": {"contains": ["w1"]}}
    tasks = {
        "rows": {"file": "rows.csv", "discovery": 0.5},
        "other": {"file": "other.csv", "discovery": 0.5},
        "lists": {"file": "a.txt", "against": "b.txt", "discovery": 0.5, **judged},
    }
    lean = {"model": str(model), "task": "rows", "methods": ["mean"], "random_circuits": 1}
    further = {"controls": ["other"], "contrasts": ["other"], "steer": True}
    evidence = ["per_prompt", "graded", "map"]
    toy = {"model": {"toy": "induction", "seed": 0}, "task": "periodic", "circuit": ["a1.h0"]}
    claims = {
        "searched": {
            "circuit": {"propose": {"faithfulness": 0.5}},
            "methods": ["mean", "optimal"],
            "evidence": [*evidence, "repair", "rivals"],
            **further,
        },
        "ranked": {"circuit": {"propose": {"top": 1}}},
        "replied": {"task": "lists", "circuit": ["a1.h0"], "evidence": evidence, **further},
        "direction": {
            "task": "lists",
            "circuit": {"propose": {"parts": "direction"}},
            "steer": True,
        },
        "features": {"circuit": ["res.f2"]},
        "trained": toy | {"replicas": {"seeds": [{"toy": "induction", "seed": 1}]}},
    }
    claims = {name: lean | claim for name, claim in claims.items()}
    dictionaries = {"res": str(ROOT / "tests/dictionaries/sae_lens/topk")}
    return audits.write_study(folder, claims, tasks=tasks, dictionaries=dictionaries)


def test_every_rule_names_its_inputs_and_the_local_ones_are_local(tmp_path, model_of):
    snakefile = tmp_path / "Snakefile"
    snakefile.write_text(
        f"workflow.include({str(SNAKEFILE)!r}, overwrite_default_target=True)\n"
        "print('Local:', *workflow._localrules, flush=True)\n"
    )
    output = planned(study_with_every_rule(tmp_path, model_of("gpt2")), snakefile)
    assert rules_in(output) == set(all_stages()) - {"fetch"}
    rules = "".join(path.read_text() for path in ROOT.glob("rules/*.smk"))
    meant = set(re.findall(r"use rule _local_job as (\w+)", rules))
    assert {"fetch", "judge"} <= meant
    assert set(re.search(r"^Local: (.*)", output, re.M)[1].split()) == meant
