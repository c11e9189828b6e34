"""The model jobs on one (model, prompts): its cache, and any measurement on it."""

from dataclasses import asdict
from functools import cached_property
from typing import Any

from circuitaudit.job import Job, package_versions
from circuitaudit.methods import DONORS, family
from circuitaudit.pipeline import resources
from circuitaudit.pipeline.draws import DrawRanges
from circuitaudit.pipeline.graph import Graph
from circuitaudit.pipeline.inputs import PromptSet
from circuitaudit.pipeline.models import Model
from circuitaudit.study.study import Study

Shard = tuple[int, int, int]  # start, stop and tokens


class Dataset:
    def __init__(
        self, graph: Graph, study: Study, model: Model, backend: str, prompts: PromptSet
    ) -> None:
        self.graph, self.study, self.model, self.backend = graph, study, model, backend
        self.prompt_set, self.label = prompts, f"{prompts.label} on {model.label}"
        self.shards: list[Shard] = prompts.prompts.shards(study.engine.shard_tokens)
        self.source, self.folder = self._weights()
        self._means: dict[str, str] = {}

    def _weights(self) -> tuple[str | None, str]:
        """The output of the job that provides the weights, if one must, and their folder."""
        spec = self.model.spec
        if self.model.folder is None:
            settings: dict[str, Any] = {"recipe": spec.toy, "seed": spec.seed} | _versions("torch")
            job = self.graph.add("train", f"toy model, seed {spec.seed}", {}, settings)
            return job.outputs["checkpoints"], f"{job.outputs['checkpoints']}/step{spec.step}"
        folder = str(self.model.folder)
        if not self.model.is_on_hub:
            return None, folder
        settings = {"name": spec.name, "revision": spec.revision}
        job = self.graph.add("fetch", self.model.label, {}, settings, {"model": folder})
        return job.outputs["receipt"], folder

    @cached_property
    def described(self) -> list[dict[str, Any]]:
        model = self.model
        return [
            {
                "name": model.label,
                "revision": model.spec.revision,
                "digest": model.identity,
                "tokenizer": model.tokenizer_digest,
            }
        ]

    @cached_property
    def prompts(self) -> str:
        model, own = self.model, self.prompt_set
        local = {
            "source": own.source,
            "tokenizer": model.folder and str(model.folder),
            "shape": asdict(model.shape),
        }
        settings = {"content": own.content, "tokenizer": model.tokenizer_digest}
        return self.graph.add("prompts", own.label, {}, settings, local).outputs["prompts"]

    def model_job(
        self,
        rule: str,
        label: str,
        inputs: dict[str, Any],
        settings: dict[str, Any],
        work: tuple[int, float],
        local: dict[str, Any] | None = None,
        key: str | None = None,
    ) -> Job:
        """`work` is the tokens of a run, and how many whole forward passes the runs are worth."""
        inputs, settings = self._complete(inputs, settings)
        engine = self.study.engine.model_copy(update={"dtype": settings["dtype"]})
        local = (local or {}) | {
            "model": self.folder,
            "models": self.described,
            "stamps": self.model.stamps,
            "device": engine.device,
            "batch_tokens": engine.batch_tokens,
        }
        needs = resources.model_job(self.model.shape, engine, settings["backend"], *work)
        if rule == "activations":
            needs["cache"] = work[0] * resources.cache_bytes_per_token(
                self.model.shape, engine.dtype
            )
        return self.graph.add(rule, label, inputs, settings, local, needs, key)

    def _complete(
        self, inputs: dict[str, Any], settings: dict[str, Any]
    ) -> tuple[dict[str, Any], dict[str, Any]]:
        engine = {"backend": self.backend, "dtype": self.study.engine.dtype} | settings
        libraries = (
            () if engine["backend"] == "incremental" else ("transformers", engine["backend"])
        )
        return (
            {"model": self.source, "prompts": self.prompts} | inputs,
            {"model": self.model.identity} | engine | _versions("torch", *libraries),
        )

    @cached_property
    def _cache(self) -> list[Job]:
        return [
            self.model_job(
                "activations", self._label(shard), {}, {"rows": shard[:2]}, (shard[2], 3)
            )
            for shard in self.shards
        ]

    @property
    def baseline(self) -> list[str]:
        return [job.outputs["scores"] for job in self._cache]

    def means(self, method: str) -> str | None:
        if family(method) == "mean" and method not in self._means:
            shards = [job.outputs["activations"] for job in self._cache]
            slots = sum(length for length, _ in {row.group for row in self.prompt_set.prompts.rows})
            engine = self.study.engine
            job = self.graph.add(
                "means",
                f"{self.label}, {method}",
                {"prompts": self.prompts, "activations": shards},
                {"method": method, "shards": [shard[:2] for shard in self.shards]},
                resources=resources.means_job(
                    self.model.shape, engine.dtype, engine.shard_tokens, slots
                ),
            )
            self._means[method] = job.outputs["means"]
        return self._means.get(method)

    def measure(
        self, rule: str, circuit: str, method: str | None, runs: float, **settings: Any
    ) -> list[str]:
        """One job for each shard."""
        jobs = [
            self.model_job(
                rule, self._label(shard, method), inputs, own, _work(shard, runs, method)
            )
            for shard, inputs, own in self._per_shard(circuit, method, settings)
        ]
        return [path for job in jobs for path in job.outputs.values()]

    def random_baseline(
        self, circuit: str, method: str, draws: int, match: str, ranges: DrawRanges
    ) -> list[str]:
        rule, outputs = "random_baseline", []
        settings = {"seed": self.study.seed, "match": match}
        for shard, inputs, own in self._per_shard(circuit, method, settings):
            series = self.graph.key(rule, *self._complete(inputs, own))
            for start, stop in ranges.cover(series, draws):
                job = self.model_job(
                    rule,
                    f"{self._label(shard, method)}, draws {start + 1} to {stop}",
                    inputs,
                    own | {"draws": [start, stop]},
                    _work(shard, stop - start, method),
                    key=f"{series}-{start}-{stop}",
                )
                outputs.append(job.outputs["scores"])
        return outputs

    def _per_shard(
        self, circuit: str, method: str | None, settings: dict[str, Any]
    ) -> list[tuple[Shard, dict[str, Any], dict[str, Any]]]:
        shared = {"circuit": circuit, "means": self.means(method or "")}
        seed = {"seed": self.study.seed} if method == "resample_shuffled" else {}
        return [
            (
                shard,
                shared | {"activations": job.outputs["activations"]},
                settings | seed | {"method": method, "rows": shard[:2]},
            )
            for shard, job in zip(self.shards, self._cache, strict=True)
        ]

    def _label(self, shard: Shard, method: str | None = None) -> str:
        rows = f", rows {shard[0] + 1} to {shard[1]}" if len(self.shards) > 1 else ""
        return f"{self.label}{f', {method}' if method else ''}{rows}"


def _work(shard: Shard, runs: float, method: str | None) -> tuple[int, float]:
    return shard[2], (runs + 1) * DONORS if method == "resample_shuffled" else runs


def _versions(*packages: str) -> dict[str, Any]:
    return {"versions": {name: package_versions().get(name) for name in packages}}
