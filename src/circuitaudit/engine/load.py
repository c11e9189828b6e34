"""Loads a backend by name.

A loader is found by its name and imports its own backend. So no job imports another backend than
its own, or has one in its key.
"""

from pathlib import Path
from pkgutil import resolve_name
from typing import TYPE_CHECKING, Any

from circuitaudit.models.architecture import read_architecture
from circuitaudit.models.config import read_shape
from circuitaudit.models.folder import read_json

if TYPE_CHECKING:
    import torch

    from circuitaudit.engine.backend import Backend


def loader_of(backend: str) -> str:
    return f"{__name__}:_load_{backend}"


def load_backend(
    name: str,
    folder: Path,
    device: str = "cpu",
    dtype: str = "float32",
    adapter: Path | None = None,
    **options: Any,
) -> "Backend":
    """`options` are the loader's own."""
    import torch

    return resolve_name(loader_of(name))(folder, adapter, device, getattr(torch, dtype), **options)


def backend_around(name: str, plain: Any, device: str, dtype: str) -> "Backend":
    """Runs on the tensors of a transformers model, unless they need another device or dtype."""
    import torch

    config, precision = plain.config.to_dict(), getattr(torch, dtype)
    if name == "incremental":
        from circuitaudit.engine.incremental.backend import IncrementalBackend
        from circuitaudit.engine.model.transformer import Transformer
        from circuitaudit.engine.model.weights import held_weights

        weights = held_weights(plain.state_dict())
        return IncrementalBackend(
            Transformer(read_architecture(config), weights, device, precision)
        )
    from circuitaudit.models.loaded import runnable

    if name == "transformers":
        return _surveyed_backend(runnable(plain, device, precision), config)
    kind = (
        "lens_backend:LensBackend"
        if name == "transformer_lens"
        else "nnsight_backend:NnsightBackend"
    )
    backend = resolve_name(f"circuitaudit.engine.libraries.{kind}")
    return backend(runnable(plain, device, precision), read_shape(config))


def _load_incremental(
    folder: Path, adapter: Path | None, device: str, dtype: "torch.dtype"
) -> "Backend":
    from circuitaudit.engine.incremental.backend import IncrementalBackend
    from circuitaudit.engine.model.transformer import Transformer
    from circuitaudit.engine.model.weights import read_weights

    architecture = read_architecture(read_json(folder / "config.json"))
    weights = read_weights(folder, adapter)
    return IncrementalBackend(Transformer(architecture, weights, device, dtype))


def _load_transformers(
    folder: Path,
    adapter: Path | None,
    device: str,
    dtype: "torch.dtype",
    split_gb: dict[str, float] | None = None,
) -> "Backend":
    from circuitaudit.engine.libraries.pretrained import load_pretrained

    config = read_json(folder / "config.json")
    return _surveyed_backend(load_pretrained(folder, adapter, device, dtype, split_gb), config)


def _surveyed_backend(model: Any, config: dict[str, Any]) -> "Backend":
    from circuitaudit.engine.libraries.survey import survey
    from circuitaudit.engine.libraries.transformers_backend import TransformersBackend

    return TransformersBackend(model, survey(config))


def _load_transformer_lens(
    folder: Path, adapter: Path | None, device: str, dtype: "torch.dtype"
) -> "Backend":
    from circuitaudit.engine.libraries.lens_backend import LensBackend
    from circuitaudit.engine.libraries.pretrained import load_pretrained

    shape = read_shape(read_json(folder / "config.json"))
    return LensBackend(load_pretrained(folder, adapter, device, dtype), shape)


def _load_nnsight(
    folder: Path, adapter: Path | None, device: str, dtype: "torch.dtype"
) -> "Backend":
    from circuitaudit.engine.libraries.nnsight_backend import NnsightBackend
    from circuitaudit.engine.libraries.pretrained import load_pretrained

    shape = read_shape(read_json(folder / "config.json"))
    return NnsightBackend(load_pretrained(folder, adapter, device, dtype), shape)
