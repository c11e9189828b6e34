"""report.html, and the scorecard for a notebook."""

from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from circuitaudit.report import details
from circuitaudit.report.cards import Card, card, circuit_by_task_grid
from circuitaudit.report.characters import QUOTED_KEY, visible
from circuitaudit.report.figures import claim_figures
from circuitaudit.report.results import ClaimResults
from circuitaudit.report.settings_text import methods_sentences
from circuitaudit.report.svg import svg
from circuitaudit.report.tokens import corpus_views, method_views
from circuitaudit.report.untested import gaps
from circuitaudit.storage.tables import Tables
from circuitaudit.wording import CRITERIA, SCOPE_OF_AUDIT, counted

TEMPLATES = Path(__file__).parent / "templates"
BUDGET = 9_000_000  # bytes, which the claims share equally
MOST_CELLS = 5_000  # of the table of circuits by tasks


@dataclass(frozen=True)
class Detail:
    prompts: int
    rows: int  # of a table, and parts of a circuit
    figures: bool = True


DETAILS = (Detail(8, 200), Detail(2, 20), Detail(0, 10), Detail(0, 10, figures=False))


def report_html(tables: Tables) -> str:
    claims = [ClaimResults(tables, name) for name in tables.claims]
    cards, by_task = [card(tables, name) for name in tables.claims], circuit_by_task_grid(tables)
    page = {
        "cards": cards,
        "failed": tables.failed,
        "by_task": by_task,
        "by_task_rows": MOST_CELLS // len(by_task.header),
        "dissociations": _dissociations(tables),
        "settings": list(methods_sentences(tables, claims)),
        "provenance": tables.provenance,
    }
    frame = _render("report.html", sections=[""] * len(claims), **page)
    share = (BUDGET - len(frame.encode())) // len(claims)
    sections = [_section(tables, *pair, share) for pair in zip(claims, cards, strict=True)]
    return _render("report.html", sections=list(map(Markup, sections)), **page)


def scorecard_html(tables: Tables) -> str:
    """A fragment with no script, from the tables in `tables.SUMMARY`."""
    cards = [card(tables, name) for name in tables.claims]
    return _render("fragment.html", cards=cards, failed=tables.failed)


def _section(tables: Tables, results: ClaimResults, own: Card, share: int) -> str:
    """In the most detail that fits the claim's share of the file."""
    content = {
        "card": own,
        "claim": results.claim,
        "part": results.part,
        "primary": results.primary,
        "figures": {figure.name: figure for figure in claim_figures(results)},
        "nodes": details.nodes_grid(results),
        "backups": details.backups_grid(results),
        "controls": details.controls_grid(results),
        "control_notes": list(details.control_notes(results)),
        "evidence": details.evidence_grid(results),
        "tests": details.tests_grid(results),
        "minimality": details.minimality_grid(results),
        "minimality_null": details.MINIMALITY_NULL,
        "gaps": gaps(results, tables.study),
    }
    for detail in DETAILS:
        views = list(method_views(results, detail.prompts)) if detail.prompts else []
        corpora = list(corpus_views(results)) if detail.prompts else []
        section = _render("claim.html", detail=detail, views=views, corpora=corpora, **content)
        if len(section.encode()) <= share:
            return section
    return ""


def _dissociations(tables: Tables) -> list[dict[Any, Any]]:
    """Each pair once: the table has it in both orders."""
    place = {name: index for index, name in enumerate(tables.claims)}
    pairs = tables["dissociation"].to_dict("records")
    return [pair for pair in pairs if place[pair["claim"]] < place[pair["other"]]]


def _render(template: str, **content: Any) -> str:
    return _environment().get_template(template).render(**content)


@cache
def _environment() -> Environment:
    environment = Environment(
        loader=FileSystemLoader(TEMPLATES),
        autoescape=True,
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        finalize=lambda value: visible(value) if type(value) is str else value,
    )
    environment.globals.update(svg=svg, counted=counted, criteria=CRITERIA, scope=SCOPE_OF_AUDIT)
    environment.filters["split_at_keys"] = QUOTED_KEY.split
    return environment
