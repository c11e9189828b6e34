"""Refuses a task that cannot support what a claim does with it."""

from collections import Counter
from collections.abc import Sequence

from circuitaudit.errors import AuditError
from circuitaudit.methods import NO_COUNTERFACTUAL_DEFAULTS
from circuitaudit.pipeline.inputs import ResolvedTask
from circuitaudit.wording import listed

NEED_COUNTERFACTUALS = ("mean", "resample")


def check_contrast(task: ResolvedTask) -> None:
    """A further counterfactual may equal the prompt: that is a null control, and gets a caution."""
    prompts = task.main.prompts
    if prompts.has_counterfactuals and not prompts.has_contrast:
        raise AuditError(
            f"in {task.name}, every counterfactual equals its prompt, so there is no contrast to "
            "measure. Write counterfactuals that change the answer, or remove the column."
        )


def check_methods(task: ResolvedTask, methods: Sequence[str]) -> None:
    prompts = task.main.prompts
    if prompts.has_counterfactuals:
        return
    if refused := [method for method in methods if method in NEED_COUNTERFACTUALS]:
        raise AuditError(
            f"{task.name} has no counterfactuals, from which {listed(refused)} would take values. "
            "Add a `counterfactual` column, or set "
            f"`methods: [{', '.join(NO_COUNTERFACTUAL_DEFAULTS)}]`."
        )
    distinct = Counter(template for template, _ in {(r.template, r.tokens) for r in prompts.rows})
    alone = sum(distinct[row.template] == 1 for row in prompts.rows)
    if "resample_shuffled" in methods and 2 * alone > len(prompts.rows):
        raise AuditError(
            f"in {task.name}, {alone} of {len(prompts.rows)} prompts are alone in their template, "
            "so resample_shuffled has no other to take values from. Remove the `template` column, "
            "or set `methods: [mean_global, zero]`."
        )
