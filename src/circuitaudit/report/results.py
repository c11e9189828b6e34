"""One claim's part of the published tables."""

from collections.abc import Mapping
from typing import Any

import pandas as pd

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.storage.tables import Tables


class ClaimResults:
    def __init__(self, tables: Tables, name: str) -> None:
        self._tables, self.name = tables, name
        self.claim: Mapping[Any, Any] = self["claims"].to_dict("records")[0]
        self.spec: Mapping[str, Any] = tables.study["claims"][name]
        self.thresholds: Mapping[str, float] = tables.study["thresholds"]
        self.estimates = Estimates(self["estimates"])
        self.methods: list[str] = self.claim["methods"].split()
        self.primary = self.methods[0]
        self.verdicts = {row["criterion"]: row for row in self["scorecard"].to_dict("records")}

    def __getitem__(self, table: str) -> pd.DataFrame:
        return self._tables.of(self.name, table)

    def get(self, quantity: str, scope: str = "all") -> Estimate:
        """Under the primary method."""
        return self.estimates.get(quantity, self.primary, scope)

    def scoped(self, quantity: str, kind: str) -> dict[str, Estimate]:
        """Under the primary method."""
        return self.estimates.scoped(quantity, self.primary, kind)

    @property
    def part(self) -> str:
        return "edge" if self.claim["is_edges"] else "node"
