"""Has `AutoTokenizer` build a folder's tokenizer, and keeps the result for later runs.

A bare tokenizer.json is not enough: a tokenizer's class may rebuild it, and some folders have
none. Building imports transformers, which takes seconds; loading what was built does not.
"""

import json
import os
import subprocess
import sys
from contextlib import suppress
from importlib import metadata
from pathlib import Path
from typing import TypedDict, cast

from circuitaudit.digest import content_digest, digest
from circuitaudit.errors import AuditError
from circuitaudit.storage import store

VOCABULARY_FILES = (
    "tokenizer.json",
    "tokenizer.model",
    "spiece.model",
    "sentencepiece.bpe.model",
    "vocab.json",
    "vocab.txt",
)
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "merges.txt",
    *VOCABULARY_FILES[1:],
)
FORMAT = 1  # of `Built`


class Built(TypedDict):
    backend: str  # in the JSON of the tokenizers library
    splits_special_tokens: bool
    bos: int | None
    start: list[int]  # what a plain call puts before the text
    special_tokens: dict[str, str]  # by role, such as bos_token
    chat_template: str | None


def built_tokenizer(folder: Path) -> Built:
    from huggingface_hub import constants

    if not any((folder / name).is_file() for name in VOCABULARY_FILES):
        raise AuditError(
            f"{folder} has no tokenizer.json or other vocabulary. Write one with "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        )
    path = Path(constants.HF_ASSETS_CACHE, "circuitaudit", "tokenizers", f"{_key(folder)}.json")
    with suppress(OSError, ValueError):
        return cast(Built, json.loads(path.read_bytes()))
    built = _build(folder) if "torch" in sys.modules else _build_apart(folder)
    # Where the cache is read-only, each run builds it again.
    with suppress(OSError), store.atomic(path) as partial:
        partial.write_text(json.dumps(built), encoding="utf-8")
    return built


def _key(folder: Path) -> str:
    """AutoTokenizer's choice of class also depends on the model's config and on its hub name."""
    files = [folder / name for name in ("config.json", *TOKENIZER_FILES)]
    contents = {file.name: content_digest(file) for file in files if file.is_file()}
    versions = [metadata.version(package) for package in ("transformers", "tokenizers")]
    return digest(FORMAT, contents, _hub_name(folder), versions)


def _hub_name(folder: Path) -> str | None:
    """For a folder in the hub's cache, which is models--OWNER--NAME/snapshots/COMMIT."""
    kind, _, name = folder.parent.parent.name.partition("--")
    is_snapshot = kind == "models" and folder.parent.name == "snapshots"
    return name.replace("--", "/") if is_snapshot else None


def _build(folder: Path) -> Built:
    from transformers import AutoTokenizer

    name = _hub_name(folder)
    snapshot = {"revision": folder.name, "cache_dir": folder.parents[2]} if name else {}
    try:
        tokenizer = AutoTokenizer.from_pretrained(
            name or folder, local_files_only=True, trust_remote_code=False, **snapshot
        )
        backend = tokenizer.backend_tokenizer
        plain_call = tokenizer("a", return_special_tokens_mask=True)
    except Exception as error:  # the tokenizers library raises a bare Exception
        raise AuditError(
            f"AutoTokenizer cannot build a fast tokenizer from {folder} "
            f"({type(error).__name__}: {' '.join(str(error).split()):.200}). Save one there with "
            "AutoTokenizer.from_pretrained(MODEL).save_pretrained(FOLDER)."
        ) from None
    text_begins = [*plain_call["special_tokens_mask"], 0].index(0)
    template = tokenizer.chat_template
    return {
        "backend": backend.to_str(),
        "splits_special_tokens": tokenizer.split_special_tokens,
        "bos": tokenizer.bos_token_id,
        "start": plain_call["input_ids"][:text_begins],
        "special_tokens": tokenizer.special_tokens_map,
        "chat_template": template.get("default") if isinstance(template, dict) else template,
    }


def _build_apart(folder: Path) -> Built:
    """In a process that hides torch, which transformers would import for nothing."""
    process = subprocess.run(
        [sys.executable, "-P", "-m", __name__, str(folder)],
        env=os.environ | {"PYTHONPATH": os.pathsep.join(filter(None, sys.path))},
        capture_output=True,
        text=True,
        check=False,
    )
    if process.returncode:
        last_lines = process.stderr.strip().splitlines()[-1:]
        raise AuditError(*last_lines or [f"building the tokenizer of {folder} was cut short."])
    return cast(Built, json.loads(process.stdout.splitlines()[-1]))


if __name__ == "__main__":
    sys.modules["torch"] = None  # type: ignore[assignment]
    try:
        print(json.dumps(_build(Path(sys.argv[1]))))
    except AuditError as refusal:
        sys.exit(str(refusal))
