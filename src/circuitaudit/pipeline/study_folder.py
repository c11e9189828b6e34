"""The folder that a study's paths are relative to, and what has been read from it."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

from circuitaudit.digest import content_digest
from circuitaudit.errors import AuditError

T = TypeVar("T")


class StudyFolder:
    def __init__(self, root: Path) -> None:
        self.root = root
        self.files: dict[str, str] = {}  # digests, by path as the study writes it
        self._known: dict[object, Any] = {}

    def path(self, written: str) -> Path:
        return self.root / Path(written).expanduser()

    def record(self, written: str | None) -> None:
        """Notes a file's digest, for the manifest and the artifact."""
        if written:
            self.files[written] = content_digest(self.path(written))

    def once(self, key: object, read: Callable[[], T]) -> T:
        """Reads once for all claims, and remembers a fault as well."""
        if key not in self._known:
            try:
                self._known[key] = read()
            except AuditError as error:
                self._known[key] = error
        if isinstance(self._known[key], AuditError):
            raise self._known[key]
        return self._known[key]
