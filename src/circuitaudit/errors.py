"""The one error that users see: a list of problems, each with its place and its mend."""

import difflib
import errno
import os
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import zip_longest

SHOWN_PROBLEMS = 30
FULL_DISK = (os.strerror(errno.ENOSPC), os.strerror(errno.EDQUOT), os.strerror(errno.EFBIG))


class AuditError(Exception):
    """Bad input or a fault that the user can mend. `problems` has one line for each."""

    def __init__(self, *problems: str) -> None:
        super().__init__(*problems)
        self.problems = list(dict.fromkeys(problems))

    def __str__(self) -> str:
        lines = _each_mend_once(self.problems[:SHOWN_PROBLEMS])
        if hidden := len(self.problems) - len(lines):
            lines.append(f"... and {hidden} more problems.")
        return "\n".join(lines)


def _each_mend_once(problems: list[str]) -> list[str]:
    """Of problems in a row that end in the same sentence, only the last keeps it."""
    lines = []
    for problem, following in zip_longest(problems, problems[1:], fillvalue=""):
        fault, stop, mend = problem.rpartition(". ")
        lines.append(f"{fault}." if stop and following.endswith(stop + mend) else problem)
    return lines


class Problems:
    """Gathers faults, so that the user sees them all at once."""

    def __init__(self) -> None:
        self.found: list[str] = []

    def add(self, where: str, problem: str) -> None:
        self.found.append(f"{where}: {problem}" if where else problem)

    @contextmanager
    def at(self, where: str = "") -> Iterator[None]:
        """Record an AuditError raised in the block, and go on after the block."""
        try:
            yield
        except AuditError as error:
            for problem in error.problems:
                self.add(where, problem)

    def raise_any(self) -> None:
        if self.found:
            raise AuditError(*self.found)


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or else lists them."""
    known = {choice.lower(): choice for choice in choices}
    if near := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean '{known[near[0]]}'?"
    return f"Choose from: {', '.join(known.values())}."


def explain(error: Exception) -> str:
    """Any exception as a sentence, with the mend if we know one."""
    # safetensors and pyarrow pass the system's message on without its number.
    if any(message in str(error) for message in FULL_DISK):
        return (
            "the disk is full. Free some space (`circuitaudit cache` shows what can go), then run "
            "the same command again; finished jobs are kept."
        )
    is_memory = isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError"
    if is_memory or "can't allocate memory" in str(error):  # torch's words on a CPU
        return "out of memory. Lower engine.batch_tokens, or set engine.dtype to bfloat16."
    if isinstance(error, OSError) and error.strerror and error.filename:
        return f"{error.filename}: {error.strerror}."
    return str(error) if isinstance(error, AuditError) else f"{type(error).__name__}: {error}"
