"""The folder paper/: figures, and the LaTeX files that use them."""

from pathlib import Path

from circuitaudit.report import latex
from circuitaudit.report.cards import card
from circuitaudit.report.drawing import Figure
from circuitaudit.report.figures import claim_figures
from circuitaudit.report.pdf import write_pdfs
from circuitaudit.report.results import ClaimResults
from circuitaudit.report.settings_text import methods_sentences
from circuitaudit.report.tex_text import slugs
from circuitaudit.storage.tables import Tables


def write_paper(tables: Tables, folder: Path) -> None:
    (folder / "figures").mkdir(parents=True)
    claims = {slug: ClaimResults(tables, name) for name, slug in slugs(tables.claims).items()}
    floats, pdfs = [], dict[Path, Figure]()
    for slug, results in claims.items():
        figures = {f"{slug}-{figure.name}": figure for figure in claim_figures(results)}
        pdfs |= {folder / "figures" / f"{stem}.pdf": figure for stem, figure in figures.items()}
        floats.append(latex.figure_floats(results.name, figures))
    write_pdfs(pdfs)
    cards = [card(tables, name) for name in tables.claims]
    files = {
        "scorecard": latex.scorecard(cards, tables.failed),
        "macros": latex.macros(claims),
        "methods": latex.paragraph(methods_sentences(tables, list(claims.values()))),
        "figures": latex.figure_pages(floats),
        "main": latex.MAIN,
    }
    for name, content in files.items():
        (folder / f"{name}.tex").write_bytes(content.encode())
