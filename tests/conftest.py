from functools import cache

import pandas as pd
import pytest
import torch
from hypothesis import Phase, settings

import audits
from calibration import cases
from circuitaudit.engine.load import load_backend
from family_models import save_family

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    max_examples=12,
    database=None,
    phases=[Phase.generate],
)
settings.load_profile("seeded")
torch.set_num_threads(1)


@pytest.fixture(scope="session")
def model_of(tmp_path_factory):
    return cache(lambda family: save_family(tmp_path_factory.mktemp(family), family))


@pytest.fixture(scope="session")
def backend_of(model_of):
    return cache(lambda family, name="incremental": load_backend(name, model_of(family)))


@pytest.fixture(scope="session")
def constructed(tmp_path_factory):
    """A folder with every constructed model and prompt file."""
    return cases.write_study(tmp_path_factory.mktemp("constructed")).parent


@pytest.fixture(scope="session")
def published(constructed, tmp_path_factory):
    """The results folder of a study with replicas, controls, a corpus and all further evidence."""
    (constructed / "corpus.txt").write_text(
        " ".join(pd.read_csv(constructed / "asked.csv")["prompt"])
    )
    true, evidence = cases.CASES["true_circuit"].claim, ["completeness", "minimality"]
    claims = {
        "true_circuit": true
        | {"evidence": ["per_prompt", "hypothesis_tests", *evidence], "corpus": "corpus.txt"},
        "one_stage": cases.CASES["one_stage"].claim,
        "told": {
            "model": true["model"],
            "task": "told",
            "circuit": {"propose": {"threshold": 0.1}},
            "controls": ["asked"],
            "contrasts": ["hinted"],
            "evidence": ["size_curve"],
        },
    }
    directory = tmp_path_factory.mktemp("published")
    audits.run_jobs(audits.write_study(constructed, claims, tasks=cases.TASKS), directory)
    return directory / "results"
