"""Writes the archive: the manifest, a study that needs nothing outside it, and the tables."""

import copy
import zipfile
from pathlib import Path
from typing import Any

import yaml

from circuitaudit.artifact.places import file_places, named_models
from circuitaudit.digest import content_digest, files_in
from circuitaudit.errors import AuditError
from circuitaudit.locations import results_folder
from circuitaudit.models.folder import weight_files
from circuitaudit.models.tokenizer import TOKENIZER_FILES
from circuitaudit.pipeline import paths
from circuitaudit.pipeline.models import FileDigests, Models
from circuitaudit.pipeline.plan import Plan
from circuitaudit.storage import store
from circuitaudit.storage.tables import Tables
from circuitaudit.study import limits
from circuitaudit.study.model import ModelSpec

CHANGED = "has changed since the results were computed. Run the study again, then pack it."


def pack(directory: Path, archive: Path) -> None:
    results = results_folder(directory)
    directory, tables = results.parent, Tables.read(results)
    plan = Plan.load(directory / paths.PLAN)
    if tables.failed or Plan.current_results(directory) != results:
        raise AuditError(
            f"the last run in {directory.absolute()} left no whole scorecard. Finish it first."
        )
    study = copy.deepcopy(dict(tables.study))
    study["engine"]["device"] = "auto"
    members = _inputs(study, Path(plan.folder), tables) | _models(
        study, Path(plan.folder), directory, tables
    )
    for job in plan.published.values():
        for output in (directory / path for path in job.outputs.values()):
            if store.is_sound(output, job.key):
                members |= {
                    file.relative_to(directory).as_posix(): file for file in files_in(output)
                }
    members["manifest.json"] = members.pop(f"{paths.RESULTS}/manifest.json")
    total = sum(file.stat().st_size for file in members.values())
    if total > limits.ARCHIVE_BYTES or len(members) >= limits.ARCHIVE_FILES:
        raise AuditError(
            f"the archive would hold {total // limits.MB:,} MB in {len(members):,} files, over the "
            f"limit of {limits.ARCHIVE_BYTES // limits.MB:,} MB or {limits.ARCHIVE_FILES:,} files. "
            "Name large models by their hub id, not as folders."
        )
    with (
        store.atomic(archive) as partial,
        zipfile.ZipFile(partial, "w", zipfile.ZIP_DEFLATED, strict_timestamps=False) as zipped,
    ):
        zipped.writestr("study.yaml", yaml.safe_dump(study, sort_keys=False, allow_unicode=True))
        for name, file in members.items():
            zipped.write(file, name)


def _inputs(study: dict[str, Any], base: Path, tables: Tables) -> dict[str, Path]:
    """Points the study at the archive's copies."""
    members = {}
    for container, key in file_places(study):
        file = base / Path(container[key]).expanduser()
        recorded = tables.provenance["settings"]["inputs"][container[key]]
        if not file.is_file() or content_digest(file) != recorded:
            raise AuditError(f"{file} {CHANGED}")
        container[key] = f"inputs/{recorded[:12]}/{file.name}"
        members[container[key]] = file
    return members


def _models(study: dict[str, Any], base: Path, directory: Path, tables: Tables) -> dict[str, Path]:
    """Hub models are pinned by revision; folders go into the archive."""
    members, models = {}, Models(base, FileDigests(directory / paths.DIGESTS))
    recorded = {(model["digest"], model["tokenizer"]) for model in tables.provenance["models"]}
    for spec in (spec for spec in named_models(study) if not spec["revision"]):
        model = models.resolve(ModelSpec(**spec))
        if model.folder is None or (model.identity, model.tokenizer_digest) not in recorded:
            raise AuditError(f"the model {spec['name']} {CHANGED}")
        spec["name"] = f"./models/{model.identity}-{model.tokenizer_digest[:6]}"
        described = [model.folder / name for name in ("config.json", *TOKENIZER_FILES)]
        for file in (*described, *model.folder.glob("*.index.json"), *weight_files(model.folder)):
            if file.is_file():
                members[f"{spec['name'][2:]}/{file.name}"] = file
    return members
