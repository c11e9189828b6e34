"""The folder paper/: figures, and the LaTeX files that use them."""

from pathlib import Path

from circuitaudit.report import latex
from circuitaudit.report.charts import Figure
from circuitaudit.report.figures import claim_figures
from circuitaudit.report.methods_text import cited, methods_paragraph
from circuitaudit.report.overview import Overview
from circuitaudit.report.rendering import write_pdfs
from circuitaudit.report.results import ClaimResults
from circuitaudit.report.tex_text import slugs
from circuitaudit.storage.tables import Tables


def write_paper(tables: Tables, folder: Path) -> None:
    (folder / "figures").mkdir(parents=True)
    claims = ClaimResults.each(tables)
    overview = Overview.of(tables, claims)
    by_slug = dict(zip(slugs(tables.claims).values(), claims, strict=True))
    floats = []
    pdfs: dict[Path, Figure] = {}
    for slug, results in by_slug.items():
        figures = {f"{slug}-{figure.name}": figure for figure in claim_figures(results)}
        pdfs |= {folder / "figures" / f"{stem}.pdf": figure for stem, figure in figures.items()}
        floats.append(latex.figure_floats(results.name, figures, overview.labels))
    write_pdfs(pdfs, overview.labels)
    paragraph = methods_paragraph(tables, claims)
    files = {
        "scorecard.tex": latex.scorecard(overview),
        "macros.tex": latex.macros(by_slug, overview.labels),
        "methods.tex": latex.paragraph(paragraph),
        "references.bib": "\n".join(reference.bibtex for reference in cited(paragraph)),
        "figures.tex": latex.figure_pages(floats),
        "main.tex": latex.MAIN,
    }
    for name, content in files.items():
        (folder / name).write_bytes(content.encode())
