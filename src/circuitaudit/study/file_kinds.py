"""Tells binary files apart by name and first bytes, so that no reader opens the wrong kind."""

from pathlib import Path
from typing import Literal

from circuitaudit.errors import AuditError
from circuitaudit.study import limits

FileKind = Literal["pickle", "spreadsheet", "parquet", "zip", "text"]

PICKLE_SUFFIXES = (".pkl", ".pickle", ".pck", ".joblib", ".dill")
PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
LFS_START = b"version https://git-lfs"
PAGE_STARTS = (b"<!doctype html", b"<html")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def file_kind(path: Path, limit: int) -> FileKind:
    limits.check_file(path, limit)
    try:
        with path.open("rb") as file:
            start = file.read(64)
    except OSError as error:
        raise AuditError(f"{path}: cannot be read ({error.strerror}).") from None
    suffix = path.suffix.lower()
    if not start:
        raise AuditError(f"{path}: the file is empty. Save or export it again.")
    _refuse_stand_in(path, start)
    if suffix in SPREADSHEET_SUFFIXES:
        return "spreadsheet"
    if suffix == ".parquet" or start.startswith(b"PAR1"):
        return "parquet"
    # auto-circuit saves torch's zip format under the name .pkl.
    if start.startswith(b"PK\x03\x04"):
        return "zip"
    if suffix in PICKLE_SUFFIXES or start.startswith(PICKLE_STARTS):
        return "pickle"
    return "text"


def _refuse_stand_in(path: Path, start: bytes) -> None:
    """Refuses what a clone or a download leaves in a file's place."""
    if start.startswith(LFS_START):
        raise AuditError(
            f"{path}: this is a Git LFS pointer, not the file itself. Run `git lfs pull` in its "
            "repository, or download the file again."
        )
    if start.lstrip().lower().startswith(PAGE_STARTS):
        raise AuditError(f"{path}: this is a web page. Download the raw file that it shows.")
