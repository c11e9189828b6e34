"""Saves a DataFrame of prompts as a file that a study can name."""

from pathlib import Path
from typing import TYPE_CHECKING

from circuitaudit.digest import digest
from circuitaudit.errors import AuditError
from circuitaudit.storage import store
from circuitaudit.tasks.tables import check_row_count

if TYPE_CHECKING:
    import pandas as pd


def save_prompts(frame: "pd.DataFrame", folder: Path) -> Path:
    """The file is named by its content, and its line N is the frame's Nth row."""
    if frame.empty:
        raise AuditError("the DataFrame of prompts is empty. It needs a row for each prompt.")
    check_row_count(len(frame), Path("the DataFrame of prompts"))
    try:
        # A column of whole numbers that has turned into floats must not read as 52.0.
        text = frame.convert_dtypes().to_json(orient="records", lines=True, default_handler=str)
    except (ValueError, OverflowError) as error:
        raise AuditError(f"the DataFrame of prompts cannot be saved ({error}). Mend it.") from None
    path = folder / f"prompts-{digest(text)[:12]}.jsonl"
    with store.atomic(path) as partial:
        partial.write_text(text, encoding="utf-8")
    return path
