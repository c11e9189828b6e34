"""Reads the unquantised tensors of a GGUF file, in which control vectors are shared."""

import math
import struct
from typing import Any

import numpy as np
from numpy.typing import NDArray

from circuitaudit.errors import AuditError

NUMBERS = {
    0: "B",
    1: "b",
    2: "H",
    3: "h",
    4: "I",
    5: "i",
    6: "f",
    7: "?",
    10: "Q",
    11: "q",
    12: "d",
}
STRING = 8
ARRAY = 9
TENSOR_TYPES = {0: "<f4", 1: "<f2", 28: "<f8"}
DEFAULT_ALIGNMENT = 32


class _Cursor:
    def __init__(self, data: bytes) -> None:
        self.data = data
        self.offset = 0

    def take(self, layout: str) -> Any:
        (value,) = struct.unpack_from(f"<{layout}", self.data, self.offset)
        self.offset += struct.calcsize(layout)
        return value

    def text(self) -> str:
        return str(self.take(f"{self.take('Q')}s"), "utf-8")

    def value(self, kind: int) -> Any:
        if kind == ARRAY:
            inner = self.take("I")
            return [self.value(inner) for _ in range(self.take("Q"))]
        return self.text() if kind == STRING else self.take(NUMBERS[kind])


def read_gguf(data: bytes) -> dict[str, NDArray[Any]]:
    try:
        return _tensors(_Cursor(data))
    except (struct.error, KeyError, ValueError, ArithmeticError, TypeError, RecursionError):
        raise AuditError("not a whole GGUF file. Export or download it again.") from None


def _tensors(cursor: _Cursor) -> dict[str, NDArray[Any]]:
    if cursor.take("4s") != b"GGUF" or cursor.take("I") not in (2, 3):
        raise ValueError
    tensor_count = cursor.take("Q")
    settings = {cursor.text(): cursor.value(cursor.take("I")) for _ in range(cursor.take("Q"))}
    described = []
    for _ in range(tensor_count):
        name = cursor.text()
        sizes = [cursor.take("Q") for _ in range(cursor.take("I"))]
        described.append((name, sizes[::-1], cursor.take("I"), cursor.take("Q")))
    start = cursor.offset + -cursor.offset % settings.get("general.alignment", DEFAULT_ALIGNMENT)
    tensors = {}
    for name, sizes, kind, offset in described:
        if kind not in TENSOR_TYPES:
            raise AuditError(f"`{name}` is not stored as plain floats. Export it as float32.")
        values = np.frombuffer(cursor.data, TENSOR_TYPES[kind], math.prod(sizes), start + offset)
        tensors[name] = values.reshape(sizes)
    return tensors
