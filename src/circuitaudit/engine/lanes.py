"""Runs two passes side by side, each on half of a job's cores.

On a CPU that beats one pass on all of them: the small steps between matrix products use one core
anyway, and no core waits at the end of every product for a slower one.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from circuitaudit.engine.backend import Backend

LANES = 2


def lanes_for(backend: Backend) -> int:
    return LANES if backend.takes_lanes and torch.get_num_threads() % LANES == 0 else 1


def run_in_lanes(tasks: Iterable[Callable[[], None]], backend: Backend) -> None:
    """Each task is let go once it has run, and with it all that only it held."""
    threads, lanes = torch.get_num_threads(), lanes_for(backend)
    if lanes == 1:
        for task in tasks:
            task()
        return
    pool = ThreadPoolExecutor(
        lanes, initializer=torch.set_num_threads, initargs=(threads // lanes,)
    )
    try:
        for future in [pool.submit(task) for task in tasks]:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
