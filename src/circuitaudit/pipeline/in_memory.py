"""Saves the DataFrames in a notebook's study, since jobs read files."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd

from circuitaudit.pipeline.paths import RESULTS
from circuitaudit.tasks.frames import save_prompts

SAVED = RESULTS / "given"


def with_files(value: Any, directory: Path) -> Any:
    """The same study, with a path in place of each. A path is named by its content."""
    if isinstance(value, pd.DataFrame):
        return os.path.relpath(save_prompts(value, directory / SAVED))
    if isinstance(value, Mapping):
        return {key: with_files(entry, directory) for key, entry in value.items()}
    if isinstance(value, list | tuple):
        return [with_files(entry, directory) for entry in value]
    return value
