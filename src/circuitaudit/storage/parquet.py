"""Parquet files that carry their format version and provenance."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq

from circuitaudit.errors import AuditError
from circuitaudit.storage import store

FORMAT_VERSION = 1
VERSION_KEY = b"circuitaudit.format_version"
PROVENANCE_KEY = b"circuitaudit.provenance"


def write_table(path: Path, frame: pd.DataFrame, key: str, provenance: Mapping[str, Any]) -> None:
    with store.sealed(path, key) as partial:
        save_table(partial, frame, provenance)


def save_table(path: Path, frame: pd.DataFrame, provenance: Mapping[str, Any]) -> None:
    """Straight to the path, for a caller that seals the file itself."""
    table = pa.Table.from_pandas(frame, preserve_index=False, nthreads=1)
    ours = {
        VERSION_KEY: str(FORMAT_VERSION),
        PROVENANCE_KEY: json.dumps(provenance, sort_keys=True),
    }
    table = table.replace_schema_metadata(table.schema.metadata | ours)
    pq.write_table(table, path, compression="zstd", write_page_checksum=True)


def read_cached(paths: str | Iterable[str]) -> pd.DataFrame:
    """The shards of one table of the workflow, each tested against its seal."""
    listed = [paths] if isinstance(paths, str) else paths
    return pd.concat([read_table(store.verified(path))[0] for path in listed], ignore_index=True)


def read_table(path: Path) -> tuple[pd.DataFrame, dict[str, Any]]:
    """A table and its provenance."""
    try:
        table = pq.ParquetFile(path, page_checksum_verification=True).read(use_threads=False)
        version = int(table.schema.metadata[VERSION_KEY])
    except (OSError, ValueError, KeyError, TypeError):
        raise AuditError(
            f"{path} is missing, damaged or not a circuitaudit table. Run the study again to "
            "publish it anew."
        ) from None
    if version > FORMAT_VERSION:
        raise AuditError(
            f"{path} has format version {version}, and this circuitaudit reads up to version "
            f"{FORMAT_VERSION}. Upgrade circuitaudit."
        )
    return table.to_pandas(use_threads=False), json.loads(table.schema.metadata[PROVENANCE_KEY])
