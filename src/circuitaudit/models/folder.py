"""The files of a model folder, as `save_pretrained` or the hub's cache lays them out."""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError

WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")  # in order of preference
ADAPTER_FORMATS = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_CONFIG = "adapter_config.json"


def read_json(path: Path) -> dict[str, Any]:
    try:
        content = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError, RecursionError) as error:
        raise AuditError(f"{path} cannot be read ({error}). Save the model again.") from None
    if not isinstance(content, dict):
        raise AuditError(f"{path} holds no JSON object. Save the model again.")
    return content


def is_adapter(folder: Path) -> bool:
    return (folder / ADAPTER_CONFIG).is_file()


def weight_formats(folder: Path) -> tuple[str, ...]:
    return ADAPTER_FORMATS if is_adapter(folder) else WEIGHT_FORMATS


def has_whole_weights(names: Iterable[str]) -> bool:
    return any(name.removesuffix(".index.json") in WEIGHT_FORMATS for name in names)


def weight_files(folder: Path) -> list[Path]:
    """Empty unless all of them are there."""
    for name in weight_formats(folder):
        if (folder / name).is_file():
            return [folder / name]
        if (index := folder / f"{name}.index.json").is_file():
            shards = sorted({folder / shard for shard in read_json(index)["weight_map"].values()})
            return shards if all(shard.is_file() for shard in shards) else []
    return []
