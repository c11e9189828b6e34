"""JSON from users' files, with its numbers kept as they were typed."""

import json
from collections import Counter
from typing import Any

from circuitaudit.errors import AuditError


def _unique_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    mapping = dict(pairs)
    if len(mapping) < len(pairs):
        [(key, _)] = Counter(key for key, _ in pairs).most_common(1)
        raise AuditError(f"the key {key!r:.80} is given twice. Keep one.")
    return mapping


_DECODER = json.JSONDecoder(object_pairs_hook=_unique_keys, parse_float=str, parse_int=str)


def parse_json(text: str) -> object:
    """Numbers come back as text, so 10.10 stays 10.10. NaN and Infinity are floats."""
    try:
        return _DECODER.decode(text)
    except RecursionError:
        raise AuditError("the JSON is nested too deeply. Is this the right file?") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in text else ""
        raise AuditError(
            f"not valid JSON at {line}column {error.colno} ({error.msg}). Mend it there; JSON "
            "has double quotes, no comments and no comma after a last item."
        ) from None
