"""Writes files atomically, and seals each with a checksum that is tested before it is read."""

import json
import os
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from circuitaudit.digest import content_digest, files_in
from circuitaudit.errors import AuditError

SEALS = ".seals"
PARTIAL = ".part"


def seal_path(path: Path) -> Path:
    return path.parent / SEALS / f"{path.name}.json"


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """A temporary path, for a file or a folder, which takes `path`'s place if all goes well."""
    path.parent.mkdir(parents=True, exist_ok=True)
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}{PARTIAL}")
    try:
        yield partial
        if path.is_dir():
            shutil.rmtree(path)
        partial.replace(path)
    finally:
        remove(partial)


@contextmanager
def sealed(path: Path, key: str) -> Iterator[Path]:
    """As `atomic`. The seal comes first, so that a finished file is never without one."""
    with atomic(path) as partial:
        yield partial
        _write_seal(path, partial, key)


def write_json(path: Path, value: Any, key: str) -> None:
    with sealed(path, key) as partial:
        partial.write_text(json.dumps(value, indent=1), encoding="utf-8")


def read_json(path: Path) -> Any:
    return json.loads(verified(path).read_text(encoding="utf-8"))


def verified(path: str | Path) -> Path:
    """Reads the whole file to test it. A damaged one loses its seal, and so is rebuilt."""
    path = Path(path)
    if not path.exists():
        raise AuditError(f"{path} is missing. Run the same command again to rebuild it.")
    if _read_seal(path).get("digest") != _digest_once(path.absolute(), _state(path)):
        remove(seal_path(path))
        raise AuditError(
            f"{path} was truncated or altered. Run the same command again to rebuild it."
        )
    return path


@lru_cache(maxsize=4096)
def _digest_once(path: Path, state: object) -> str:
    """A worker reads one shard for many jobs. No write leaves `state` as it was."""
    return content_digest(path)


def _state(path: Path) -> tuple[tuple[int, ...], ...]:
    statuses = map(os.stat, files_in(path))
    return tuple((s.st_ino, s.st_size, s.st_mtime_ns, s.st_ctime_ns) for s in statuses)


def is_sound(path: Path, key: str) -> bool:
    """Whether job `key` wrote this. Its content is read only if its size or time has changed."""
    seal = _read_seal(path)
    if seal.get("key") != key or not path.exists():
        return False
    if seal.get("stamp") == _stamp(path):
        return True
    if seal.get("digest") != content_digest(path):
        return False
    with suppress(OSError):  # it only saves the next reading, and the folder may be read-only
        _write_seal(path, path, key)
    return True


def remove(path: Path) -> None:
    if path.is_dir() and not path.is_symlink():
        shutil.rmtree(path)
    else:
        path.unlink(missing_ok=True)


def _stamp(path: Path) -> list[list[int]]:
    return [[status.st_size, status.st_mtime_ns] for status in map(os.stat, files_in(path))]


def _write_seal(path: Path, content: Path, key: str) -> None:
    seal = {"key": key, "digest": content_digest(content), "stamp": _stamp(content)}
    with atomic(seal_path(path)) as partial:
        partial.write_text(json.dumps(seal), encoding="utf-8")


def _read_seal(path: Path) -> dict[str, Any]:
    try:
        return json.loads(seal_path(path).read_text(encoding="utf-8"))
    except (FileNotFoundError, ValueError):
        return {}
