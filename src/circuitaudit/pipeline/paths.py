"""Where each rule's files go. `{key}` is the job's digest."""

from pathlib import Path

from circuitaudit.storage.schema import TABLES

RESULTS = Path("results")
PLAN = RESULTS / "measurements" / "plan.json"
DIGESTS = RESULTS / "measurements" / "digests.json"
CACHE_FOLDERS = ("activations", "measurements", "models", "claims", "logs")


def _scores(rule: str) -> dict[str, str]:
    return {"scores": f"measurements/{rule}/{{method}}/{{key}}.parquet"}


def _claim_tables(rule: str, names: str) -> dict[str, str]:
    return {name: f"claims/{rule}/{{key}}.{name}.parquet" for name in names.split()}


CIRCUIT = "measurements/circuits/{}/{{key}}.json"
CACHED = {
    "fetch": {"receipt": "models/fetched/{key}.json"},
    "train": {"checkpoints": "models/trained/{key}"},
    "prompts": {"prompts": "measurements/prompts/{key}.parquet"},
    "circuit": {"circuit": CIRCUIT.format("given")},
    "propose": {"circuit": CIRCUIT.format("proposed")},
    "match": {"circuit": CIRCUIT.format("matched")},
    "activations": {
        "activations": "activations/shards/{key}.safetensors",
        "scores": "measurements/baseline/{key}.parquet",
    },
    "means": {"means": "activations/means/{method}/{key}.safetensors"},
    "restore": {"scores": "measurements/restore/{key}.parquet"},
    "cross_entropy": {"tokens": "measurements/cross_entropy/{method}/{key}.parquet"},
    "verify": {"differences": "measurements/verify/{key}.parquet"},
    "replication": _claim_tables("replication", "estimates contexts matches"),
    "estimates": _claim_tables("estimates", "estimates prompt_scores random_draws"),
    "ce_estimates": _claim_tables(
        "ce_estimates", "estimates ce_tokens corpus_tokens cross_entropy"
    ),
    "scorecard": _claim_tables(
        "scorecard", "scorecard method_verdicts contexts controls circuit_by_task claims"
    ),
} | {
    rule: _scores(rule)
    for rule in (
        "ablate",
        "random_baseline",
        "confounds",
        "nodes",
        "specificity",
        "contrast",
        "evidence",
    )
}
PUBLISHED = {
    "publish": {name: f"{name}.parquet" for name in TABLES}
    | {"markdown": "scorecard.md", "manifest": "manifest.json"},
    "report": {"report": "report.html"},
    "paper": {"paper": "paper"},
}
# The cross-entropy stage alone has a folder of its own, and leaves a scorecard as it is.
CE_DELTA = RESULTS / "ce_delta"


def outputs(rule: str, only: str | None = None) -> dict[str, str]:
    if rule == "publish" and only:
        return {name: f"{CE_DELTA}/{name}.parquet" for name in CACHED["ce_estimates"]}
    return {name: f"{RESULTS}/{path}" for name, path in (CACHED | PUBLISHED)[rule].items()}


def log(rule: str) -> str:
    if rule in PUBLISHED:
        return f"{RESULTS}/logs/{rule}.log"
    by_method = "{method}" in next(iter(CACHED[rule].values()))
    return f"{RESULTS}/logs/{rule}/{'{method}/' if by_method else ''}{{key}}.log"
