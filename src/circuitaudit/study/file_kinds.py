"""Tells binary files apart by name and first bytes, so that no reader opens the wrong kind."""

from pathlib import Path
from typing import Literal

from circuitaudit.errors import AuditError
from circuitaudit.study import limits

FileKind = Literal["pickle", "spreadsheet", "parquet", "zip", "text"]

PICKLE_SUFFIXES = (".pkl", ".pickle", ".pck", ".joblib", ".dill")
PICKLE_STARTS = (b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")
SPREADSHEET_SUFFIXES = (".xlsx", ".xlsm", ".xlsb", ".xls", ".ods", ".numbers")


def file_kind(path: Path, limit: int) -> FileKind:
    limits.check_file(path, limit)
    try:
        with path.open("rb") as file:
            start = file.read(4)
    except OSError as error:
        raise AuditError(f"{path}: cannot be read ({error.strerror}).") from None
    suffix = path.suffix.lower()
    if not start:
        raise AuditError(f"{path}: the file is empty. Save or export it again.")
    if suffix in PICKLE_SUFFIXES or start.startswith(PICKLE_STARTS):
        return "pickle"
    if suffix in SPREADSHEET_SUFFIXES:
        return "spreadsheet"
    if suffix == ".parquet" or start == b"PAR1":
        return "parquet"
    return "zip" if start == b"PK\x03\x04" else "text"
