"""Opens a file that torch.save wrote, without running any code that it holds."""

import zipfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError

MB = 1024**2
DEPTH = 32


def load_torch_file(path: Path, limit: int) -> Any:
    """Tensors, in plain containers. `limit` is the most bytes that it may unpack to."""
    _check_archive(path, limit)
    import torch  # planning needs it only for a file of this kind

    try:
        return torch.load(path, map_location="cpu", weights_only=True, mmap=True)
    except Exception:  # torch raises many kinds, and advises an unsafe load in their text
        raise AuditError(
            "it is damaged, or holds Python objects, which are never unpickled. Save plain "
            "tensors, or a dict of them."
        ) from None


def load_arrays(path: Path, limit: int) -> Any:
    """As `load_torch_file`, with numpy arrays of float64 in place of the tensors."""
    stored = load_torch_file(path, limit)
    import torch

    # Views and repeated entries let a small file describe far more than it holds.
    allowance = limit

    def converted(value: Any, depth: int) -> Any:
        nonlocal allowance
        allowance -= value.numel() if isinstance(value, torch.Tensor) else 64
        if allowance < 0 or depth > DEPTH:
            raise AuditError("it holds too many values, or is nested too deeply.")
        if isinstance(value, Mapping):
            return {str(key): converted(inner, depth + 1) for key, inner in value.items()}
        if isinstance(value, torch.Tensor) and value.layout == torch.strided:
            return value.detach().double().numpy()
        return value

    return converted(stored, 0)


def _check_archive(path: Path, limit: int) -> None:
    try:
        with zipfile.ZipFile(path) as archive:
            members = archive.infolist()
    except (zipfile.BadZipFile, NotImplementedError):
        members = []
    if not any(member.filename.endswith("/data.pkl") for member in members):
        raise AuditError("not a whole file in torch's zip format. Save it again with torch.save.")
    if sum(member.file_size for member in members) > limit:
        raise AuditError(f"it unpacks to over {limit // MB:,} MB, the limit for this kind of file.")
