"""Finds a dictionary's files, in a folder or on the hub."""

import glob
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from urllib.parse import parse_qs, urlsplit

from circuitaudit.errors import AuditError
from circuitaudit.models.hub import fetch_files
from circuitaudit.study.bases import HubSource

SET_CONFIG = "config.yaml"
CONFIGS = ("cfg.json", "config.json", SET_CONFIG)
# Each library's name for the weights, with that of the config beside them.
WEIGHTS = {
    "sae_weights.safetensors": "cfg.json",
    "sae.safetensors": "cfg.json",
    "params.safetensors": "config.json",
    "params.npz": "config.json",
    "ae.pt": "config.json",
}


@dataclass(frozen=True)
class Source:
    """A file or a folder on this machine."""

    path: Path
    hub: HubSource | None = None  # pinned to its commit, if it came from there

    @property
    def place(self) -> str:
        return f"/{self.hub.repo}/{self.hub.path}" if self.hub else self.path.as_posix()

    def inside(self, name: str) -> "Source":
        if self.hub is None:
            return Source(self.path / name)
        inner = self.hub.model_copy(update={"path": str(PurePosixPath(self.hub.path, name))})
        is_here = (self.path / name).exists()
        return Source(self.path / name, inner) if is_here else from_hub(inner)


def from_hub(hub: HubSource) -> Source:
    """Downloads what is at that path, if it is a file; or else the usual files inside it."""
    path = PurePosixPath(hub.path.strip("/"))
    if ".." in path.parts:
        raise AuditError(f"the path {hub.path} leaves the repository. Remove its `..`.")
    wanted = [path, *(path / name for name in (*WEIGHTS, *CONFIGS))]
    if path.suffix in (".safetensors", ".npz", ".pt"):
        wanted += [path.parent / name for name in CONFIGS]
    snapshot = fetch_files(hub.repo, hub.revision, [glob.escape(str(file)) for file in wanted])
    if not (snapshot / path).exists():
        raise AuditError(f"{hub.repo} has no dictionary at '{hub.path}'. Check `path`.")
    return Source(snapshot / path, hub.model_copy(update={"revision": snapshot.name}))


def hub_address(address: str) -> HubSource:
    """From circuit-tracer's `hf://OWNER/REPOSITORY/PATH?revision=REVISION`."""
    parts = urlsplit(address)
    repository, _, path = parts.path.lstrip("/").partition("/")
    revision = parse_qs(parts.query).get("revision", [None])[0]
    if parts.scheme != "hf" or not path:
        raise AuditError(f"config.yaml lists {address!r:.80}, which is no hf:// address of a file.")
    return HubSource(repo=f"{parts.netloc}/{repository}", path=path, revision=revision)


def weights_in(source: Source) -> Source:
    """The file itself, or the one that a folder holds."""
    if source.path.is_file():
        return source
    if not source.path.is_dir():
        raise AuditError("no such file or folder. Paths are relative to the study file.")
    found = [name for name in WEIGHTS if (source.path / name).is_file()]
    if len(found) == 1:
        return source.inside(found[0])
    if found:
        raise AuditError(f"it holds both {found[0]} and {found[1]}. Name one of the files.")
    inner = sorted(file.parent.name for name in WEIGHTS for file in source.path.glob(f"*/{name}"))
    if inner:
        raise AuditError(f"it holds dictionaries in folders. Name one, such as {inner[0]}.")
    raise AuditError(f"it holds none of {', '.join(WEIGHTS)} or {SET_CONFIG}.")
