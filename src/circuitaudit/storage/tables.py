"""The published tables of one run, in memory."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import pandas as pd

from circuitaudit.errors import AuditError
from circuitaudit.storage.parquet import read_table
from circuitaudit.storage.schema import TABLES

PER_PROMPT = ("prompt_scores", "ce_tokens", "corpus_tokens")  # the large ones
SUMMARY = tuple(name for name in TABLES if name not in PER_PROMPT)


@dataclass(frozen=True)
class Tables:
    frames: Mapping[str, pd.DataFrame]
    provenance: Mapping[str, Any]

    @classmethod
    def read(cls, folder: Path, names: Iterable[str] = tuple(TABLES)) -> "Tables":
        read = {name: read_table(folder / f"{name}.parquet") for name in names}
        if len({provenance["digest"] for _, provenance in read.values()}) > 1:
            raise AuditError(f"{folder} mixes the tables of two runs. Run the study again.")
        return cls({name: own[0] for name, own in read.items()}, next(iter(read.values()))[1])

    def __getitem__(self, name: str) -> pd.DataFrame:
        return self.frames[name]

    def of(self, claim: str, name: str) -> pd.DataFrame:
        return self.frames[name][self.frames[name]["claim"] == claim]

    @property
    def claims(self) -> list[str]:
        return list(self.frames["estimates"]["claim"].unique())

    @property
    def study(self) -> Mapping[str, Any]:
        """With every default filled in, and hub models pinned to their commits."""
        return self.provenance["settings"]["study"]

    @property
    def failed(self) -> Mapping[str, str]:
        """The claims that have no results, and why."""
        return self.provenance["failed"]
