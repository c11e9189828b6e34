"""A dictionary or a direction, checked against a model and ready to be loaded."""

from dataclasses import dataclass
from pathlib import Path

from circuitaudit.circuits.bases import Basis, Recipe


@dataclass(frozen=True)
class Described:
    basis: Basis
    recipe: Recipe
    weights: Path
    note: str  # what was read
    config: Path | None = None
    site: str = ""  # as the study or the file names it
    neuronpedia: str | None = None  # the model and the source, as in gpt2-small/6-res-jb
