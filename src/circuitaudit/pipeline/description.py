"""What the scorecard is told of a claim, besides its estimates."""

from dataclasses import asdict
from typing import Any

from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS
from circuitaudit.pipeline import remarks
from circuitaudit.pipeline.claims import ResolvedClaim
from circuitaudit.study.model import Engine
from circuitaudit.study.study import Study


def scorecard_settings(claim: ResolvedClaim, study: Study) -> dict[str, Any]:
    others = [("control", task) for _, task in claim.controls]
    others += [("contrast", task) for task in claim.contrasts]
    return {
        "thresholds": study.thresholds.model_dump(),
        "methods": claim.methods,
        "complement": claim.spec.complement,
        "shape": asdict(claim.subject.model.shape),
        "cautions": list(remarks.cautions(claim)),
        "everywhere": {f"{role}:{task.name}": claim.lacks_positions(task) for role, task in others},
        "controls": [
            {
                "control": task.name,
                "related_because": control.related_because,
                "everywhere": claim.lacks_positions(task),
                "task_digest": task.main.content,
            }
            for control, task in claim.controls
        ],
        "claim": _claim_row(claim, study.engine),
    }


def _claim_row(claim: ResolvedClaim, engine: Engine) -> dict[str, Any]:
    spec, model, task = claim.spec, claim.subject.model, claim.subject.task
    published = BUILTIN_CIRCUITS.get(spec.circuit.builtin or "")
    return {
        "model": model.label,
        "revision": model.spec.revision,
        "model_digest": model.identity,
        "task": task.name,
        "task_digest": task.main.content,
        "metric": task.main.prompts.metric,
        "prompts": len(task.main.prompts.rows),
        "proposed": spec.circuit.propose is not None,
        "source": published.source if published else None,
        "draws": spec.random_circuits,
        "random_match": spec.random_match,
        "rank": spec.circuit.rank,
        "backend": claim.subject.backend,
        "dtype": engine.dtype,
        "notes": "\n".join(remarks.notes(claim, engine)),
    }
