"""The rules agree with the stages, and the plan with its promises. No job runs here."""

import json
import re
import sys
from collections import defaultdict
from graphlib import TopologicalSorter

import pytest
import yaml

import audits
from calibration import cases
from circuitaudit.pipeline import code, job_log
from circuitaudit.pipeline.allocations import allocations
from circuitaudit.pipeline.order import priorities
from circuitaudit.pipeline.plan import Plan
from circuitaudit.pipeline.registry import all_stages
from circuitaudit.stages.measuring import Measurement
from circuitaudit.stages.stage import files_in
from commands import ROOT, call

RULES = "".join(path.read_text() for path in ROOT.glob("rules/*.smk"))


def named_in_rule(rule, verb):
    found = re.search(rf'audit\.{verb}\(\s*"{rule}",\s*\[([^\]]*)\]', RULES)
    return set(re.findall(r'"(\w+)"', found[1])) if found else set()


def holds_files(stage, field):
    """Whether the field's type has a `File` at any depth."""

    def has_file(annotation):
        inner = [f.rebuild_annotation() for f in getattr(annotation, "model_fields", {}).values()]
        inner += getattr(annotation, "__args__", ())
        return "_InputPath" in repr(annotation) or any(map(has_file, inner))

    return has_file(stage.model_fields[field].rebuild_annotation())


@pytest.mark.parametrize("rule", all_stages())
def test_each_rule_names_what_its_stage_reads_and_writes(rule):
    stage = all_stages()[rule]
    assert re.search(rf"use rule _\w+ as {rule} with", RULES)
    assert named_in_rule(rule, "reads") == {f for f in stage.model_fields if holds_files(stage, f)}
    if rule != "publish":  # which writes every table
        assert named_in_rule(rule, "writes") == set(stage.outputs)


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


def test_planning_imports_no_torch(study):
    program = (
        "import sys, circuitaudit.cli, circuitaudit.pipeline.workflow\n"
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


def test_comments_docstrings_and_layout_are_no_part_of_a_key(tmp_path, monkeypatch):
    monkeypatch.setattr(code, "PACKAGE", tmp_path)

    def tree_of(text):
        (tmp_path / "module.py").write_text(text)
        return code.read_source("module.py").tree

    plain = tree_of("def f(x):\n    return x + 1\n")
    assert plain == tree_of('"""A."""\n\n# b\ndef f(x):\n    """C."""\n    return (x  +  1)  # d\n')
    assert plain != tree_of("def f(x):\n    return x + 2\n")


def test_no_model_job_has_a_reader_or_a_criterion_in_its_key():
    for rule, stage in all_stages().items():
        if stage.worker == "model":
            modules = set(code.sources_of(rule))
            assert not modules & {"tasks/files.py", "tasks/load.py", "circuits/files.py"}, rule
            assert not [name for name in modules if name.startswith(("criteria/", "report/"))]


@pytest.mark.parametrize(
    ("text", "failure"),
    [
        ("label\nDONE\n", None),
        ("label\n\nFAILED: no such row\n", "no such row"),
        ("label\nPROGRESS: 0.5\n", job_log.KILLED),
        ("DONE\n", job_log.KILLED),
    ],
)
def test_a_log_tells_how_its_job_ended(tmp_path, text, failure):
    (tmp_path / "log").write_text(text)
    assert job_log.failure_in(tmp_path / "log") == failure
    assert job_log.failure_in(tmp_path / "never started") is None
