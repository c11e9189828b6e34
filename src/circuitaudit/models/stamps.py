"""Marks a model's files when the study is read, so that a job can refuse any that change."""

from pathlib import Path

from circuitaudit.digest import content_digest
from circuitaudit.errors import AuditError
from circuitaudit.models.auto_tokenizer import TOKENIZER_FILES
from circuitaudit.models.folder import ADAPTER_CONFIG, weight_files, weight_formats

Stamps = dict[str, str]  # by path; empty for a file that is not there
CONFIGS = ("config.json", ADAPTER_CONFIG)


def take_stamps(folder: Path, is_local: bool) -> Stamps:
    """The hub's cache gains files as they are downloaded, so there only those present count."""
    files = [folder / name for name in (*CONFIGS, *TOKENIZER_FILES)]
    if not is_local:
        return {str(file): _stamp(file) for file in files if file.is_file()}
    for name in weight_formats(folder):
        files += [folder / name, folder / f"{name}.index.json"]
    return {str(file): _stamp(file) for file in (*files, *weight_files(folder))}


def check_stamps(stamps: Stamps) -> None:
    for path, stamp in stamps.items():
        if _stamp(Path(path)) != stamp:
            raise AuditError(f"{path} changed during the run. Run the same command again.")


def _stamp(file: Path) -> str:
    if not file.is_file():
        return ""
    if file.name in CONFIGS:
        return content_digest(file)
    status = file.stat()
    return f"{status.st_size} {status.st_mtime_ns}"
