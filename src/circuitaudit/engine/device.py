"""Chooses a job's device, and keeps two jobs off one GPU."""

import getpass
import logging
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
from filelock import FileLock, Timeout

from circuitaudit.errors import AuditError

POLL_SECONDS = 0.2


@contextmanager
def claim_device(setting: str) -> Iterator[str]:
    """Waits until a GPU is free, or the one that is named, as in `cuda:1`."""
    count = 0 if setting == "cpu" else torch.cuda.device_count()
    if setting.startswith("cuda") and int(setting.partition(":")[2] or 0) >= count:
        raise AuditError(
            f"engine.device is {setting}, but torch sees {count} GPUs. Set it to auto."
        )
    if count and (failure := _start_cuda()):
        if setting != "auto":
            raise AuditError(
                f"engine.device is {setting}, but CUDA cannot start ({failure}). Set it to cpu."
            )
        logging.getLogger("circuitaudit").info(
            f"CUDA cannot start ({failure}), so the CPU is used."
        )
        count = 0
    if not count:
        yield "cpu"
        return
    numbers = [int(setting.partition(":")[2])] if ":" in setting else range(count)
    # By UUID, since CUDA_VISIBLE_DEVICES numbers the same GPU differently for each job.
    gpus = {f"cuda:{n}": str(torch.cuda.get_device_properties(n).uuid) for n in numbers}
    with first_free(gpus, Path(tempfile.gettempdir())) as device:
        yield device


def _start_cuda() -> str:
    """Why it cannot start, or nothing. GPUs are counted even where the driver does not fit."""
    try:
        torch.cuda.init()
    except (RuntimeError, AssertionError) as error:
        return str(error).strip().partition("\n")[0] or type(error).__name__
    return ""


@contextmanager
def first_free(gpus: Mapping[str, str], folder: Path) -> Iterator[str]:
    while True:
        for device, uuid in gpus.items():
            lock = FileLock(folder / f"circuitaudit-{getpass.getuser()}-{uuid}.lock")
            with suppress(Timeout):
                lock.acquire(blocking=False)
            if lock.is_locked:
                try:
                    yield device
                finally:
                    lock.release()
                return
        time.sleep(POLL_SECONDS)
