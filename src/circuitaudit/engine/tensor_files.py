"""Reads a folder's tensors, each when it is asked for, without running any code from it."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor

from circuitaudit.errors import AuditError
from circuitaudit.models.folder import weight_files
from circuitaudit.models.sizes import SMALL_MODEL_BYTES

Loader = Callable[[], Tensor]


class LazyTensors(Mapping[str, Tensor]):
    def __init__(self, loaders: dict[str, Loader]) -> None:
        self.loaders = loaders

    def __getitem__(self, name: str) -> Tensor:
        return self.loaders[name]()

    def __contains__(self, name: object) -> bool:
        return name in self.loaders

    def __iter__(self) -> Iterator[str]:
        return iter(self.loaders)

    def __len__(self) -> int:
        return len(self.loaders)


def tensor_loaders(folder: Path) -> dict[str, Loader]:
    if not (files := weight_files(folder)):
        raise AuditError(f"{folder} has no weights. Download or save the model again.")
    # A mapped file's pages stay in memory, beside any copy in another dtype or layout.
    is_small = sum(file.stat().st_size for file in files) <= SMALL_MODEL_BYTES
    loaders: dict[str, Loader] = {}
    for file in files:
        with _explained(file):
            if file.suffix != ".safetensors":
                loaders |= _held(torch.load(file, "cpu", weights_only=True))
            elif is_small:
                loaders |= _held(load_file(file))
            else:
                with safe_open(file, "pt") as opened:
                    loaders |= {name: partial(_read, file, name) for name in list(opened.keys())}
    return loaders


def _held(tensors: dict[str, Tensor]) -> dict[str, Loader]:
    return {name: tensor.detach for name, tensor in tensors.items()}


def _read(file: Path, name: str) -> Tensor:
    with _explained(file), safe_open(file, "pt") as opened:
        return opened.get_tensor(name)


@contextmanager
def _explained(file: Path) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise
    except Exception as error:  # each format has errors of its own
        raise AuditError(
            f"{file} is damaged, or holds more than tensors ({type(error).__name__}). Delete "
            "it, and download or save the model again."
        ) from None
