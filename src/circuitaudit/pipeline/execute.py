"""Runs a stage inside a Snakemake script: its output goes to the log, its faults to the user."""

import errno
import gc
import json
import logging
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError
from circuitaudit.job import Job

FAILURE = "FAILED: "
FULL_DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), os.strerror(errno.EFBIG))


def execute(stage: str, snakemake: Any) -> None:
    job = Job(**json.loads(snakemake.params.job))
    terminal = os.fdopen(os.dup(sys.stderr.fileno()), "w", buffering=1)
    logger = logging.getLogger("circuitaudit")
    logger.addHandler(logging.StreamHandler(terminal))
    logger.setLevel(logging.INFO)
    logger.propagate = False
    # OpenMP's threads otherwise spin so long that one other busy process slows a job sevenfold.
    os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    status = 1
    try:
        with Path(job.log).open("w", encoding="utf-8") as log:
            os.dup2(log.fileno(), sys.stdout.fileno())
            os.dup2(log.fileno(), sys.stderr.fileno())
        print(job.label, flush=True)
        run_stage(stage, job)
        status = 0
    except Exception as error:
        logger.error("%s failed: %s", job.label, explain(error))
        if not isinstance(error, AuditError):
            traceback.print_exc()
        print(FAILURE + explain(error), flush=True)
    finally:
        # Every output is closed by now, and tearing torch down would add a tenth to a small job.
        os._exit(status)


def run_stage(stage: str, job: Job) -> None:
    gc.disable()  # importing torch makes many objects and no garbage
    try:
        module = import_module(f"circuitaudit.stages.{stage}")
    finally:
        gc.enable()
    module.run(job)


def explain(error: Exception) -> str:
    # safetensors and pyarrow pass the system's message on without its number.
    if any(message in str(error) for message in FULL_DISK):
        return (
            "the disk is full. Free some space (`circuitaudit cache` shows what can go), then run "
            "the same command again; finished jobs are kept."
        )
    if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
        return "out of memory. Lower engine.batch_tokens, or set engine.dtype to bfloat16."
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, AuditError) else f"{type(error).__name__}: {error}"


def failure_in(log: Path) -> str | None:
    text = log.read_text(encoding="utf-8", errors="replace") if log.is_file() else ""
    return text.partition(FAILURE)[2].strip() or None
