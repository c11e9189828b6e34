"""The study that a command's arguments stand for."""

import re
from argparse import Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from circuitaudit.circuits.catalogue import BUILTIN_CIRCUITS, PUBLISHED_MODEL
from circuitaudit.errors import AuditError, suggest
from circuitaudit.pipeline.launch import Study

LOCAL_STUDY = Path("study.yaml")


def study_and_overrides(
    file: Path | None, options: Namespace, has_configfile: bool = False
) -> tuple[Study, dict[str, Any]]:
    """The study to run, and the keys that the flags set over it."""
    study = file if has_configfile else chosen_study(file, options, options.tasks)
    overrides: dict[str, Any] = {}
    if options.metric == "ce_delta":
        overrides["only"] = "ce_delta"
    if options.quick:
        overrides["quick"] = True
    return study, overrides


def chosen_study(
    file: Path | None, options: Namespace, tasks: Sequence[str] | None = None
) -> Study:
    """None stands for the built-in study."""
    one_off = {"--model": options.model, "--task": options.task, "--circuit": options.circuit}
    is_one_off = any(one_off.values()) or bool(options.control)
    if sum([file is not None, is_one_off, bool(tasks)]) > 1:
        raise AuditError("give only one of a study file, --tasks, and --model/--task/--circuit.")
    if tasks:
        return _builtin_claims(tasks)
    if not is_one_off:
        return file or (LOCAL_STUDY if LOCAL_STUDY.is_file() else None)
    if missing := [flag for flag, value in one_off.items() if not value]:
        raise AuditError(f"one claim needs --model, --task and --circuit. Add {missing[0]}.")
    circuit, name = options.circuit, "claim"
    if circuit in BUILTIN_CIRCUITS or Path(circuit).is_file():
        name = Path(circuit).stem
    elif "," in circuit:
        circuit = re.findall(r"(?:[(\[][^()\[\]]*[)\]]|[^,])+", circuit)  # (9, 6) stays whole
    claim = {"model": options.model, "task": options.task, "circuit": circuit}
    return {"claims": {name: claim | {"controls": options.control}}}


def _builtin_claims(tasks: Sequence[str]) -> dict[str, Any]:
    from circuitaudit.tasks.builtin import BUILTIN_TASKS

    known = dict.fromkeys(published.task for published in BUILTIN_CIRCUITS.values())
    if unknown := [task for task in tasks if task not in known]:
        raise AuditError(
            *(f"--tasks: no built-in claim is about '{t}'. {suggest(t, known)}" for t in unknown)
        )
    claims = {
        name: {
            "model": PUBLISHED_MODEL,
            "task": published.task,
            "circuit": name,
            "controls": [BUILTIN_TASKS[published.task].control],
        }
        for name, published in BUILTIN_CIRCUITS.items()
        if published.task in tasks
    }
    return {"claims": claims}
