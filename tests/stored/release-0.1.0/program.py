"""Uses every public name, command, flag and study key of the manual of version 0.1.0.

Run it in a copy of its folder: python program.py [PART ...]
"""

import json
import subprocess
import sys
from pathlib import Path

import yaml

import circuitaudit

GPT2 = "openai-community/gpt2"
HEADS = ["a0.h2", "a1.h5"]
CLAIM = {"model": "models/true", "task": "asked.csv", "circuit": HEADS}
CHEAP = {"methods": ["zero"], "random_circuits": 2, "evidence": []}
ENGINE = {"backend": "nnsight"}

EVERY_KEY = {
    "tasks": {
        "asked": {"file": "asked.csv", "bos": False, "metric": "logit_diff", "held_out": True},
        "told": {
            "file": "told.csv",
            "metric": "prob_diff",
            "answer_prefix": " ",
            "columns": {"prompt": "prompt"},
            "drop_unequal": True,
            "trust_token_ids": True,
        },
        "likely": {"file": "told.csv", "metric": "answer_prob"},
        "right": {"file": "told.csv", "metric": "accuracy"},
        "few": {"builtin": "ioi", "prompts": 24, "seed": 1, "bos": True},
    },
    "claims": {
        "listed": {
            "model": {"name": "models/true", "label": "true", "step": 1000},
            "task": "asked",
            "circuit": ["a0.h2", "L1H5", "2.3", [2, 4], "m0", "a2.h1@end"],
            "controls": ["likely", {"task": "told", "related_because": "The same cues."}],
            "contrasts": ["right"],
            "methods": ["mean", "resample", "zero"],
            "random_circuits": 5,
            "random_match": "layer",
            "complement": "all",
            "corpus": ["corpus.txt"],
            "evidence": ["per_prompt", "completeness", "minimality", "hypothesis_tests"],
            "replicas": {
                "seeds": [{"model": "models/seed", "name": "other", "circuit": HEADS}],
                "checkpoints": [{"name": "models/early", "step": 400}],
                "match_window": 2,
            },
        },
        "roles": {
            **CLAIM,
            "circuit": {"roles": {"first": ["a0.h2"], "second": ["a1.h5"]}},
            "methods": ["mean_clean", "mean_global", "resample_shuffled"],
            "random_match": "any",
            "complement": "heads",
        },
        "top": {
            **CLAIM,
            "circuit": {"file": "edges.json", "top": 3, "rank": "signed"},
            "evidence": ["size_curve"],
        },
        "over": {
            **CLAIM,
            "circuit": {"file": "edges.json", "threshold": 0.5, "rank": "absolute", "as": "nodes"},
            "complement": "auto",
        },
        "file": {**CLAIM, "circuit": "all_heads.txt"},
        "proposed": {
            **CLAIM,
            "circuit": {"propose": {"top": 2, "mlps": True}},
            "replicas": {"seeds": ["models/seed"], "propose": {"top": 2}},
        },
        "toy": {
            "model": {"toy": "induction", "seed": 1, "step": 500},
            "task": "periodic",
            "circuit": {"propose": {"threshold": 0.02}},
            "replicas": {"seeds": [{"toy": "induction"}], "propose": {"threshold": 0.02}},
        },
        "published": {
            "model": {"name": GPT2, "revision": "main"},
            "task": "few",
            "circuit": {"builtin": "ioi_name_movers"},
            "controls": ["sva"],
        },
    },
    "thresholds": {
        "necessity": 0.2,
        "random": 0.1,
        "sufficiency": 0.8,
        "specificity": 1.5,
        "method_spread": 0.3,
    },
    "seed": 3,
    "bootstrap": 100,
    "engine": {
        "backend": "auto",
        "device": "cpu",
        "dtype": "bfloat16",
        "batch_tokens": 512,
        "shard_tokens": 2048,
        "shard_draws": 50,
    },
    "only": "ce_delta",
}

