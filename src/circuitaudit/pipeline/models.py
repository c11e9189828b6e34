"""Resolves the study's models to folders and digests, without loading their weights."""

import json
import re
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from circuitaudit.digest import content_digest, digest
from circuitaudit.errors import AuditError
from circuitaudit.models import toy
from circuitaudit.models.architecture import UnsupportedError, read_architecture
from circuitaudit.models.families import LAYOUTS
from circuitaudit.models.folder import WEIGHT_FORMATS, read_json, weight_files, weight_stamps
from circuitaudit.models.hub import fetch_description
from circuitaudit.models.shape import Shape, read_shape
from circuitaudit.models.tokenizer import TOKENIZER_FILES, Tokenizer
from circuitaudit.storage import store
from circuitaudit.study.model import ModelSpec

PLAIN_TYPES = ("gpt2", "gpt_neox", "llama", "qwen2")
STEP = re.compile(r"(?:step|checkpoint)[-_]?(\d+)")
REMEMBERED_BYTES = 8 * 1024**2  # smaller files are hashed every time


@dataclass(frozen=True)
class Model:
    spec: ModelSpec  # a hub model's is pinned to its commit
    identity: str  # what a number may depend on, apart from the tokenizer
    folder: Path | None  # None until the workflow has trained it
    shape: Shape
    unsupported: str  # what keeps the incremental backend from running it
    tokenizer_digest: str
    stamps: list[list[int]] | None = field(default=None, compare=False)  # of a folder's weights

    @property
    def label(self) -> str:
        return self.spec.label or ""

    @property
    def is_on_hub(self) -> bool:
        return self.spec.revision is not None

    def backend(self, setting: str, is_edges: bool) -> str:
        if setting == "incremental" and self.unsupported:
            raise AuditError(
                f"the incremental backend does not implement {self.unsupported}. Set "
                "`engine: {backend: auto}`."
            )
        if setting == "nnsight" and self.shape.model_type not in LAYOUTS:
            raise AuditError(
                f"the nnsight backend knows the model types {', '.join(LAYOUTS)}, not "
                f"{self.shape.model_type}. Set `engine: {{backend: auto}}`."
            )
        automatic = "transformer_lens" if self.unsupported else "incremental"
        backend = automatic if setting == "auto" else setting
        if is_edges and backend == "transformer_lens":
            raise AuditError(
                "the transformer_lens backend cannot ablate edges; incremental and nnsight can. "
                "Set `engine.backend` to one of them, or audit the circuit `as: nodes`."
            )
        return backend


class FileDigests:
    """Remembers the digests of large files for as long as the files are untouched."""

    def __init__(self, path: Path) -> None:
        self._path, self._changed = path, False
        self._known: dict[str, list[Any]] = {}
        with suppress(OSError, ValueError):
            self._known = json.loads(path.read_text(encoding="utf-8"))

    def of(self, file: Path) -> str:
        status = file.stat()
        if status.st_size < REMEMBERED_BYTES:
            return content_digest(file)
        stamp = [status.st_size, status.st_mtime_ns, status.st_ctime_ns, status.st_ino]
        if self._known.get(str(file), [None])[0] != stamp:
            self._known[str(file)], self._changed = [stamp, content_digest(file)], True
        return self._known[str(file)][1]

    def save(self) -> None:
        if self._changed:
            with store.atomic(self._path) as partial:
                partial.write_text(json.dumps(self._known), encoding="utf-8")


class Models:
    """With no `digests`, weights are not read, and a folder is known only by its path."""

    def __init__(self, base: Path, digests: FileDigests | None) -> None:
        self._base, self._digests = base, digests
        self._resolved: dict[ModelSpec, Model | AuditError] = {}
        self._tokenizers: dict[tuple[str, str], Tokenizer] = {}

    def resolve(self, spec: ModelSpec) -> Model:
        if spec not in self._resolved:
            try:
                self._resolved[spec] = _toy(spec) if spec.toy else self._named(spec)
            except AuditError as error:
                self._resolved[spec] = error
        if isinstance(found := self._resolved[spec], AuditError):
            raise found
        return found

    def tokenizer(self, model: Model) -> Tokenizer:
        key = model.tokenizer_digest, model.shape.model_type  # which chooses the tokenizer's class
        if key not in self._tokenizers:
            self._tokenizers[key] = (
                Tokenizer.load(model.folder)
                if model.folder
                else Tokenizer(toy.toy_tokenizer(), bos=None)
            )
        return self._tokenizers[key]

    def _named(self, spec: ModelSpec) -> Model:
        name = spec.name or ""
        folder = (self._base / Path(name).expanduser()).resolve()
        is_local = folder.is_dir()
        if is_local and spec.revision:
            raise AuditError(f"{name} is a folder, which has no revisions. Remove `revision`.")
        if not is_local and (name.startswith((".", "/", "~")) or folder.exists()):
            raise AuditError(f"{folder} is not a folder. Name one that `save_pretrained` wrote.")
        if is_local:
            label = Path(name).name or folder.name
        else:
            folder = fetch_description(name, spec.revision)
            is_branch = spec.revision not in (None, "main", folder.name)
            label = f"{name}@{spec.revision}" if is_branch else name
        config = read_json(folder / "config.json")
        shape = read_shape(config)
        stamps = weight_stamps(folder) if is_local else None
        identity = self._folder_identity(folder, config) if is_local else digest(name, folder.name)
        found = STEP.search(label)
        step = int(found[1]) if found and spec.step is None else spec.step
        revision = None if is_local else folder.name
        pinned = spec.model_copy(
            update={"revision": revision, "step": step, "label": spec.label or label}
        )
        files = [folder / file for file in TOKENIZER_FILES if (folder / file).is_file()]
        tokenizer = digest([content_digest(file) for file in files], config.get("bos_token_id"))
        return Model(pinned, identity, folder, shape, _unsupported(config), tokenizer, stamps)

    def _folder_identity(self, folder: Path, config: dict[str, Any]) -> str:
        if not (weights := weight_files(folder)):
            raise AuditError(f"{folder} has no {' or '.join(WEIGHT_FORMATS)}, or lacks a shard.")
        return digest(config, [self._digests.of(w) if self._digests else str(w) for w in weights])


def _toy(spec: ModelSpec) -> Model:
    """Known by its recipe, seed and step. The training job's key adds the code."""
    step = toy.STEPS if spec.step is None else spec.step
    if step not in toy.CHECKPOINTS:
        saved = ", ".join(map(str, toy.CHECKPOINTS))
        raise AuditError(f"the toy model is saved at steps {saved}. Choose one of them.")
    label = spec.label or f"toy-seed{spec.seed}-step{step}"
    pinned = spec.model_copy(update={"step": step, "label": label})
    shape, tokenizer = read_shape(toy.CONFIG), digest(toy.toy_tokenizer().get_vocab())
    return Model(pinned, digest(spec.toy, spec.seed, step), None, shape, "", tokenizer)


def _unsupported(config: dict[str, Any]) -> str:
    try:
        architecture = read_architecture(config)
    except UnsupportedError as error:
        return str(error)
    kind = architecture.shape.model_type
    scaling = (architecture.rope or {}).get("rope_type")
    is_plain = scaling in (None, "default", "llama3") and not any(architecture.windows)
    return "" if is_plain and kind in PLAIN_TYPES else f"the model type {kind}"
