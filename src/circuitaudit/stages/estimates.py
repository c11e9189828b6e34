"""A claim's estimates, its per-prompt scores and its random draws."""

import pandas as pd

from circuitaudit.analysis.claim import ClaimAnalysis
from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.analysis.evidence import Evidence
from circuitaudit.analysis.quantities import necessity
from circuitaudit.analysis.sample import Sample
from circuitaudit.analysis.scores import Scores, named, read_scores
from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.random import random_circuit
from circuitaudit.circuits.stored import stored_circuit
from circuitaudit.job import Job
from circuitaudit.models.shape import Shape
from circuitaudit.storage.parquet import write_outputs
from circuitaudit.storage.schema import frame


def run(job: Job) -> None:
    inputs, settings = job.inputs, job.settings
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
    write_outputs(
        job,
        estimates=analysis.out.table(),
        prompt_scores=_prompt_scores(sample.prompts, runs),
        random_draws=_random_draws(analysis, circuit),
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
