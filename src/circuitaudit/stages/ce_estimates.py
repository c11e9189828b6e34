"""A claim's cross-entropy deltas: per token, pooled, and in bands."""

import pandas as pd

from circuitaudit.analysis import cross_entropy
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import bootstrap_of
from circuitaudit.job import Job
from circuitaudit.storage.parquet import read_cached, write_outputs
from circuitaudit.storage.schema import frame


def run(job: Job) -> None:
    out, bands = Estimates(), []
    tables = {name: [frame(name)] for name in ("ce_tokens", "corpus_tokens")}
    for scope, inputs in job.inputs["scopes"].items():
        prompts = read_cached(inputs["prompts"])
        bootstrap = bootstrap_of(prompts, job.settings, "task" if scope == "all" else scope)
        name = "ce_tokens" if scope == "all" else "corpus_tokens"
        for method, paths in inputs["tokens"].items():
            tokens = cross_entropy.with_text(read_cached(paths), prompts)
            cross_entropy.add_deltas(out, method, scope, bootstrap, tokens)
            corpus = scope.removeprefix("corpus:")
            tables[name].append(frame(name, tokens.assign(method=method, corpus=corpus)))
        for method in inputs["tokens"]:
            deltas = (out.get(q, method, scope).value for q in ("ce_delta", "ce_delta_answer"))
            flags = cross_entropy.flags(out, method, scope, list(inputs["tokens"]))
            bands.append((method, scope, *map(cross_entropy.band, deltas), "; ".join(flags)))
    joined = {name: pd.concat(parts) for name, parts in tables.items()}
    write_outputs(job, estimates=out.table(), cross_entropy=frame("cross_entropy", bands), **joined)