MODULE = """
import circuitaudit

module audit:
    snakefile: str(circuitaudit.SNAKEFILE)
    config: {"study": "small.yaml"}

use rule * from audit as audit_*

rule mine:
    default_target: True
    input: "results/scorecard.parquet"
"""


def call(*arguments, module="circuitaudit", expect=0):
    done = subprocess.run(
        [sys.executable, "-m", module, *arguments], capture_output=True, text=True
    )
    assert done.returncode == expect, (arguments, done.stdout[-3000:], done.stderr[-3000:])
    return done.stdout


def write(name, study):
    Path(name).write_text(yaml.safe_dump(study))
    return name


def small_study():
    return write("small.yaml", {"claims": {"claim": CLAIM | CHEAP}, "engine": ENGINE})


def keys():
    call("check", write("every_key.yaml", EVERY_KEY))
    for backend in ("incremental", "transformer_lens"):
        engine = {"backend": backend, "device": "auto", "dtype": "float32"}
        call("check", write("backend.yaml", {"claims": {"claim": CLAIM}, "engine": engine}))


def commands():
    assert call("--version").strip()
    assert "ioi_wang2022" in call("list")
    call("init", "first")
    call("check", "first/study.yaml")
    one_claim = ["--model", "models/true", "--task", "asked.csv", "--circuit", "0.2,1.5"]
    call("check", *one_claim, "--control", "told.csv")
    call("run", *one_claim, "--control", "told.csv", "-d", "dry", "-n")
    call("run", "--tasks", "ioi", "sva", "--metric", "ce_delta", "-d", "dry", "-n")
    call("check", "missing.yaml", expect=2)


def runs():
    call("run", small_study(), "--directory", "work", "--cores", "2")
    assert "claim" in call("show", "work")
    rows = json.loads(call("show", "--directory", "work", "--json"))
    assert [row["criterion"] for row in rows] == ["I1", "I2", "I3", "I4", "I5"]
    call("cache", "small.yaml", "-d", "work", "--clean")
    call("pack", "small.zip", "--directory", "work")
    call("reproduce", "small.zip", "--directory", "again", "--cores", "2")
    assert Path("again/differences.parquet").is_file()
    call("run", "small.yaml", "-d", "work", "-c", "2", "--metric", "ce_delta")
    assert Path("work/results/ce_delta/ce_tokens.parquet").is_file()

    from_file = circuitaudit.audit("small.yaml", directory="work", cores=2)
    assert from_file.scorecard["verdict"].tolist() == [row["verdict"] for row in rows]


def python():
    results = circuitaudit.audit_claim(*CLAIM.values(), directory="notebook", cores=2, **CHEAP)
    assert isinstance(results, circuitaudit.Results)
    necessity = results.estimates.query("quantity == 'necessity' and scope == 'all'")
    assert necessity["estimate"].item() > 0.9
    stored = circuitaudit.load(directory="notebook")
    assert stored.scorecard["claim"].tolist() == ["claim"] * 5
    assert len(stored.prompt_scores) and len(stored.ce_tokens)
    assert len(stored.table("random_draws")) == 2
    assert stored.provenance["settings"]["study"]["bootstrap"] == 2000
    assert "<table" in stored._repr_html_()
    try:
        circuitaudit.audit({"claims": {"claim": CLAIM | {"circuit": ["a9.h9"]}}}, directory="bad")
    except circuitaudit.AuditError as error:
        assert "a9.h9" in error.problems[0]
    else:
        raise AssertionError("a head that the model lacks was accepted")


def module():
    Path("mine.smk").write_text(MODULE)
    Path("elsewhere").mkdir()
    study = Path(small_study()).absolute()
    direct = ["--snakefile", str(circuitaudit.SNAKEFILE), "--configfile", str(study)]
    call(*direct, "--directory", "elsewhere", "--cores", "all", "-n", module="snakemake")
    assert "audit_scorecard" in call("--snakefile", "mine.smk", "-n", module="snakemake")


if __name__ == "__main__":
    for part in (keys, commands, runs, python, module):
        if part.__name__ in sys.argv[1:] or not sys.argv[1:]:
            part()
