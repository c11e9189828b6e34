"""Loads a backend by name. Each library is imported only when it is used."""

from pathlib import Path

import torch

from circuitaudit.engine.backend import Backend
from circuitaudit.engine.incremental import IncrementalBackend
from circuitaudit.engine.transformer import Transformer
from circuitaudit.engine.weights import read_weights
from circuitaudit.models.architecture import read_architecture
from circuitaudit.models.folder import read_json
from circuitaudit.models.shape import read_shape


def load_backend(
    name: str,
    folder: Path,
    device: str = "cpu",
    dtype: str = "float32",
    adapter: Path | None = None,
) -> Backend:
    config, precision = read_json(folder / "config.json"), getattr(torch, dtype)
    if name == "incremental":
        tensors = read_weights(folder, adapter)
        return IncrementalBackend(
            Transformer(read_architecture(config), tensors, device, precision)
        )
    from circuitaudit.engine.pretrained import load_pretrained

    shape = read_shape(config)
    model = load_pretrained(folder, adapter, device, precision)
    if name == "transformer_lens":
        from circuitaudit.engine.lens import LensBackend

        return LensBackend(model, shape)
    from circuitaudit.engine.tracing import NnsightBackend

    return NnsightBackend(model, shape)
