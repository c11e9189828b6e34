"""The digest of the code that a stage runs, which Snakemake's own triggers do not see.

Code is digested as a syntax tree, so comments, docstrings and layout do not count.
"""

import ast
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from circuitaudit.digest import bytes_digest, digest
from circuitaudit.errors import AuditError

PACKAGE = Path(__file__).parents[1]
TEMPLATES = PACKAGE / "report" / "templates"


@dataclass(frozen=True)
class Source:
    text: str  # a digest of the file's bytes
    tree: str  # a digest of what it does
    imports: tuple[str, ...]  # files of the package


@cache
def sources_of(rule: str) -> dict[str, Source]:
    """The stage's module and every module of the package that it imports, at any depth."""
    found: dict[str, Source] = {}
    waiting = [f"stages/{rule}.py"]
    while waiting:
        name = waiting.pop()
        if name not in found:
            found[name] = _planned_source(name)
            waiting += found[name].imports
    if rule in ("report", "paper"):
        files = [path for path in TEMPLATES.rglob("*") if path.is_file()]
        templates = [str(path.relative_to(PACKAGE)) for path in files]
        found |= {name: _planned_source(name) for name in templates}
    return found


@cache
def code_digest(rule: str) -> str:
    return digest({name: source.tree for name, source in sources_of(rule).items()})


def check_unchanged(planned: Mapping[str, Source]) -> None:
    """Refuses code that is not what a key was made from."""
    if file := changed_file(planned):
        raise AuditError(f"{file} changed during the run. Run the same command again.")


def changed_file(planned: Mapping[str, Source]) -> Path | None:
    """An edited comment is no change."""
    for name, source in planned.items():
        try:
            same_text = bytes_digest((PACKAGE / name).read_bytes()) == source.text
            if not same_text and read_source(name).tree != source.tree:
                return PACKAGE / name
        except (OSError, SyntaxError):
            return PACKAGE / name
    return None


def read_source(name: str) -> Source:
    content = (PACKAGE / name).read_bytes()
    text = bytes_digest(content)
    if not name.endswith(".py"):
        return Source(text, text, ())
    tree = ast.parse(content)
    statements = list(_keep_what_runs(tree))
    return Source(text, digest(ast.dump(tree)), tuple(_imported_files(statements)))


_planned_source = cache(read_source)


def _keep_what_runs(node: ast.AST) -> Iterator[ast.AST]:
    """Takes docstrings and imports for type checking out, and yields the other statements."""
    for block in ("body", "orelse", "finalbody", "handlers", "cases"):
        statements = getattr(node, block, [])
        statements[:] = [statement for statement in statements if not _is_inert(statement)]
        for statement in statements:
            yield statement
            yield from _keep_what_runs(statement)


def _is_inert(statement: ast.AST) -> bool:
    match statement:
        case ast.Expr(ast.Constant()) | ast.If(ast.Name("TYPE_CHECKING"), orelse=[]):
            return True
    return False


def _imported_files(statements: list[ast.AST]) -> Iterator[str]:
    modules: list[str] = []
    for statement in statements:
        if isinstance(statement, ast.Import):
            modules += [alias.name for alias in statement.names]
        elif isinstance(statement, ast.ImportFrom) and statement.module:
            modules.append(statement.module)
            modules += [f"{statement.module}.{alias.name}" for alias in statement.names]
    for module in modules:
        package, _, inside = module.partition(".")
        if package == PACKAGE.name and inside:
            stem = inside.replace(".", "/")
            files = (f"{stem}.py", f"{stem}/__init__.py")
            yield from (file for file in files if (PACKAGE / file).is_file())
