"""Which templates, seeds and checkpoints count towards consistency."""

from circuitaudit.analysis.estimates import Estimates, for_comparison
from circuitaudit.wording import counted, number

FEWEST_PROMPTS = 10
SMALLEST_GAP_SHARE = 0.25
MOST_SEED_COSINE = 0.9


def left_out_because(
    estimates: Estimates, scope: str, method: str, prompts: int, claim_gap: float
) -> str:
    """Empty if the context counts. `prompts` is how many it scores, less the repeats."""
    _, gap = estimates.task_test(scope)
    if not estimates.has_finite_baseline(scope):
        return "the intact model gave no finite score there"
    if prompts < FEWEST_PROMPTS:
        repeats = "" if prompts == estimates.get("gap", scope=scope).n else " besides repeats"
        return f"it has {counted(prompts, 'prompt')}{repeats}, and needs {FEWEST_PROMPTS}"
    if not estimates.does_the_task(scope):
        return "the model does not do the task there"
    if not for_comparison(gap.value - SMALLEST_GAP_SHARE * claim_gap) >= 0:
        return f"its gap ({gap.value:.2f}) is under a quarter of the claim's ({claim_gap:.2f})"
    needed = ("necessity", "sufficiency", "empty_sufficiency", "random_necessity")
    if any(estimates.get(quantity, method, scope).is_not_finite for quantity in needed):
        return "an ablation there gave no finite score"
    return ""


def same_seed_because(cosines: dict[str, float]) -> str:
    """Empty if the seed is a new one. `cosines` are its embeddings' with each earlier seed's."""
    for earlier, cosine in cosines.items():
        if cosine > MOST_SEED_COSINE:
            return (
                f"its embeddings have a cosine of {number(cosine, MOST_SEED_COSINE)} with those of "
                f"{earlier}, so it is not separately initialised"
            )
    return ""
