"""A claim's estimates, its per-prompt scores and its random draws."""

from typing import TYPE_CHECKING, Self

import pandas as pd

from circuitaudit.analysis.claim import ClaimAnalysis
from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.analysis.evidence import Evidence
from circuitaudit.analysis.quantities import necessity
from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scores import Scores, named, read_scores
from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.random import random_circuit
from circuitaudit.methods import reads_counterfactuals
from circuitaudit.models.shape import Shape
from circuitaudit.stages.circuit import stored_circuit
from circuitaudit.stages.contrast import Contrast
from circuitaudit.stages.evidence import FurtherEvidence
from circuitaudit.stages.samples import SampleFiles
from circuitaudit.stages.specificity import Specificity
from circuitaudit.stages.stage import File, Job, Stage, claim_tables
from circuitaudit.storage.schema import frame

if TYPE_CHECKING:
    from circuitaudit.pipeline.claim_plan import ClaimPlan
    from circuitaudit.pipeline.dataset import Dataset
    from circuitaudit.pipeline.inputs import ResolvedTask


class ControlFiles(SampleFiles):
    task_runs: dict[str, list[File]]  # the same intervention on the claim's task, by method


class ClaimEstimates(Stage):
    publishes = ("estimates", "prompt_scores", "random_draws")
    outputs = claim_tables("estimates", *publishes)

    circuit: File
    task: SampleFiles
    restore: list[File]
    controls: dict[str, ControlFiles]
    contrasts: dict[str, SampleFiles]
    counterfactuals: dict[str, SampleFiles]
    evidence: dict[str, list[File]]
    methods: list[str]
    draws: int
    match: str
    shape: Shape
    seed: int
    bootstrap: int

    @classmethod
    def for_claim(cls, claim: "ClaimPlan") -> Self:
        spec = claim.spec
        needs_details = bool(set(spec.evidence) - {"per_prompt"})
        detailed = claim.circuit_of(claim.subject, detailed=needs_details)
        runs = {
            method: [path for shards in claim.runs(method).values() for path in shards]
            for method in claim.methods
        }
        return cls(
            circuit=detailed,
            task=claim.main.sample(runs),
            restore=claim.restoration(),
            controls={task.name: _control(claim, task) for _, task in claim.resolved.controls},
            contrasts={task.name: _contrast(claim, task) for task in claim.resolved.contrasts},
            counterfactuals=_counterfactuals(claim),
            evidence={test: _evidence(claim, test, detailed) for test in sorted(spec.evidence)},
            methods=claim.methods,
            draws=spec.random_circuits,
            match=spec.random_match,
            shape=claim.subject.model.shape,
            seed=claim.study.seed,
            bootstrap=claim.study.bootstrap,
        )

    def run(self, job: Job) -> None:
        inputs, settings = self.model_dump(), self.model_dump()
        sample, circuit = (
            Sample.read(inputs["task"], settings["draws"]),
            stored_circuit(inputs["circuit"]),
        )
        analysis, restoration = (
            ClaimAnalysis(sample, settings, circuit.is_edges),
            read_scores(inputs["restore"]),
        )
        analysis.add_restoration(restoration)
        for name, control in inputs["controls"].items():
            analysis.add_control(name, control)
        for name, contrast in inputs["contrasts"].items():
            analysis.add_contrast(name, Sample.read(contrast))
        for name, other in inputs["counterfactuals"].items():
            analysis.add_counterfactual(name, Sample.read(other))
        evidence = {test: read_scores(paths) for test, paths in inputs["evidence"].items()}
        for test, scores in evidence.items():
            _add_evidence(analysis, circuit, test, scores)

        runs = {NO_METHOD: sample.baseline | restoration}
        for method, scores in sample.runs.items():
            runs[method] = {
                run: values
                for run, values in scores.items()
                if run not in sample.baseline and not run.startswith("backup:")
            }
        runs[settings["methods"][0]] |= evidence.get("per_prompt", {})
        job.write_tables(
            estimates=analysis.out.table(),
            prompt_scores=_prompt_scores(sample.prompts, runs),
            random_draws=_random_draws(analysis, circuit),
        )


