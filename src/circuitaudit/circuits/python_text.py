"""Lists and dicts pasted from Python. They are parsed, and never run."""

import ast
import warnings
from collections.abc import Iterator

from circuitaudit.errors import AuditError
from circuitaudit.study import limits

CHANGING_METHODS = ("append", "extend", "insert", "add", "update", "pop", "remove", "discard")


def parse_python(text: str) -> object:
    """A lone literal, or else the literals that the file assigns, by name.

    Numbers come back as they were typed, so that 10.10 stays 10.10.
    """
    if len(text) > limits.STUDY_BYTES:
        raise AuditError(f"over {limits.STUDY_BYTES // limits.MB} MB of Python. Save it as JSON.")
    module = _parse(text)
    lines = text.encode().split(b"\n")
    match module.body:
        case [ast.Expr(value)]:
            return _literal(value, lines)
    assigned: dict[str, object] = {}
    for statement in module.body:
        for name in _changed_names(statement):
            if name in assigned:
                raise AuditError(
                    f"line {statement.lineno} changes {name}, and the file is never run. Write "
                    "out its final value."
                )
        match statement:
            case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                ast.Name(name), _, ast.expr() as value
            ):
                if isinstance(value, ast.List | ast.Tuple | ast.Set | ast.Dict):
                    assigned[name] = _literal_or_fault(value, lines)
                elif not isinstance(value, ast.Constant):
                    assigned[name] = _never_run(value)
    if not assigned:
        raise AuditError("it assigns no list or dict, such as CIRCUIT = [(9, 6), (9, 9)].")
    return assigned


def _parse(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):  # about the file's own style
            return ast.parse(text)
    except SyntaxError as error:
        raise AuditError(f"line {error.lineno}: not valid Python ({error.msg}).") from None
    except (ValueError, RecursionError, MemoryError):
        raise AuditError("not valid Python. Is this the right file?") from None


def _changed_names(statement: ast.stmt) -> Iterator[str]:
    if isinstance(statement, ast.FunctionDef | ast.ClassDef):
        return
    for node in ast.walk(statement):
        is_written = isinstance(getattr(node, "ctx", None), ast.Store | ast.Del)
        is_changed = isinstance(node, ast.Attribute) and node.attr in CHANGING_METHODS
        if is_written or is_changed:
            while isinstance(node, ast.Subscript | ast.Attribute):
                node = node.value
            if isinstance(node, ast.Name):
                yield node.id


def _literal_or_fault(node: ast.expr, lines: list[bytes]) -> object:
    """A fault is raised only if that variable is read."""
    try:
        return _literal(node, lines)
    except AuditError as error:
        return error


def _never_run(node: ast.expr) -> AuditError:
    return AuditError(
        f"line {node.lineno} holds code, which is never run. Write out the values that it gives."
    )


def _literal(node: ast.expr, lines: list[bytes]) -> object:
    match node:
        case ast.List(items) | ast.Tuple(items) | ast.Set(items):
            return [_literal(item, lines) for item in items]
        case ast.Dict():
            return _mapping(node, lines)
        case ast.Constant(str() | bool() | None as value):
            return value
        case ast.Constant(int() | float()):
            return lines[node.lineno - 1][node.col_offset : node.end_col_offset].decode()
        case ast.UnaryOp(ast.USub(), ast.Constant() as number):
            return f"-{_literal(number, lines)}"
    raise _never_run(node)


def _mapping(node: ast.Dict, lines: list[bytes]) -> dict[str, object]:
    mapping = {}
    for key_node, value in zip(node.keys, node.values, strict=True):
        if key_node is None:
            raise _never_run(value)
        key = _literal(key_node, lines)
        name = f"({', '.join(map(str, key))})" if isinstance(key, list) else str(key)
        if name in mapping:
            raise AuditError(f"line {value.lineno}: the key {name!r} is given twice. Keep one.")
        mapping[name] = _literal(value, lines)
    return mapping
