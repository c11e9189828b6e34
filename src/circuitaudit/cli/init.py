"""circuitaudit init"""

import shlex
from argparse import Namespace
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from circuitaudit.cli.studies import study_and_overrides
from circuitaudit.errors import AuditError
from circuitaudit.locations import EXAMPLE


def main(options: Namespace) -> None:
    is_file = options.path.suffix in (".yaml", ".yml")
    study = options.path if is_file else options.path / "study.yaml"
    described, overrides = study_and_overrides(None, options)
    if isinstance(described, Mapping):
        files = {study: _as_file({**described, **overrides}, study.parent)}
    else:
        files = {
            study: (EXAMPLE / "study.yaml").read_bytes(),
            study.parent / "prompts.csv": (EXAMPLE / "prompts.csv").read_bytes(),
        }
    for target in files:
        if target.exists():
            raise AuditError(f"{target} exists already. Move it, or give the study another name.")
    study.parent.mkdir(parents=True, exist_ok=True)
    for target, content in files.items():
        target.write_bytes(content)
        print(f"Wrote {target}")
    print(f"Next: circuitaudit check {shlex.quote(str(study))}")
    print(f"Then: circuitaudit run {shlex.quote(str(study))}")


def _as_file(study: dict[str, Any], folder: Path) -> bytes:
    if folder.resolve() != Path.cwd().resolve():
        raise AuditError(
            "the flags' paths start from this folder, so their study must be written here. Name a "
            ".yaml file with no folder."
        )
    # Without empty keys, which a pasted line would repeat.
    claims = {
        name: {key: value for key, value in claim.items() if value}
        for name, claim in study["claims"].items()
    }
    kept = {key: value for key, value in (study | {"claims": claims}).items() if value}
    return yaml.safe_dump(kept, sort_keys=False, allow_unicode=True).encode()
