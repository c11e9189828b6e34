"""Files as users bring them: each is read as faults/cases.yaml says, or refused by name."""

import shutil
from pathlib import Path

import pytest
import yaml

import audits
from circuitaudit.errors import AuditError
from circuitaudit.pipeline.build import resolve
from circuitaudit.study.file import load_study

FAULTS = Path(__file__).parent / "faults"
CASES = yaml.safe_load((FAULTS / "cases.yaml").read_text(encoding="utf-8"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return shutil.copytree(FAULTS, tmp_path_factory.mktemp("cases") / "faults")


def reading(folder, keys):
    """All that the claim's numbers depend on."""
    claim = CASES["base"] | keys
    tasks = {"task": claim["task"]}
    study = audits.write_study(folder, {"claim": claim | {"task": "task"}}, tasks=tasks)
    [resolved] = resolve(load_study([study]), None).claims
    circuit, task = resolved.subject.circuit, resolved.subject.task

    def tokens(row):
        named = [row.positions[name] for name in sorted(circuit.positions)]
        return row.tokens, row.counterfactual, row.answer, row.foil, row.group, row.cluster, named

    rows = [list(map(tokens, prompts.rows)) for prompts in task.encoded.test.values()]
    return circuit.parts, resolved.methods, task.main.prompts.metric, rows


@pytest.mark.parametrize("name", CASES["cases"])
def test_case(folder, name):
    case = CASES["cases"][name]
    try:
        found = reading(folder, case["given"])
    except AuditError as error:
        word = case.get("refuse") or case.get("or_refuse")
        if not word:
            raise
        assert word in str(error).replace(str(folder), "")
    else:
        assert "means" in case, "it should have been refused"
        assert found == reading(folder, case["means"])
