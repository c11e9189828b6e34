"""The model jobs on one (model, prompts): its cache, and any measurement on it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from math import ceil
from typing import Any

from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.circuits.parts import Circuit
from circuitaudit.engine.footprint import cache_bytes_per_token, number_bytes
from circuitaudit.errors import AuditError
from circuitaudit.jobs.files import SampleFiles
from circuitaudit.jobs.judges import Classifier, Judge
from circuitaudit.jobs.measuring import Fitting, Measurement, ModelStage
from circuitaudit.jobs.setup import ModelSetup, Units
from circuitaudit.jobs.stage import Job, files_in
from circuitaudit.methods import DONORS, METHODS, family, is_fitted, takes_donors
from circuitaudit.plan import costs
from circuitaudit.plan.job_set import JobSet
from circuitaudit.plan.resolve.models import Model
from circuitaudit.plan.resolve.subjects import Subject
from circuitaudit.plan.resolve.tasks import PromptSet, ResolvedTask
from circuitaudit.stages.check.verify import Verify, sample_of
from circuitaudit.stages.discover.fit import FITTED_RUNS, TYPICAL_PASSES, Fit, FittedRun
from circuitaudit.stages.measure.judge import JudgedReplies
from circuitaudit.stages.measure.random_baseline import RandomBaseline
from circuitaudit.stages.measure.shifts import Shifts
from circuitaudit.stages.measure.spread import Spread
from circuitaudit.stages.prepare.activations import Activations
from circuitaudit.stages.prepare.fetch import Fetch
from circuitaudit.stages.prepare.means import Means
from circuitaudit.stages.prepare.prompts import TokenisedPrompts
from circuitaudit.stages.prepare.train import Train
from circuitaudit.study.claim import Claim
from circuitaudit.study.study import Study
from circuitaudit.versions import versions_of

# The first draws go in small jobs, so that asking for a few more computes little again.
FIRST_DRAWS = 100
FIRST_DRAWS_PER_JOB = 10
RECORDING_PASSES = 2  # over the prompts and the counterfactuals
GB = 1024**3


@dataclass(frozen=True)
class Shard:
    rows: tuple[int, int]
    tokens: int


class PromptsOnModel:
    def __init__(
        self,
        jobs: JobSet,
        study: Study,
        model: Model,
        backend: str,
        prompts: PromptSet,
        units: Units,
    ) -> None:
        self.jobs = jobs
        self.study = study
        self.model = model
        self.backend = backend
        self.prompt_set = prompts
        self.has_edges = False  # whether a claim ablates edges here, which takes more memory
        self.units = units
        self.label = f"{prompts.label} on {model.label}"
        self.shards = [
            Shard((start, stop), tokens)
            for start, stop, tokens in prompts.prompts.shards(study.engine.shard_tokens)
        ]
        self._emptied: set[str] = set()  # the shards whose values are not kept
        self._means: dict[str, str] = {}
        self._replies: dict[str, str] = {}  # by a table of judged scores, that of their texts

    def setup(self, backend: str | None = None) -> ModelSetup:
        """By default with the claim's backend."""
        engine = self.study.engine
        backend = backend or self.backend
        if engine.split_gb and backend != engine.backend:
            raise AuditError(
                "gradients, which this claim needs, cannot be taken in a split model. Remove "
                "`engine.split_gb`, or give the circuit and use no optimal ablation."
            )
        if engine.split_gb and (self.model.base or self.model.quantised):
            raise AuditError(
                f"{self.model.label} has weights that are merged or dequantised as they load, so "
                "it cannot be split. Save it as a plain model, or remove `engine.split_gb`."
            )
        libraries = () if backend == "incremental" else ("transformers", backend)
        (source, folder), (adapter_source, adapter_folder) = self._weights
        return ModelSetup(
            identity=self.model.identity,
            source=source,
            backend=backend,
            dtype=engine.dtype,
            versions=versions_of("torch", *libraries),
            folder=folder,
            adapter_source=adapter_source,
            adapter_folder=adapter_folder,
            stamps=self.model.stamps,
            device=engine.device,
            split_gb=engine.split_gb,
            batch_tokens=engine.batch_tokens,
        )

    @cached_property
    def _weights(self) -> tuple[tuple[str | None, str], tuple[str | None, str | None]]:
        """Those of the whole model, and those of its adapter."""
        if self.model.base:
            return self._provided(self.model.base), self._provided(self.model)
        return self._provided(self.model), (None, None)

    def _provided(self, model: Model) -> tuple[str | None, str]:
        """The output of the job that provides the weights, if one must, and their folder."""
        spec = model.spec
        if spec.toy:
            train = Train(recipe=spec.toy, seed=spec.seed, versions=versions_of("torch"))
            job = self.jobs.add(train, f"toy model, seed {spec.seed}", costs.TRAINING_JOB)
            trained = job.outputs["checkpoints"]
            return trained, f"{trained}/step{spec.step}"
        folder = str(model.folder)
        if not (spec.name and spec.revision):
            return None, folder
        # An adapter has its base's sizes, and its own file is small.
        needs = costs.TABLE_JOB | {"download": 0 if model.base else model.sizes.file_bytes}
        fetch = Fetch(name=spec.name, revision=spec.revision, folder=folder)
        return self.jobs.add(fetch, model.label, needs).outputs["receipt"], folder

    @cached_property
    def prompts(self) -> str:
        return self._table_of(self.prompt_set)

    def _table_of(self, prompts: PromptSet) -> str:
        stage = TokenisedPrompts(content_digest=prompts.content, source=prompts.source)
        return self.jobs.add(stage, prompts.label).outputs["prompts"]

    def add(self, stage: ModelStage, label: str, shard: Shard | None = None) -> Job:
        """A job on one shard, or else on all the prompts."""
        tokens = shard.tokens if shard else sum(each.tokens for each in self.shards)
        tokens = ceil(tokens * stage.share_of_rows())
        passes = stage.passes()
        if isinstance(stage, Measurement) and takes_donors(stage.method):
            passes = (passes + 1) * DONORS
        if isinstance(stage, Measurement) and stage.fitting:
            passes += max(0, passes - len(stage.fitting.stored)) * TYPICAL_PASSES
        if not self._emptied.isdisjoint(files_in(stage)):
            passes += RECORDING_PASSES
        needs = self._model_job(
            stage.model.backend,
            tokens,
            passes,
            self.has_edges,
            self._reply_tokens(stage, shard),
        )
        for memory in ("mem_mb", "gpu_mb"):
            if needs[memory]:
                needs[memory] += self._units_megabytes(tokens)
        if isinstance(stage, Activations) and stage.is_kept:
            needs["cache"] = self._cache_bytes(tokens)
        return self.jobs.add(stage, label, needs)

    def _model_job(self, *work: Any) -> dict[str, int]:
        """`work` is what `costs.model_job` takes after the engine."""
        model, engine = self.model, self.study.engine
        batched = engine.model_copy(update={"batch_tokens": self._batch_tokens})
        needs = costs.model_job(model.shape, model.sizes, batched, *work)
        if split := engine.split_gb:
            weights = model.sizes.count * number_bytes(engine.dtype)
            on_gpu = max((split[gpu] for gpu in engine.split_gpus), default=0)
            for memory, room in (("mem_mb", split.get("cpu", 0)), ("gpu_mb", on_gpu)):
                if needs[memory]:
                    needs[memory] -= int(max(0, weights - room * GB) / costs.MB)
            needs["gpu"] = len(engine.split_gpus)
        return needs

    @cached_property
    def _batch_tokens(self) -> int:
        """No prompt is cut."""
        sizes = (row.size for row in self.prompt_set.prompts.rows)
        return max(self.study.engine.batch_tokens, *sizes)

    def _cache_bytes(self, tokens: int) -> int:
        per_token = cache_bytes_per_token(self.model.shape, self.study.engine.dtype)
        return tokens * per_token + costs.further_cache_bytes(self.model.shape, self.units, tokens)

    def _units_megabytes(self, tokens: int, slots: int = 0) -> int:
        batch = min(tokens, self._batch_tokens)
        return costs.units_megabytes(self.model.shape, self.units, tokens, batch, slots)

    def _reply_tokens(self, stage: ModelStage, shard: Shard | None) -> tuple[int, int]:
        """As `costs.model_job` takes them. A run may read the other text in step."""
        prompts = self.prompt_set.prompts
        if not (prompts.generation and shard):
            return 0, 0
        rows = prompts.rows[slice(*shard.rows)]
        replies = ceil(len(rows) * stage.share_of_rows()) * prompts.generation.samples
        longest = max(len(row.tokens) for row in rows) + prompts.generation.tokens
        return replies * prompts.generation.tokens, 2 * replies * longest

    @cached_property
    def _cache(self) -> list[Job]:
        """Shards are kept in the order that they are planned, while `engine.cache_gb` has room."""
        caches = []
        earlier = [job for job in self.jobs.jobs.values() if job.rule == Activations.rule]
        used = sum(job.resources.get("cache", 0) for job in earlier)
        room = self.study.engine.cache_gb * GB - used
        for shard in self.shards:
            stage = Activations(
                model=self.setup(),
                prompts=self.prompts,
                rows=shard.rows,
                sites=self.units.sites(self.model.shape),
                is_kept=self._cache_bytes(shard.tokens) <= room,
                has_replies=self.prompt_set.prompts.generation is not None,
            )
            job = self.add(stage, self._label(shard), shard)
            if job.stage is stage:  # or else it was planned before, and is counted
                room -= job.resources.get("cache", 0)
            if "cache" not in job.resources:
                self._emptied.add(job.outputs["activations"])
            caches.append(job)
        return caches

    @property
    def baseline(self) -> list[str]:
        return [self._scores(job) for job in self._cache]

    def _scores(self, job: Job) -> str:
        """A model job's table of scores, or else a judge's of its replies."""
        written = self.prompt_set.as_written
        if written is None:
            return job.outputs["scores"]
        stage = JudgedReplies(
            generated=job.outputs["scores"],
            rows=self._table_of(written),
            judge=self._judge,
            tokenizer=self.model.tokenizer_folder,
            tokenizer_digest=self.model.tokenizer_digest,
        )
        outputs = self.jobs.add(stage, job.label.replace(":", ",", 1)).outputs
        self._replies[outputs["scores"]] = outputs["replies"]
        return outputs["scores"]

    @cached_property
    def _judge(self) -> Judge:
        judge = self.prompt_set.judge
        assert judge is not None
        name, revision, classifier = judge.spec.classifier, judge.spec.revision, judge.classifier
        if not (name and revision and classifier):
            return judge
        fetch = Fetch(name=name, revision=revision, folder=classifier.folder)
        receipt = self.jobs.add(fetch, name).outputs["receipt"]
        fetched = Classifier.model_validate(dict(classifier) | {"receipt": receipt})
        return judge.model_copy(update={"classifier": fetched})

    def replies(self, sample: SampleFiles, more: dict[str, list[str]]) -> dict[str, list[str]]:
        """By method, the tables of the texts behind the sample's scores, and behind `more`."""
        if not self.prompt_set.judge:
            return {}
        replies: dict[str, list[str]] = {}
        intact = (NO_METHOD, [*sample.baseline, *sample.restore])
        for method, scores in (intact, *sample.runs.items(), *more.items()):
            replies.setdefault(method, []).extend(self._replies[path] for path in scores)
        return replies

    def sample(
        self, runs: dict[str, list[str]], task: ResolvedTask | None, restore: Sequence[str] = ()
    ) -> SampleFiles:
        """`task` is the one that these prompts belong to. A corpus has none."""
        return SampleFiles(
            prompts=self.prompts,
            baseline=self.baseline,
            runs=runs,
            restore=list(restore),
            keeps_correct=task is not None and task.spec.keep == "correct",
            guesses_prefix=task is not None and task.guesses_prefix,
        )

    def means(self, method: str) -> str | None:
        """None for a method that takes no mean."""
        if family(method) == "mean" and method not in self._means:
            stage = Means(
                prompts=self.prompts,
                activations=[job.outputs["activations"] for job in self._cache],
                shards=[shard.rows for shard in self.shards],
                other_set=self.other_set if METHODS[method].reads_counterfactuals else [],
                method=method,
                dictionaries=self.units.dictionaries(),
                model=self.setup(),
            )
            prompts = self.prompt_set.prompts
            groups = {
                prompts.mean_group(row) if stage.other_set else row.group for row in prompts.rows
            }
            slots = sum(length for length, _ in groups)
            engine = self.study.engine
            largest = max(shard.tokens for shard in self.shards)
            needs = costs.means_job(self.model.shape, engine.dtype, largest, slots)
            if prompts.generation or not self._emptied.isdisjoint(files_in(stage)):
                needs = self._reading_needs(needs["mem_mb"] - costs.TABLE_JOB["mem_mb"])
            held = largest + 2 * slots
            if METHODS[method].is_grouped:
                per_pair = cache_bytes_per_token(self.model.shape, "float32")
                needs["cache"] = slots * per_pair // 2
            needs["mem_mb"] += self._units_megabytes(held, slots)
            job = self.jobs.add(stage, f"{self.label}, {method}", needs)
            self._means[method] = job.outputs["means"]
        return self._means.get(method)

    def _reading_needs(self, further_megabytes: int) -> dict[str, int]:
        """Of recording all prompts and any replies, a batch at a time."""
        prompts, batch = self.prompt_set.prompts, self._batch_tokens
        passes = RECORDING_PASSES if self._emptied else 0
        tokens = passes * sum(shard.tokens for shard in self.shards)
        if replies := prompts.generation:
            tokens += replies.samples * sum(row.size + replies.tokens for row in prompts.rows)
        needs = self._model_job(self.backend, batch, tokens / batch)
        return needs | {"mem_mb": needs["mem_mb"] + further_megabytes}

    @cached_property
    def other_set(self) -> list[tuple[int, int, str]]:
        """The rows and the cache of each shard of the set that the counterfactuals came from."""
        if not (others := self.prompt_set.other_set):
            return []
        on = PromptsOnModel(self.jobs, self.study, self.model, self.backend, others, self.units)
        cached = zip(on.shards, on._cache, strict=True)
        self._emptied |= on._emptied
        return [(*shard.rows, job.outputs["activations"]) for shard, job in cached]

    def measure(
        self, kind: type[Measurement], circuit: str, method: str, note: str = "", **settings: Any
    ) -> list[str]:
        """One job for each shard. `settings` are the stage's own fields."""
        stages = self.on_each_shard(kind, circuit, method, **settings)
        outputs: list[str] = []
        for shard, stage in zip(self.shards, stages, strict=True):
            job = self.add(stage, self._label(shard, method, note), shard)
            has_scores = job.outputs.get("scores", "").endswith(".parquet")
            outputs += [self._scores(job)] if has_scores else job.outputs.values()
        return outputs

    def on_each_shard(
        self, kind: type[Measurement], circuit: str, method: str, **settings: Any
    ) -> list[Measurement]:
        runs = FITTED_RUNS.get(kind.rule, ())
        fitting = self.fitting(method, circuit, runs, settings.get("complement", ""))
        return [
            kind(
                model=self.setup(),
                prompts=self.prompts,
                rows=shard.rows,
                activations=cache.outputs["activations"],
                circuit=circuit,
                method=method,
                means=self.means(method),
                fitting=fitting,
                donor_seed=self._donor_seed(method),
                units=self.units,
                **settings,
            )
            for shard, cache in zip(self.shards, self._cache, strict=True)
        ]

    def fitting(
        self, method: str, circuit: str, runs: Sequence[FittedRun], complement: str
    ) -> Fitting | None:
        """None for a method that fits nothing. A job fits for itself what is not among `runs`."""
        if not is_fitted(method):
            return None
        discovery = self._discovery
        return Fitting(
            model=discovery.setup(),
            prompts=discovery.prompts,
            start=discovery._overall_means(),
            seed=self.study.seed,
            stored=[self.fit(circuit, run, complement).outputs["constants"] for run in runs],
        )

    def _overall_means(self) -> str:
        means = self.means("mean_global")
        assert means is not None
        return means

    def fit(self, circuit: str, run: FittedRun, complement: str) -> Job:
        discovery = self._discovery
        stage = Fit(
            model=discovery.setup(),
            prompts=discovery.prompts,
            start=discovery._overall_means(),
            circuit=circuit,
            ablated=run,
            complement="" if run == "knockout" else complement,
            seed=self.study.seed,
        )
        return discovery.add(stage, f"{discovery.label}, {run}")

    @cached_property
    def _discovery(self) -> "PromptsOnModel":
        """The rows that constants are fitted on, with the backend that gives gradients."""
        rows = self.prompt_set.discovery or self.prompt_set
        return PromptsOnModel(self.jobs, self.study, self.model, "incremental", rows, self.units)

    def spread(self, circuit: str, method: str) -> str | None:
        """What random parts are matched on. None for heads, MLPs and edges, which need nothing."""
        if not self.units:
            return None
        stage = Spread(
            **self._over_all_shards(circuit),
            method=method,
            means=self.means(method),
            donor_seed=self._donor_seed(method),
        )
        return self.add(stage, f"{self.label}, {method}").outputs["spread"]

    def verify(self, example: Circuit, method: str, complement: str, **compared: bool) -> str:
        """One job serves all circuits with the kinds and bases of `example`, and the same runs."""
        shard = self.shards[0]
        traits = {"leaves": example.leaves, "positions": example.is_edges and example.positions}
        of_edges = {name for name, is_there in traits.items() if is_there}
        stage = Verify(
            model=self.setup(backend="nnsight"),
            checked=self.setup(),
            prompts=self.prompts,
            rows=shard.rows,
            sample=sample_of(self.prompt_set.prompts, shard.rows),
            activations=self._cache[0].outputs["activations"],
            kinds=sorted(of_edges | example.kinds & {"edge", "head", "mlp", "neuron"}),
            bases=example.named_bases,
            intact_below=example.intact_below,
            complement=complement,
            units=self.units,
            method=method,
            means=self._discovery._overall_means() if is_fitted(method) else self.means(method),
            seed=self._donor_seed(method),
            **compared,
        )
        return self.add(stage, f"{self.label}, {method}", shard).outputs["differences"]

    def shifts(self, circuit: str, note: str = "", **settings: Any) -> str:
        """What steering adds, as these rows give it."""
        stage = Shifts(**self._over_all_shards(circuit), **settings)
        return self.add(stage, ", ".join(filter(None, [self.label, note]))).outputs["shifts"]

    def _over_all_shards(self, circuit: str) -> dict[str, Any]:
        return {
            "model": self.setup(),
            "prompts": self.prompts,
            "activations": [job.outputs["activations"] for job in self._cache],
            "shards": [shard.rows for shard in self.shards],
            "circuit": circuit,
            "units": self.units,
        }

    def rows_of_a_draw(self, claim: Claim) -> dict[str, Any]:
        """The settings of a stage that scores random circuits."""
        rows = len(self.prompt_set.prompts.rows)
        per_draw = claim.prompts_per_draw(rows)
        return {
            "seed": self.study.seed,
            "prompts_per_draw": per_draw,
            "share_of_prompts": (per_draw or rows) / rows,
        }

    def _donor_seed(self, method: str) -> int:
        return self.study.seed if takes_donors(method) else 0

    def random_baseline(self, circuit: str, method: str, claim: Claim) -> list[str]:
        outputs = []
        for start, stop in draw_ranges(claim.draws_under(method), self.study.engine.shard_draws):
            outputs += self.measure(
                RandomBaseline,
                circuit,
                method,
                f"draws {start + 1} to {stop}",
                match=claim.random_match,
                spread=self.spread(circuit, method),
                draws=(start, stop),
                **self.rows_of_a_draw(claim),
            )
        return outputs

    def _label(self, shard: Shard, *details: str) -> str:
        start, stop = shard.rows
        rows = f"rows {start + 1} to {stop}" if len(self.shards) > 1 else ""
        return ", ".join(filter(None, [self.label, *details, rows]))


class Datasets:
    """One `PromptsOnModel` for each model and set of prompts, whichever claims use it."""

    def __init__(self, jobs: JobSet, study: Study) -> None:
        self.jobs = jobs
        self.study = study
        self._known: dict[tuple[Model, str, PromptSet, str], PromptsOnModel] = {}

    def of(self, subject: Subject, prompts: PromptSet) -> PromptsOnModel:
        model, backend, units = subject.model, subject.backend, subject.units
        key = (model, backend, prompts, units.model_dump_json())
        if key not in self._known:
            self._known[key] = PromptsOnModel(self.jobs, self.study, model, backend, prompts, units)
        dataset = self._known[key]
        dataset.has_edges |= "edge" in subject.example.kinds
        return dataset


def draw_ranges(draws: int, most: int) -> Iterator[tuple[int, int]]:
    """Where the ranges start depends neither on the number of draws nor on the cache."""
    start = 0
    while start < draws:
        size = min(most, FIRST_DRAWS_PER_JOB) if start < FIRST_DRAWS else most
        yield start, min(start + size, draws)
        start += size
