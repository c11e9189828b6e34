"""The scorecard in a terminal. Users' text goes through `plain`, so it is never read as markup."""

import re
from pathlib import Path

import pandas as pd
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from circuitaudit.report.cards import card, cross_entropy_grid
from circuitaudit.report.cells import Grid
from circuitaudit.storage.tables import SUMMARY, Tables
from circuitaudit.wording import SCOPE_OF_AUDIT

COLOURS = {"pass": "green", "fail": "red", "untested": "yellow"}
CONTROL_CHARACTERS = re.compile(r"[\x00-\x1f\x7f-\x9f]")
PIPED_WIDTH = 160


def plain(text: str, style: str = "") -> Text:
    return Text(CONTROL_CHARACTERS.sub(lambda found: ascii(found[0])[1:-1], text), style)


def new_console() -> Console:
    console = Console(highlight=False)
    return console if console.is_terminal else Console(highlight=False, width=PIPED_WIDTH)


def print_results(folder: Path, full: bool = False) -> None:
    """The scorecard in a results folder, or the table that the cross-entropy stage alone left."""
    if folder.name == "ce_delta":
        print_cross_entropy(Tables.read(folder, ["estimates", "cross_entropy"]))
    else:
        print_scorecard(Tables.read(folder, SUMMARY))


def print_claim(name: str, scorecard_rows: pd.DataFrame) -> None:
    """A claim's verdicts in two lines, as soon as it has them."""
    console = new_console()
    console.print(plain(f"{name}: {scorecard_rows['summary'].iloc[0]}", "bold"), soft_wrap=True)
    outcomes = []
    for row in scorecard_rows.to_dict("records"):
        outcome = "inconclusive" if row["decisive"] is False else row["verdict"]
        outcomes.append(plain(f"{row['criterion']} {outcome}", COLOURS.get(outcome, "yellow")))
    console.print(plain("  ") + plain(", ").join(outcomes), soft_wrap=True)


def print_scorecard(tables: Tables) -> None:
    console = new_console()
    for name in tables.claims:
        own = card(tables, name)
        console.print()
        console.rule(plain(name, "bold"), align="left")
        console.print(plain(own.about), soft_wrap=True)
        for grid in (own.verdicts, own.methods, own.cross_entropy):
            console.print(table(grid))
        for line in own.findings + own.provenance:
            console.print(plain(line), soft_wrap=True)
        console.print(plain(own.summary, "bold"), soft_wrap=True)
        for caution in own.cautions:
            console.print(plain(f"Caution: {caution}", "yellow"), soft_wrap=True)
    for name, why in tables.failed.items():
        console.print(plain(f"{name} has no results: {why}", "red"), soft_wrap=True)
    console.print()
    console.print(plain(SCOPE_OF_AUDIT), soft_wrap=True)


def print_cross_entropy(tables: Tables) -> None:
    grids = {name: cross_entropy_grid(tables, name) for name in tables.claims}
    rows = [[name, *row] for name, grid in grids.items() for row in grid.rows]
    console = new_console()
    console.print(table(Grid(["Claim", *next(iter(grids.values())).header], rows)))
    console.print("ce_delta is knockout cross-entropy minus intact: necessity, not sufficiency.")


def table(grid: Grid) -> Table:
    shown = Table(box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for name in grid.header:
        shown.add_column(plain(name), overflow="fold")
    for row in grid.rows:
        shown.add_row(*(plain(cell, COLOURS.get(re.split("[ :]", cell)[0], "")) for cell in row))
    return shown
