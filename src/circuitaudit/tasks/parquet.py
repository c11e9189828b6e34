"""Parquet prompt files."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

from circuitaudit.errors import AuditError
from circuitaudit.study import limits
from circuitaudit.tasks.tables import Record, Table, check_row_count

BATCH_ROWS = 256


def read_parquet(path: Path, is_known: Callable[[str], bool]) -> Table:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            return _table(file, path, is_known)
    except (pyarrow.ArrowException, OSError, UnicodeDecodeError) as error:
        raise AuditError(f"{path}: not a readable Parquet file ({error}). Save it again.") from None


def _table(file: Any, path: Path, is_known: Callable[[str], bool]) -> Table:
    metadata = file.metadata
    check_row_count(metadata.num_rows, path)
    groups = map(metadata.row_group, range(metadata.num_row_groups))
    _check_size(sum(group.total_byte_size for group in groups), path)
    header = file.schema_arrow.names
    wanted = [name for name in dict.fromkeys(header) if is_known(name)]
    records: list[Record] = []
    size = 0
    for batch in file.iter_batches(BATCH_ROWS, columns=wanted):
        # The metadata counts a value that is repeated through a dictionary only once.
        size += batch.nbytes
        _check_size(size, path)
        columns = {header.index(name): cells for name, cells in batch.to_pydict().items()}
        for row in range(batch.num_rows):
            cells = {at: column[row] for at, column in columns.items()}
            records.append(Record(f"{path}, row {len(records) + 1}", cells))
    return Table(header, records, str(path))


def _check_size(size: int, path: Path) -> None:
    if size > limits.PROMPT_FILE_BYTES:
        raise AuditError(
            f"{path}: it unpacks to over {limits.PROMPT_FILE_BYTES // limits.MB:,} MB, the limit "
            "for a prompt file. Use a sample of its rows, or fewer columns."
        )
