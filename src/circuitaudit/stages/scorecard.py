"""A claim's verdicts, and the description of what was audited."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any, Self

import pandas as pd

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.circuits.live import describe_complement, live_share
from circuitaudit.circuits.parts import Circuit
from circuitaudit.circuits.random import can_draw, draws_overlap
from circuitaudit.criteria.cautions import cautions
from circuitaudit.criteria.dissociation import circuit_by_task
from circuitaudit.criteria.judge import Setup, judge_claim
from circuitaudit.models.shape import Shape
from circuitaudit.stages.circuit import stored_circuit
from circuitaudit.stages.estimates import ClaimEstimates
from circuitaudit.stages.replication import Replication
from circuitaudit.stages.stage import File, Job, Stage, claim_tables
from circuitaudit.storage.parquet import read_cached
from circuitaudit.storage.schema import frame
from circuitaudit.study.thresholds import Thresholds
from circuitaudit.tasks.stored import from_table

if TYPE_CHECKING:
    from circuitaudit.pipeline.claim_plan import ClaimPlan


class Scorecard(Stage):
    publishes = (
        "scorecard",
        "method_verdicts",
        "contexts",
        "controls",
        "circuit_by_task",
        "claims",
    )
    outputs = claim_tables("scorecard", *publishes)

    estimates: list[File]
    contexts: File
    circuit: File
    prompts: File
    verify: File | None
    description: dict[str, Any]

    @classmethod
    def for_claim(cls, claim: "ClaimPlan") -> Self:
        estimates = claim.job(ClaimEstimates)
        replication = claim.job(Replication)
        return cls(
            estimates=[estimates.outputs["estimates"], replication.outputs["estimates"]],
            contexts=replication.outputs["contexts"],
            circuit=claim.circuit,
            prompts=claim.main.prompts,
            verify=claim.verification(),
            description=claim.description(),
        )

    def run(self, job: Job) -> None:
        inputs, settings = self.model_dump(), self.description
        estimates, circuit = (
            Estimates(read_cached(inputs["estimates"])),
            stored_circuit(inputs["circuit"]),
        )
        shape, complement = Shape(**settings["shape"]), circuit.complement(settings["complement"])
        share = live_share(circuit, complement, shape, from_table(read_cached(inputs["prompts"])))
        setup = Setup(
            settings["methods"],
            Thresholds(**settings["thresholds"]),
            {control["control"]: control["everywhere"] for control in settings["controls"]},
            describe_complement(circuit, complement, share),
        )
        judgement = judge_claim(estimates, read_cached(inputs["contexts"]), setup)
        found = cautions(estimates, judgement, setup) + settings["cautions"]
        found += _circuit_cautions(circuit, shape, settings)
        shared = judgement.summary, "\n".join(found)
        differences = (
            read_cached(inputs["verify"])["difference"] if inputs["verify"] else pd.Series()
        )
        claim = settings["claim"] | {
            "layers": shape.layers,
            "heads": shape.heads,
            "circuit": " ".join(map(str, circuit.parts)),
            "is_edges": circuit.is_edges,
            "complement": complement.name,
            "live_share": share,
            "methods": " ".join(setup.methods),
            "verified_within": differences.max(),
        }
        by_method = [v.row(c) for own in judgement.by_method.values() for c, v in own.items()]
        job.write_tables(
            scorecard=frame(
                "scorecard", [v.row(c) + shared for c, v in judgement.verdicts.items()]
            ),
            method_verdicts=frame("method_verdicts", by_method),
            contexts=frame("contexts", judgement.contexts),
            controls=frame("controls", settings["controls"]),
            circuit_by_task=frame(
                "circuit_by_task", circuit_by_task(claim, estimates, settings["everywhere"])
            ),
            claims=frame("claims", [claim]),
        )


def _circuit_cautions(circuit: Circuit, shape: Shape, settings: Mapping[str, Any]) -> Iterator[str]:
    if not circuit.parts:
        yield "The circuit is empty: no node reached the proposal's threshold."
    if not can_draw(circuit, shape):
        yield "The model has too few edges outside the circuit to draw a random one from."
    elif settings["claim"]["draws"] and draws_overlap(circuit, shape):
        yield "The random circuits overlap this one: the model has too few other nodes."
