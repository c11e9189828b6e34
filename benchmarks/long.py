"""What long prompts cost: python -m benchmarks.long cache, memory or plan. Linux only.

`cache` audits one claim with all its activations kept, and again with few kept. `memory` gives
the peak of one intact and one edited pass by the prompt's length. `plan` gives what `check` says
of Llama-3.1-8B's shape on one GPU.
"""

import argparse
import csv
import json
import multiprocessing
import random
import re
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import pandas as pd
import yaml

from benchmarks.runs import measure
from benchmarks.shapes import LLAMA_3_1_8B
from circuitaudit.models.hub import fetch_description
from circuitaudit.plan.build import build_plan
from circuitaudit.plan.costs import needs_of
from circuitaudit.plan.resolve.study import resolve
from circuitaudit.study.file import load_study
from circuitaudit.tasks.builtin import words

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def write_prompts(path: Path, count: int, length: int) -> None:
    """Of one-token words. No two texts share a start, which would be stored once."""
    from circuitaudit.models.tokenizer import Tokenizer

    tokenizer, rng = Tokenizer.load(fetch_description(MODEL, None)), random.Random(0)
    pool = [f" {word}" for word in words.PLACES if tokenizer.is_one_token(f" {word}")]
    with path.open("w", newline="") as file:
        writer = csv.writer(file)
        writer.writerow(["prompt", "counterfactual", "answer", "foil"])
        for _ in range(count):
            texts = ["".join(rng.choices(pool, k=length)) for _ in range(2)]
            writer.writerow([*texts, *rng.sample(pool, 2)])


def compare_caches(folder: Path, options: argparse.Namespace) -> None:
    write_prompts(folder / "prompts.csv", options.prompts, options.length)
    claim = {
        "model": MODEL,
        "task": str(folder / "prompts.csv"),
        "circuit": ["a12.h1", "a18.h2", "a23.h0@end"],
        "methods": ["mean"],
        "stress_test": False,
        "random_circuits": options.draws,
    }
    estimates = []
    for limit in options.cache_gb:
        run = folder / f"{limit}"
        engine = {"device": "cpu", "cache_gb": limit, "shard_tokens": options.shard_tokens}
        measured = measure({"claims": {"claim": claim}, "engine": engine}, run)
        kept = sum(file.stat().st_size for file in run.glob("results/activations/shards/*"))
        print(f"cache_gb {limit}: {measured}, {kept / 1024**3:.2f} GB of shards", flush=True)
        # A shared machine drifts between two runs, and this share of one run does not.
        logs = "".join(log.read_text() for log in run.glob("results/logs/**/*.log"))
        again = list(map(float, re.findall(r"again, in ([\d.]+) s", logs)))
        print(f"  {len(again)} shards were computed again, in {sum(again):.0f} s.", flush=True)
        estimates.append(pd.read_parquet(run / "results" / "estimates.parquet"))
    for other in estimates[1:]:
        pd.testing.assert_frame_equal(other, estimates[0], check_exact=True)
        print("The estimates are identical.")


def peak_of_a_pass(name: str, length: int) -> float:
    """In GB, with the process and the weights."""
    import torch

    from circuitaudit.circuits.parts import Circuit, Node
    from circuitaudit.engine import cache
    from circuitaudit.engine.intervention import knockout
    from circuitaudit.engine.load import load_backend
    from circuitaudit.engine.runner import Runner
    from circuitaudit.models.hub import fetch_weights
    from circuitaudit.tasks.prompts import Prompt, Prompts

    folder = fetch_description(MODEL, None)
    fetch_weights(MODEL, folder)
    backend = load_backend(name, folder)
    tokens = tuple(random.Random(0).choices(range(backend.shape.vocabulary), k=length))
    rows = (Prompt(tokens, tokens, ((1,),), ((2,),), "all", None, {}),)
    with torch.no_grad():
        runner = Runner(backend, Prompts(rows), rows, cache.record(backend, rows, ["prompt"], 1536))
        runner.measure([knockout(Circuit.of([Node(23, 0)]), "zero")])
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024**2


def compare_lengths(folder: Path, options: argparse.Namespace) -> None:
    for name in options.backends:
        for length in (800, 8000):
            with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
                peak = process.submit(peak_of_a_pass, name, length).result()
            print(f"{name}, {length:,} tokens: {peak:.2f} GB", flush=True)


def plan_for_llama(folder: Path, options: argparse.Namespace) -> None:
    """The folder has its config, another model's tokenizer, and an empty file for the weights."""
    model = folder / "model"
    model.mkdir()
    (model / "config.json").write_text(json.dumps(LLAMA_3_1_8B))
    (model / "pytorch_model.bin").touch()
    for file in fetch_description(MODEL, None).glob("*token*.json"):
        (model / file.name).symlink_to(file)
    write_prompts(folder / "prompts.csv", 100, 4000)
    claim = {"model": "model", "task": "prompts.csv", "circuit": ["a15.h30", "a16.h1", "a24.h27"]}
    study = {"claims": {"claim": claim}, "engine": {"device": "cuda", "dtype": "bfloat16"}}
    (folder / "study.yaml").write_text(yaml.safe_dump(study))
    plan = build_plan(resolve(load_study([folder / "study.yaml"]), None))
    print(*needs_of(plan).sentences(), sep="\n")
    jobs = pd.DataFrame([job.resources for job in plan.jobs.values() if job.resources["gpu"]])
    print(f"{len(jobs):,} jobs on the GPU. The most that one asks for:")
    print(jobs[["threads", "mem_mb", "gpu_mb", "runtime"]].max().to_string())


def main() -> None:
    parts = {"cache": compare_caches, "memory": compare_lengths, "plan": plan_for_llama}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--prompts", type=int, default=10)
    parser.add_argument("--length", type=int, default=1500, help="in tokens")
    parser.add_argument("--draws", type=int, default=10)
    parser.add_argument("--cache-gb", type=float, nargs="+", default=[20, 1])
    parser.add_argument("--shard-tokens", type=int, default=4096)
    parser.add_argument("--backends", nargs="+", default=["incremental", "nnsight"])
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        parts[options.part](Path(folder), options)


if __name__ == "__main__":
    main()
