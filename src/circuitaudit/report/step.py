"""A piece of advice, with the lines that carry it out."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from math import inf
from typing import Any

import yaml


@dataclass(frozen=True)
class Step:
    advice: str
    keys: Mapping[str, Any] = field(default_factory=dict)  # capitals stand for the user's values
    place: tuple[str, ...] = ()  # of those keys in the study
    command: str = ""

    @property
    def text(self) -> str:
        """The advice, and where the lines go."""
        if not self.keys:
            return self.advice
        if self.place[:1] == ("claims",):
            return f"{self.advice} In this claim, set:"
        if self.place:
            return f"{self.advice} Under `{self.place[0]}` in the study, set:"
        return f"{self.advice} At the top of the study, set:"

    @property
    def lines(self) -> str:
        """One line for each key, so that they can be pasted at any depth."""
        entries = (
            yaml.safe_dump(
                {key: value},
                default_flow_style=True,
                sort_keys=False,
                allow_unicode=True,
                width=inf,
            )
            for key, value in self.keys.items()
        )
        return self.command or "\n".join(entry.strip()[1:-1] for entry in entries)
