"""What a worker keeps between jobs: the loaded model, and the intact run of the last shard."""

import ctypes
import gc
import logging
import time
from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

import torch

from circuitaudit.engine import cache
from circuitaudit.engine.backend import Backend
from circuitaudit.engine.device import claim_device
from circuitaudit.engine.footprint import number_bytes
from circuitaudit.engine.intervention import Side
from circuitaudit.engine.load import load_backend
from circuitaudit.engine.runner import Runner
from circuitaudit.jobs.files import is_emptied, stored_prompts
from circuitaudit.jobs.setup import LOADED_BASES, ModelSetup
from circuitaudit.jobs.stage import Job, Record
from circuitaudit.models.folder import sizes_in_folder
from circuitaudit.storage import store
from circuitaudit.tasks.prompts import Prompt

SMALLEST_BATCH = 64  # in tokens
TINY_MODEL_BYTES = 2**24  # collecting such a model takes far longer than loading it


class Resident:
    def __init__(self) -> None:
        self._backend: Backend | None = None
        self._loaded: object = None  # what the backend was loaded from, and how
        self._weight_bytes = 0
        self._runner: Runner | None = None
        self._shard: object = None  # what the runner holds
        self._claims = ExitStack()  # of GPUs
        self._claimed: object = None  # what they were claimed for
        self._device = "cpu"

    def _claim_device(self, model: ModelSetup, weight_bytes: int) -> str:
        # In one order, so that two runs never each hold a GPU that the other waits for.
        gpus = sorted(model.split_gb.keys() - {"cpu"})
        wanted = {gpu: int(model.split_gb[gpu] * 1024**3) for gpu in gpus}
        wanted = wanted or {model.device: weight_bytes}
        if wanted != self._claimed:
            self.give_up_gpu()
            devices = [self._claims.enter_context(claim_device(*each)) for each in wanted.items()]
            self._device, self._claimed = devices[0], wanted
        return self._device

    def backend(self, model: ModelSetup) -> Backend:
        folder = model.checked_folder()
        weights = (model.identity, model.source, folder.absolute(), model.stamps)
        loading = (weights, model.backend, model.dtype, model.device, model.split_gb)
        if self._backend and loading == self._loaded:
            return self._backend
        self.clear()  # one at a time, so that `verify` holds no second copy
        sizes = sizes_in_folder(folder)
        weight_bytes = sizes.count * number_bytes(model.dtype) if sizes else 0
        device = self._claim_device(model, weight_bytes)
        print(f"Loading {folder}: {model.backend} on {device} in {model.dtype}", flush=True)
        options = {"split_gb": model.split_gb} if model.split_gb else {}
        backend = load_backend(model.backend, folder, device, model.dtype, model.adapter, **options)
        model.checked_folder()  # it may have changed while it was read
        self._backend, self._loaded, self._weight_bytes = backend, loading, weight_bytes
        return backend

    def runner(
        self, model: ModelSetup, prompts: str, rows: tuple[int, int], activations: str
    ) -> Runner:
        backend = self.backend(model)
        cached = store.verified(activations).absolute()
        shard = (cached, model.batch_tokens)
        if self._runner is None or self._shard != shard or self._runner.backend is not backend:
            self.drop_runner()
            task = stored_prompts(prompts)
            shard_rows = task.rows[slice(*rows)]
            stored = self.recorded(model, shard_rows, activations)
            self._runner = Runner(
                backend, task, shard_rows, stored, batch_tokens=model.batch_tokens
            )
            self._shard = shard
        return self._runner

    def recorded(
        self, model: ModelSetup, rows: Sequence[Prompt], activations: str, only: Side | None = None
    ) -> cache.Stored:
        """A shard's values: its file, or past `engine.cache_gb` the same ones, computed again.

        `only` is the one side that will be read.
        """
        file = store.verified(activations).absolute()
        if not is_emptied(file):
            return file
        self.drop_runner()
        backend = self.backend(model)
        start = time.perf_counter()
        tensors = cache.refilled(file, backend, rows, model.batch_tokens, only)
        seconds = time.perf_counter() - start
        print(f"Computed a shard past engine.cache_gb again, in {seconds:.1f} s", flush=True)
        return tensors

    def drop_runner(self) -> None:
        """Frees the intact run, for a job that needs the memory and not the run."""
        self._runner = None
        _release_freed_pages()

    def give_up_gpu(self) -> None:
        """For an idle worker: two runs that each held one GPU would wait for the other's."""
        if torch.cuda.is_initialized():
            self.clear()
            LOADED_BASES.clear()
            torch.cuda.empty_cache()
            self._claimed = None
            self._claims.close()

    def clear(self) -> None:
        is_tiny = 0 < self._weight_bytes <= TINY_MODEL_BYTES
        is_worth_collecting = self._backend is not None and not is_tiny
        self._runner = self._backend = None
        if is_worth_collecting:
            gc.collect()  # a library's model is held in reference cycles
            _release_freed_pages()


RESIDENT = Resident()


def _release_freed_pages() -> None:
    """glibc would keep them."""
    if trim := getattr(ctypes.CDLL(None), "malloc_trim", None):
        trim(0)


def run_in_batches_that_fit(job: Job) -> None:
    """Where a GPU's memory runs out, the job starts again with half the batch."""
    try:
        return job.run()
    except torch.OutOfMemoryError:
        model = getattr(job.stage, "model", None)
        if not isinstance(model, ModelSetup) or model.batch_tokens <= SMALLEST_BATCH:
            raise
    # Out here, the error no longer holds the failed pass's tensors.
    RESIDENT.drop_runner()
    gc.collect()
    tokens = model.batch_tokens // 2
    logging.getLogger("circuitaudit").info(
        f"The GPU's memory ran out, so a job went on with engine.batch_tokens at {tokens}."
    )
    return run_in_batches_that_fit(replace(job, stage=_with_batch(job.stage, tokens)))


def _with_batch(value: Any, tokens: int) -> Any:
    """In every `ModelSetup` that a stage holds, at any depth."""
    if isinstance(value, ModelSetup):
        return value.model_copy(update={"batch_tokens": tokens})
    if isinstance(value, Record):
        return value.model_copy(update={name: _with_batch(each, tokens) for name, each in value})
    if isinstance(value, list):
        return [_with_batch(each, tokens) for each in value]
    return value
