"""The circuit's necessity on its task, against that on a control."""

import numpy as np

from circuitaudit.analysis.estimates import NO_METHOD
from circuitaudit.analysis.independence import shared_prompts
from circuitaudit.analysis.quantities import necessity, normalised_necessity, ratio, specificity
from circuitaudit.analysis.scope import Scope
from circuitaudit.analysis.scores import Scores


def add_shared_prompts(task: Scope, control: Scope) -> None:
    prompts = control.whole.prompts
    share = shared_prompts(prompts, task.whole.prompts)
    control.out.add_value("shared_prompts", NO_METHOD, control.name, share, len(prompts))


@np.errstate(invalid="ignore")  # a resample with a baseline of 0 leaves the interval null
def add_specificity(
    task: Scope, task_runs: Scores, control: Scope, method: str, threshold: float
) -> None:
    """`task_runs` has the task's `knockout` and `empty` under the control's intervention."""
    task_means = task.means(task_runs)
    control_means = control.means(control.sample.runs[method])
    on_task = necessity(task_means["knockout"], task_means["intact"])
    on_control = necessity(control_means["knockout"], control_means["intact"])
    control.add("necessity", method, on_control)
    control.add("empty_sufficiency", method, ratio(control_means["empty"], control_means["intact"]))
    control.out.add("task_necessity", method, control.name, on_task, task.size)

    task_share = normalised_necessity(task_means)
    control_share = normalised_necessity(control_means)
    on_both = {
        "specificity": specificity(on_task, on_control),
        "necessity_difference": on_task - on_control,
        "specificity_margin": on_task - threshold * on_control,
        "specificity_normalized": specificity(task_share, control_share),
        "normalized_difference": task_share - control_share,
    }
    size = task.size.limited_to(control.size.units)
    for quantity, statistic in on_both.items():
        control.out.add(quantity, method, control.name, statistic, size)
