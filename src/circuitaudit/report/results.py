"""One claim's part of the published tables."""

from collections.abc import Mapping
from functools import cached_property
from typing import Any

import pandas as pd

from circuitaudit.analysis.estimates import Estimate, Estimates
from circuitaudit.report.cautions import ranked
from circuitaudit.report.cells import outcome_in
from circuitaudit.report.parts import kind_of
from circuitaudit.storage.tables import Tables

THRESHOLDS = {"I1": "necessity", "I2": "sufficiency", "I3": "specificity", "I5": "method_spread"}


class ClaimResults:
    def __init__(self, tables: Tables, name: str) -> None:
        self.tables = tables
        self.name = name
        self.study = tables.study
        self.is_quick = tables.is_quick
        self.claim: Mapping[Any, Any] = self["claims"].to_dict("records")[0]
        self.spec: Mapping[str, Any] = tables.study["claims"][name]
        self.thresholds: Mapping[str, float] = tables.study["thresholds"]
        self.estimates = Estimates(self["estimates"])
        self.parts: list[str] = self.claim["circuit"].split()
        self.methods: list[str] = self.claim["methods"].split()
        self.primary = self.methods[0]
        self.verdicts = {row["criterion"]: row for row in self["scorecard"].to_dict("records")}
        self.summary: str = self.verdicts["I1"]["summary"]
        self.cautions = ranked(self.verdicts["I1"]["cautions"].splitlines())

    @classmethod
    def each(cls, tables: Tables) -> list["ClaimResults"]:
        return [cls(tables, name) for name in tables.claims]

    def __getitem__(self, table: str) -> pd.DataFrame:
        return self.tables.of(self.name, table)

    def get(self, quantity: str, scope: str = "all") -> Estimate:
        """Under the primary method."""
        return self.estimates.get(quantity, self.primary, scope)

    def scoped(self, quantity: str, kind: str) -> dict[str, Estimate]:
        """Under the primary method."""
        return self.estimates.scoped(quantity, self.primary, kind)

    def outcome(self, criterion: str) -> str:
        return outcome_in(self.verdicts[criterion])

    def limit(self, criterion: str) -> float:
        """The threshold of a criterion's estimate."""
        return self.thresholds[THRESHOLDS[criterion]]

    @cached_property
    def kinds(self) -> set[str]:
        return set(map(kind_of, self.parts))

    @property
    def is_mediator(self) -> bool:
        """Directions alone, whose I2 is judged by restoration."""
        return self.kinds == {"direction"}

    @property
    def has_counterfactuals(self) -> bool:
        return self.estimates.get("counterfactual").n > 0

    @property
    def part(self) -> str:
        """What the scopes of its parts start with."""
        return "edge" if self.claim["is_edges"] else "node"
