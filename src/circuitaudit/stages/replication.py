"""A claim's estimates in each template, seed and checkpoint."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from circuitaudit.analysis import quantities
from circuitaudit.analysis.contexts import left_out_because
from circuitaudit.analysis.estimates import Estimates
from circuitaudit.analysis.sample import Sample, bootstrap_of
from circuitaudit.stages.circuit import stored_circuit, stored_matches
from circuitaudit.stages.samples import SampleFiles
from circuitaudit.stages.stage import File, Job, Record, Stage, claim_tables
from circuitaudit.storage.parquet import read_cached
from circuitaudit.storage.schema import frame

if TYPE_CHECKING:
    from circuitaudit.pipeline.claim_plan import ClaimPlan
    from circuitaudit.pipeline.claims import ResolvedReplica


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


class ReplicaFiles(Record):
    axis: str
    name: str
    origin: str  # of its circuit: claim, given, proposed, matched or none
    step: int | None
    is_own: bool = False  # the claim's model, which is one seed and one checkpoint
    circuit: File | None = None
    sample: SampleFiles | None = None


class Replication(Stage):
    publishes = ("estimates", "matches")
    outputs = claim_tables("replication", "contexts", *publishes)

    task: SampleFiles
    replicas: list[ReplicaFiles]
    method: str
    draws: int
    seed: int
    bootstrap: int

    @classmethod
    def for_claim(cls, claim: "ClaimPlan") -> Self:
        task = claim.necessity_and_sufficiency(claim.main, claim.circuit)
        model = claim.subject.model
        replicas: list[ReplicaFiles] = []
        for replica in claim.resolved.replicas:
            if not any(earlier.axis == replica.axis for earlier in replicas):
                claimed = ReplicaFiles(
                    axis=replica.axis,
                    name=model.label,
                    origin="claim",
                    step=model.spec.step,
                    is_own=True,
                    circuit=claim.circuit,
                    sample=task,
                )
                replicas.append(claimed)
            replicas.append(_replica(claim, replica))
        return cls(
            task=task,
            replicas=replicas,
            method=claim.primary,
            draws=claim.spec.random_circuits,
            seed=claim.study.seed,
            bootstrap=claim.study.bootstrap,
        )

    def run(self, job: Job) -> None:
        draws = self.model_dump()["draws"]
        own = Sample.read(self.model_dump()["task"], draws)
        contexts, matches = _Contexts(self.model_dump(), own), []
        for template in sorted(set(own.prompts["template"])):
            sample = own.only((own.prompts["template"] == template).to_numpy())
            contexts.enter("template", template, contexts.measure("template", template, sample))

        first_with: dict[str, tuple[str, str]] = {}  # by weights
        for replica, inputs in ((r, r["sample"]) for r in self.model_dump()["replicas"]):
            axis, name = replica["axis"], replica["name"]
            columns = {"origin": replica["origin"], "step": replica["step"]}
            if inputs is None:
                contexts.enter(
                    axis, name, "it has no given circuit, and the task no discovery rows"
                )
                continue
            why = contexts.measure(axis, name, Sample.read(inputs, draws))
            weights = read_cached(inputs["baseline"][0])["weights"].iloc[0]
            # Only the claim's own model is both a seed and a checkpoint.
            first = first_with.setdefault(weights, (axis, name))
            if first != (axis, name) and not replica["is_own"]:
                why = f"its weights are those of {first[1]}"
            parts = stored_circuit(replica["circuit"]).parts
            contexts.enter(axis, name, why, circuit=" ".join(map(str, parts)), **columns)
            matches += [{"seed": name} | match for match in stored_matches(replica["circuit"])]
        job.write_tables(
            estimates=contexts.out.table(),
            contexts=frame("contexts", contexts.rows),
            matches=frame("matches", matches),
        )


def _replica(claim: "ClaimPlan", replica: "ResolvedReplica") -> ReplicaFiles:
    subject = replica.subject
    origin, circuit = claim.replica_circuit(replica)
    sample = None
    if circuit:
        dataset = claim.dataset(subject.task.main, subject)
        sample = claim.necessity_and_sufficiency(dataset, circuit)
    return ReplicaFiles(
        axis=replica.axis,
        name=replica.spec.name or "",
        origin=origin,
        step=subject.model.spec.step,
        circuit=circuit,
        sample=sample,
    )
