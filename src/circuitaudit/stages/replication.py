"""A claim's estimates in each template, seed and checkpoint."""

from collections.abc import Mapping
from typing import Any

from circuitaudit.analysis import quantities
from circuitaudit.analysis.contexts import left_out_because
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import Sample, bootstrap_of
from circuitaudit.circuits.stored import stored_circuit, stored_matches
from circuitaudit.job import Job
from circuitaudit.storage.parquet import read_cached, write_outputs
from circuitaudit.storage.schema import frame


class _Contexts:
    def __init__(self, settings: Mapping[str, Any], own: Sample) -> None:
        self.settings, self.out = settings, Estimates()
        self.rows: list[dict[str, Any]] = []
        self._gap = float((own.baseline["intact"] - own.baseline["counterfactual"]).mean())

    def measure(self, axis: str, name: str, sample: Sample) -> str:
        """Says why the context is left out, if it is."""
        scope, method = f"{axis}:{name}", self.settings["method"]
        bootstrap = bootstrap_of(sample.prompts, self.settings, "task")
        quantities.add_baseline(self.out, scope, bootstrap, sample.baseline)
        quantities.add_ablations(self.out, method, scope, bootstrap, sample.runs[method])
        return left_out_because(self.out, scope, method, self._gap)

    def enter(self, axis: str, name: str, why: str, **columns: Any) -> None:
        prompts = self.out.get("gap", scope=f"{axis}:{name}").n
        listed = {"axis": axis, "context": name, "prompts": prompts, "counted": not why}
        self.rows.append(listed | {"left_out_because": why} | columns)


def run(job: Job) -> None:
    draws = job.settings["draws"]
    own = Sample.read(job.inputs["task"], draws)
    contexts, matches = _Contexts(job.settings, own), []
    for template in sorted(set(own.prompts["template"])):
        sample = own.only((own.prompts["template"] == template).to_numpy())
        contexts.enter("template", template, contexts.measure("template", template, sample))

    first_with: dict[str, tuple[str, str]] = {}  # by weights
    for replica, inputs in zip(job.settings["replicas"], job.inputs["replicas"], strict=True):
        axis, name = replica["axis"], replica["name"]
        columns = {"origin": replica["origin"], "step": replica["step"]}
        if inputs is None:
            contexts.enter(axis, name, "it has no given circuit, and the task no discovery rows")
            continue
        why = contexts.measure(axis, name, Sample.read(inputs, draws))
        weights = read_cached(inputs["baseline"][0])["weights"].iloc[0]
        # Only the claim's own model is both a seed and a checkpoint.
        first = first_with.setdefault(weights, (axis, name))
        if first != (axis, name) and not replica["is_own"]:
            why = f"its weights are those of {first[1]}"
        parts = stored_circuit(inputs["circuit"]).parts
        contexts.enter(axis, name, why, circuit=" ".join(map(str, parts)), **columns)
        matches += [{"seed": name} | match for match in stored_matches(inputs["circuit"])]
    write_outputs(
        job,
        estimates=contexts.out.table(),
        contexts=frame("contexts", contexts.rows),
        matches=frame("matches", matches),
    )
