"""Digests of values and of files."""

import json
from pathlib import Path
from typing import Any

import xxhash


def digest(*values: Any) -> str:
    """Of JSON values. The order of a mapping's keys does not count."""
    text = json.dumps(values, sort_keys=True, separators=(",", ":"))
    return xxhash.xxh3_128_hexdigest(text.encode())[:20]


def bytes_digest(content: bytes) -> str:
    return xxhash.xxh3_128_hexdigest(content)


def content_digest(path: Path) -> str:
    """Of a file's bytes, or of the names and bytes of all the files in a folder."""
    if path.is_dir():
        return digest(
            {str(file.relative_to(path)): content_digest(file) for file in files_in(path)}
        )
    hasher = xxhash.xxh3_128()
    with path.open("rb") as stream:
        while block := stream.read(1 << 20):
            hasher.update(block)
    return hasher.hexdigest()


def files_in(path: Path) -> list[Path]:
    """A file itself, or those under a folder, less the time stamp that Snakemake adds."""
    if not path.is_dir():
        return [path]
    return sorted(f for f in path.rglob("*") if f.is_file() and f.name != ".snakemake_timestamp")
