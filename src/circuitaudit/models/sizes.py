"""How large a model's weights are, from its files' headers."""

import math
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

from safetensors import SafetensorError, safe_open

from circuitaudit.models.folder import weight_files

BYTES = {"F64": 8, "F32": 4, "F16": 2, "BF16": 2}  # tensors of other types are masks
# On some CPUs a model up to this width keeps a second copy of its weights, packed for speed.
WIDEST_PACKED = 1280
# A model with no more than this in its files is mapped whole, and stays loaded during `verify`.
SMALL_MODEL_BYTES = 1024**3
Header = Iterable[tuple[str, list[int]]]  # each tensor's type and shape


@dataclass(frozen=True)
class WeightSizes:
    count: int
    file_bytes: int


def sizes_of(header: Header) -> WeightSizes:
    counts = [(kind, math.prod(shape)) for kind, shape in header]
    return WeightSizes(
        count=sum(count for kind, count in counts if kind in BYTES),
        file_bytes=sum(count * BYTES.get(kind, 1) for kind, count in counts),
    )


def sizes_in_folder(folder: Path) -> WeightSizes | None:
    """None without sound safetensors files. The job that loads them names what is wrong."""
    header: list[tuple[str, list[int]]] = []
    for path in weight_files(folder):
        try:
            with safe_open(path, "numpy") as file:
                tensors = map(file.get_slice, file.keys())
                header += [(tensor.get_dtype(), tensor.get_shape()) for tensor in tensors]
        except (OSError, SafetensorError):
            return None
    return sizes_of(header) if header else None
