"""Where the files of the workflow are, in an installed package or in a checkout."""

from pathlib import Path

from circuitaudit.errors import AuditError

_PACKAGE = Path(__file__).parent
WORKFLOW = _PACKAGE / "_workflow" if (_PACKAGE / "_workflow").is_dir() else _PACKAGE.parents[1]
SNAKEFILE = WORKFLOW / "Snakefile"
JOB_SCRIPT = WORKFLOW / "scripts" / "job.py"
DEFAULT_STUDY = WORKFLOW / "config" / "config.yaml"
EXAMPLE = WORKFLOW / "config" / "example"
PROFILES = WORKFLOW / "profiles"


def results_folder(directory: Path) -> Path:
    for folder in (directory / "results", directory):
        if (folder / "scorecard.parquet").is_file():
            return folder
    raise AuditError(f"{directory.absolute()} holds no results. Run a study there first.")