def _control(claim: "ClaimPlan", task: "ResolvedTask") -> ControlFiles:
    control = claim.dataset(task.main)
    everywhere = claim.resolved.lacks_positions(task)

    def knock_out(dataset: "Dataset", method: str) -> list[str]:
        if dataset is claim.main and not everywhere:  # the claim's own runs serve
            return claim.ablate(dataset, claim.circuit, method)
        return dataset.measure(
            Specificity, claim.circuit, method, complement=claim.complement, everywhere=everywhere
        )

    return ControlFiles(
        prompts=control.prompts,
        baseline=control.baseline,
        runs={method: knock_out(control, method) for method in claim.methods},
        task_runs={method: knock_out(claim.main, method) for method in claim.methods},
    )


def _contrast(claim: "ClaimPlan", task: "ResolvedTask") -> SampleFiles:
    other = claim.dataset(task.main)
    everywhere = claim.resolved.lacks_positions(task)
    scores = other.measure(Contrast, claim.circuit, claim.primary, everywhere=everywhere)
    return other.sample({claim.primary: scores})


def _counterfactuals(claim: "ClaimPlan") -> dict[str, SampleFiles]:
    """Each of the task's counterfactuals, if it has several."""
    by_name = claim.subject.task.test
    methods = list(filter(reads_counterfactuals, claim.methods))
    samples = {}
    for name, prompts in by_name.items() if len(by_name) > 1 else []:
        dataset = claim.dataset(prompts)
        samples[name] = dataset.sample(
            {m: claim.ablate(dataset, claim.circuit, m) for m in methods}
        )
    return samples


def _evidence(claim: "ClaimPlan", test: str, detailed: str) -> list[str]:
    return claim.main.measure(
        FurtherEvidence,
        claim.circuit if test == "per_prompt" else detailed,
        claim.primary,
        test=test,
        seed=claim.study.seed,
        complement=claim.complement,
        match=claim.spec.random_match,
        rank=claim.spec.circuit.rank,
        parts=claim.size,
    )


def _add_evidence(analysis: ClaimAnalysis, circuit: Circuit, test: str, own: Scores) -> None:
    method = analysis.methods[0]
    runs = analysis.sample.runs[method]
    scores = {run: runs[run] for run in ("intact", "knockout", "isolation")} | own
    if test == "hypothesis_tests":
        from circuitaudit.analysis.hypotheses import add_tests  # scipy is slow to import

        add_tests(analysis.out, method, circuit, scores, analysis.settings["seed"])
    else:
        getattr(Evidence(analysis.out, method, analysis.bootstrap, circuit, scores), test)()


def _prompt_scores(prompts: pd.DataFrame, runs: dict[str, Scores]) -> pd.DataFrame:
    texts = prompts[["prompt", "template"]].assign(prompt_id=range(len(prompts)))
    tables = [
        texts.assign(run=run, method=method, score=values)
        for method, scores in runs.items()
        for run, values in scores.items()
    ]
    return frame("prompt_scores", pd.concat(tables))


def _random_draws(analysis: ClaimAnalysis, circuit: Circuit) -> pd.DataFrame:
    settings, rows, drawn = analysis.settings, [], dict[int, str]()
    shape = Shape(**settings["shape"])
    for method, means in analysis.means.items():
        for draw, mean in ((int(draw), mean) for draw, mean in named(means, "random:").items()):
            if draw not in drawn:
                random = random_circuit(circuit, shape, settings["seed"], draw, settings["match"])
                drawn[draw] = " ".join(map(str, random.parts))
            rows.append((method, draw, necessity(mean, means["intact"])[0], drawn[draw]))
    return frame("random_draws", rows)
