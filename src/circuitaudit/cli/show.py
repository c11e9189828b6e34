"""circuitaudit show"""

import json
import sys
from argparse import Namespace
from math import isinf
from typing import Any

import pandas as pd

from circuitaudit.locations import results_folder
from circuitaudit.pipeline import paths
from circuitaudit.pipeline.plan import Plan
from circuitaudit.report.terminal import print_scorecard
from circuitaudit.storage.tables import SUMMARY, Tables


def main(options: Namespace) -> None:
    folder = results_folder(options.folder or options.directory)
    tables = Tables.read(folder, SUMMARY)
    if (folder.parent / paths.PLAN).exists() and not Plan.current_results(folder.parent):
        print("Note: these results are not those of the last run started here.", file=sys.stderr)
    if not options.json:
        return print_scorecard(tables)
    for name, why in tables.failed.items():
        print(f"Note: {name} has no results: {why}", file=sys.stderr)
    rows = tables["scorecard"].to_dict("records")
    print(json.dumps([{key: _json(cell) for key, cell in row.items()} for row in rows], indent=1))


def _json(cell: Any) -> Any:
    """JSON has no infinity, and null would pass for a missing value."""
    if isinstance(cell, float) and isinf(cell):
        return str(cell)
    return None if pd.isna(cell) else cell
