"""A resident worker: it runs the jobs that clients name, and keeps what they have loaded.

All that it takes from a client is a job's key. It ends with the run.
"""

import fcntl
import os
import select
import shutil
import signal
import socket
import sys
import threading
from contextlib import suppress
from importlib import import_module
from pathlib import Path

from circuitaudit.pipeline import lifeline, paths
from circuitaudit.pipeline.client import WORKERS
from circuitaudit.pipeline.execute import execute, prepare_process
from circuitaudit.pipeline.plan import SavedPlan

ALIVE = "alive"  # each worker shares a lock on this file, so that the run can wait for them
IDLE_SECONDS = 60
# Libraries only. Our own modules must be read after the plan has digested them.
SLOW_IMPORTS = (
    "torch",
    "pandas",
    "pyarrow.parquet",
    "transformers.modeling_utils",
    "transformers.models.auto.modeling_auto",
    "nnsight",
)


def main(descriptor: str) -> None:
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    folder = Path(os.environ[WORKERS])
    with suppress(FileNotFoundError):  # the run may have ended already
        fcntl.flock(os.open(folder / ALIVE, os.O_RDONLY), fcntl.LOCK_SH)
    lifeline.when_cut(folder, lambda: _end_with_run(folder))
    prepare_process()
    listener = socket.socket(fileno=int(descriptor))
    listener.set_inheritable(False)
    _import_ahead(listener)
    listener.settimeout(IDLE_SECONDS)
    plan = None
    while True:
        try:
            connection, _ = listener.accept()
        except TimeoutError:
            _rest()
            continue
        plan = plan or SavedPlan(paths.PLAN)  # it is saved before the first job starts
        if not _serve(connection, plan):
            listener.close()  # first, so that the next client starts a new worker
            os._exit(1)
        with connection, suppress(ConnectionError):
            connection.sendall(b"\n")


def _import_ahead(listener: socket.socket) -> None:
    """Uses the time until the first job comes, in a worker that was started early."""
    for module in SLOW_IMPORTS:
        is_wanted, _, _ = select.select([listener], [], [], 0)
        if is_wanted:
            return
        import_module(module)


def _serve(connection: socket.socket, plan: SavedPlan) -> bool:
    """Returns whether this process is still fit to run another job."""
    with connection.makefile() as request:
        key = request.readline().strip()
    has_ended = threading.Event()

    def end_if_client_goes(watched: socket.socket) -> None:
        with watched, suppress(ConnectionError):
            watched.recv(1)
        if not has_ended.is_set():
            os._exit(1)

    threading.Thread(target=end_if_client_goes, args=[connection.dup()], daemon=True).start()
    is_fit = bool(key) and execute(plan, key)
    has_ended.set()
    return is_fit


def _rest() -> None:
    if resident := sys.modules.get("circuitaudit.stages.resident"):
        resident.RESIDENT.give_up_gpu()


def _end_with_run(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)  # a run that was killed could not
    os._exit(0)
