"""Refuses the keys of a claim that have no meaning for its kind of circuit."""

from circuitaudit.circuits.parts import Circuit
from circuitaudit.errors import Problems
from circuitaudit.models.shape import Shape
from circuitaudit.study.claim import Claim


def check_claim_of_parts(claim: Claim, circuit: object, shape: Shape, problems: Problems) -> None:
    """`circuit` is the given one, or a proposal."""
    is_of_given_nodes = isinstance(circuit, Circuit) and not circuit.is_edges
    is_proposed = claim.replicas.propose or any(
        replica.circuit and replica.circuit.propose
        for replica in (*claim.replicas.seeds, *claim.replicas.checkpoints)
    )
    if claim.intact_below >= shape.layers:
        problems.add("intact_below", f"the model's layers are 0 to {shape.layers - 1}. Lower it.")
    elif claim.intact_below and (is_proposed or not is_of_given_nodes):
        problems.add("intact_below", "it goes with given circuits of nodes only. Remove it.")
    if isinstance(circuit, Circuit) and not circuit.runs_alone:
        for test in sorted(set(claim.evidence) - {"per_prompt"}):
            problems.add(
                "evidence",
                f"{test} runs the circuit alone, which a direction that is everywhere cannot do. "
                "Remove it.",
            )
