"""A claim's cross-entropy deltas: per token, pooled, and in bands."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Self

import pandas as pd

from circuitaudit.analysis import cross_entropy
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import bootstrap_of
from circuitaudit.methods import CORPUS_METHODS
from circuitaudit.stages.cross_entropy import TokenLosses
from circuitaudit.stages.stage import File, Job, Record, Stage, claim_tables
from circuitaudit.storage.parquet import read_cached
from circuitaudit.storage.schema import frame

if TYPE_CHECKING:
    from circuitaudit.pipeline.claim_plan import ClaimPlan
    from circuitaudit.pipeline.dataset import Dataset


class TokenFiles(Record):
    prompts: File
    tokens: dict[str, list[File]]  # by method


class CeEstimates(Stage):
    publishes = ("estimates", "ce_tokens", "corpus_tokens", "cross_entropy")
    outputs = claim_tables("ce_estimates", *publishes)

    scopes: dict[str, TokenFiles]
    verify: File | None  # not read: a claim that fails its check gets no numbers
    methods: list[str]  # in their order, which a mapping's digest does not see
    seed: int
    bootstrap: int

    @classmethod
    def for_claim(cls, claim: "ClaimPlan") -> Self:
        def losses(dataset: "Dataset", methods: Sequence[str]) -> TokenFiles:
            tokens = {m: dataset.measure(TokenLosses, claim.circuit, m) for m in methods}
            return TokenFiles(prompts=dataset.prompts, tokens=tokens)

        scopes = {"all": losses(claim.main, claim.methods)}
        for corpus in claim.resolved.corpora:
            scopes[f"corpus:{corpus.label}"] = losses(claim.dataset(corpus), CORPUS_METHODS)
        return cls(
            scopes=scopes,
            verify=claim.verification(),
            methods=claim.methods,
            seed=claim.study.seed,
            bootstrap=claim.study.bootstrap,
        )

    def run(self, job: Job) -> None:
        out, bands = Estimates(), []
        tables = {name: [frame(name)] for name in ("ce_tokens", "corpus_tokens")}
        for scope, inputs in self.model_dump()["scopes"].items():
            prompts = read_cached(inputs["prompts"])
            bootstrap = bootstrap_of(
                prompts, self.model_dump(), "task" if scope == "all" else scope
            )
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
        job.write_tables(
            estimates=out.table(), cross_entropy=frame("cross_entropy", bands), **joined
        )
