"""Lets each script find the package beside it, so a conda environment needs only its libraries."""

import sys
from importlib import import_module
from pathlib import Path
from typing import Any


def run_stage(name: str, snakemake: Any) -> None:
    workflow = Path(__file__).resolve().parents[1]
    sys.path.append(str(workflow.parents[1] if workflow.name == "_workflow" else workflow / "src"))
    import_module("circuitaudit.pipeline.execute").execute(name, snakemake)
