"""Starts Snakemake for the command line and the Python API, and carries messages to and fro."""

import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from filelock import BaseFileLock, FileLock, Timeout

from circuitaudit.errors import AuditError
from circuitaudit.locations import SNAKEFILE
from circuitaudit.pipeline.paths import RESULTS
from circuitaudit.storage import store

BAD_INPUT = 2  # the exit status
MAILBOX = "CIRCUITAUDIT_MAILBOX"  # a folder, with the request and any problems
Study = Path | Mapping[str, Any] | None  # a file, its content, or the default study


def launch(
    study: Study,
    directory: Path,
    flags: Sequence[str],
    environment: Mapping[str, str] | None = None,
    overrides: Mapping[str, Any] | None = None,
) -> tuple[int, list[str]]:
    """Snakemake's exit status, and the problems that the workflow named."""
    environment = dict(os.environ) | dict(environment or {})
    request = {
        "files": [str(study.absolute())] if isinstance(study, Path) else [],
        "study": {**(study if isinstance(study, Mapping) else {}), **(overrides or {})},
        "folder": str(Path.cwd()),
    }
    command = [sys.executable, "-m", "snakemake", "--snakefile", str(SNAKEFILE)]
    with tempfile.TemporaryDirectory(dir=environment.get("TMPDIR")) as mailbox:
        Path(mailbox, "request").write_text(json.dumps(request, default=_plain), encoding="utf-8")
        command += [f"--directory={directory.absolute()}", *flags]
        with subprocess.Popen(command, env=environment | {MAILBOX: mailbox}) as process:
            try:
                process.wait()
            except KeyboardInterrupt:
                process.terminate()  # a notebook interrupts only its own process
                process.wait()
                raise
        problems = Path(mailbox, "problems")
        return process.returncode, json.loads(problems.read_bytes()) if problems.exists() else []


def _plain(value: Any) -> Any:
    """Paths and numpy's numbers, as a notebook may put them in a study."""
    if isinstance(value, os.PathLike):
        return os.fspath(value)
    if hasattr(value, "tolist"):
        return value.tolist()
    raise AuditError(f"a study holds text, numbers, lists and mappings, not {value!r:.60}.")


def read_request() -> dict[str, Any] | None:
    """Inside the workflow: what `launch` asked for. None under a bare `snakemake`."""
    mailbox = os.environ.get(MAILBOX)
    return json.loads(Path(mailbox, "request").read_bytes()) if mailbox else None


def tell(error: AuditError) -> None:
    """Inside the workflow: passes problems to `launch`, or else prints them."""
    if mailbox := os.environ.get(MAILBOX):
        Path(mailbox, "problems").write_text(json.dumps(error.problems), encoding="utf-8")
    else:
        print(f"\nError: {error}", file=sys.stderr, flush=True)


def lock(directory: Path) -> BaseFileLock:
    """The system releases it when the process dies, so a kill leaves no lock behind."""
    held = FileLock(directory / RESULTS / store.SEALS / "lock", thread_local=False)
    try:
        held.acquire(blocking=False)
    except Timeout:
        raise AuditError(
            f"another run is working in {directory / RESULTS}. Wait for it, or give this one "
            "another --directory."
        ) from None
    return held
