"""The digest of the code that a stage runs, which Snakemake's own triggers do not see."""

import ast
from functools import cache
from pathlib import Path

from circuitaudit.digest import content_digest, digest

PACKAGE = Path(__file__).parents[1]
TEMPLATED = ("report", "paper")


@cache
def code_digest(rule: str) -> str:
    """Of the stage's module and of every module of the package that it imports, at any depth."""
    found, waiting = set[Path](), [PACKAGE / "stages" / f"{rule}.py"]
    while waiting:
        if (path := waiting.pop()) not in found:
            found.add(path)
            waiting += _imports(path)
    if rule in TEMPLATED:
        found.update((PACKAGE / "report" / "templates").iterdir())
    return digest({str(path.relative_to(PACKAGE)): _content(path) for path in found})


_content = cache(content_digest)


@cache
def _imports(path: Path) -> list[Path]:
    """The package's imports are all of the form `from circuitaudit... import ...`."""
    statements = (
        node for node in ast.walk(ast.parse(path.read_bytes())) if isinstance(node, ast.ImportFrom)
    )
    names = [
        name.split(".")[1:]
        for node in statements
        if node.module and node.module.split(".")[0] == PACKAGE.name
        for name in (node.module, *(f"{node.module}.{alias.name}" for alias in node.names))
    ]
    stems = [PACKAGE.joinpath(*name) for name in names if name]
    files = [file for stem in stems for file in (stem.with_suffix(".py"), stem / "__init__.py")]
    return [file for file in files if file.is_file()]
