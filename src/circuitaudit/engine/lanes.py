"""Runs batches side by side, each on its share of the cores.

On a CPU that beats one pass on all of them: the small steps between matrix products use one core
anyway, and no core waits at the end of every product for a slower one.
"""

from collections import deque
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor

import torch

from circuitaudit.engine.backend import Backend
from circuitaudit.engine.footprint import LANES


def run_in_lanes(tasks: Iterable[Callable[[], None]], backend: Backend) -> None:
    """Each task is let go once it has run, and with it all that only it held."""
    threads = torch.get_num_threads()
    if not backend.takes_lanes or threads % LANES:
        for task in tasks:
            task()
        return
    waiting = deque(tasks)
    if len(waiting) == 1:
        waiting.pop()()
        return
    pool = ThreadPoolExecutor(
        LANES, initializer=torch.set_num_threads, initargs=(threads // LANES,)
    )
    try:
        futures = [pool.submit(waiting.popleft()) for _ in range(len(waiting))]
        for future in futures:
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)
        torch.set_num_threads(threads)
