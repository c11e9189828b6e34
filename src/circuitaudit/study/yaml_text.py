"""Reads YAML that a user typed, within limits, and without changing what was typed."""

from pathlib import Path
from typing import Any

import yaml

from circuitaudit.errors import AuditError
from circuitaudit.study import limits

MERGE = "tag:yaml.org,2002:merge"


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        for key, _ in node.value:
            if isinstance(key, yaml.ScalarNode) and key.tag != MERGE:
                key.tag = "tag:yaml.org,2002:str"  # a claim may be called `no` or `2022`
        return super().construct_mapping(node, deep)

    def number(self, node: yaml.ScalarNode) -> str | float:
        """Text where that loses nothing, so that the head 9.6 can be told from 9.60."""
        value = self.construct_yaml_float(node)
        return node.value if repr(value) == node.value else value

    def integer(self, node: yaml.ScalarNode) -> str | int:
        """YAML would read 010 as 8, and 1:30 as 90."""
        digits = node.value.replace("_", "")
        plain = digits.lstrip("+-")
        decimal = plain.isdigit() and len(plain) < 20 and (plain == "0" or plain[0] != "0")
        return int(digits) if decimal else node.value


_Loader.add_constructor("tag:yaml.org,2002:float", _Loader.number)
_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.integer)
_Loader.add_constructor("tag:yaml.org,2002:timestamp", lambda loader, node: node.value)


def load_yaml(path: Path, *, as_text: bool = False) -> Any:
    """With `as_text`, every scalar stays a string."""
    text = limits.read_text(path, limits.STUDY_BYTES)
    try:
        _check_events(text, path)
        return yaml.load(text, yaml.BaseLoader if as_text else _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise AuditError(
            f"{path}{line}: not valid YAML ({error.problem}). Check the indentation, and put "
            "quotes around text that holds punctuation."
        ) from None
    except (yaml.YAMLError, ValueError) as error:
        raise AuditError(f"{path}: not valid YAML ({error}).") from None


class _Open:
    """A list or mapping that the parser is inside."""

    def __init__(self, anchor: str | None, is_mapping: bool) -> None:
        self.anchor, self.is_mapping = anchor, is_mapping
        self.values, self.depth, self.children = 1, 1, 0
        self.keys: set[str] = set()


def _check_events(text: str, path: Path) -> None:
    """Refuse repeated keys, deep nesting and alias blow-up before anything is built."""
    stack = [_Open(None, False)]
    anchors: dict[str | None, tuple[int, int]] = {}
    for event in yaml.parse(text, yaml.SafeLoader):
        where = f"{path}, line {event.start_mark.line + 1 if event.start_mark else 1}"
        parent = stack[-1]
        values, depth = 0, 0
        if isinstance(event, yaml.CollectionStartEvent):
            stack.append(_Open(event.anchor, isinstance(event, yaml.MappingStartEvent)))
        elif isinstance(event, yaml.CollectionEndEvent):
            closed = stack.pop()
            values, depth = anchors[closed.anchor] = closed.values, closed.depth
        elif isinstance(event, yaml.AliasEvent):
            if event.anchor not in anchors:
                raise AuditError(f"{where}: *{event.anchor} has no finished anchor above it.")
            values, depth = anchors[event.anchor]
        elif isinstance(event, yaml.ScalarEvent):
            values, depth = anchors[event.anchor] = 1, 0
            if parent.is_mapping and parent.children % 2 == 0:
                if event.value in parent.keys:
                    raise AuditError(f"{where}: the key '{event.value}' is given twice. Keep one.")
                parent.keys.add(event.value)
        parent = stack[-1]
        if values:
            parent.children += 1
            parent.values += values
            parent.depth = max(parent.depth, depth + 1)
        if len(stack) - 1 + depth > limits.YAML_DEPTH:
            raise AuditError(f"{where}: nested deeper than the limit of {limits.YAML_DEPTH}.")
        if parent.values > limits.YAML_VALUES:
            raise AuditError(
                f"{where}: with its aliases expanded, the file is over the limit of "
                f"{limits.YAML_VALUES:,} values. Move long circuits into files."
            )
