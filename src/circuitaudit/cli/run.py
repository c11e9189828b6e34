"""circuitaudit run"""

import sys
from argparse import Namespace
from pathlib import Path

from circuitaudit.cli.studies import chosen_study
from circuitaudit.errors import AuditError
from circuitaudit.locations import PROFILES
from circuitaudit.pipeline import paths
from circuitaudit.pipeline.launch import BAD_INPUT, launch
from circuitaudit.pipeline.plan import Plan

STUDY_SUFFIXES = (".yaml", ".yml", ".json")
TAKE_A_FILE = ("--configfile", "--configfiles", "--profile", "--workflow-profile")
# With these Snakemake runs no job, and its own output is the answer.
INSPECTING = (
    "-n --dry-run --dryrun --dag --rulegraph --filegraph --lint --report --summary -S --unlock "
    "--list-rules --list -l --conda-create-envs-only"
)


def main(options: Namespace) -> int:
    file, flags = _split_off_study(options.flags)
    has_configfile = any(flag.startswith("--configfile") for flag in flags)
    study = file if has_configfile else chosen_study(file, options, options.tasks)
    overrides = {"only": options.metric} if options.metric else {}
    if options.cores:
        flags += ["--cores", options.cores]
    inspecting = any(flag.partition("=")[0] in INSPECTING.split() for flag in flags)
    if study is None and not has_configfile and not inspecting:
        print("Running the built-in study. `circuitaudit init` writes your own.", file=sys.stderr)
    status, problems = launch(study, options.directory, flags, overrides=overrides)
    if status != BAD_INPUT and not inspecting:
        _print_if_current(options.directory)
    if problems:
        print(f"Error: {AuditError(*problems)}", file=sys.stderr)
    return status


def _split_off_study(arguments: list[str]) -> tuple[Path | None, list[str]]:
    """The study comes first, or is a YAML file that is no flag's value."""
    flags, study = [], None
    for previous, argument in zip([None, *arguments], arguments, strict=False):
        is_file = argument.endswith(STUDY_SUFFIXES) and "=" not in argument
        may_be_study = study is None and not argument.startswith("-")
        if may_be_study and (previous is None or (is_file and previous not in TAKE_A_FILE)):
            study = Path(argument)
        elif previous == "--profile" and argument == "slurm" and not Path(argument).exists():
            flags.append(str(PROFILES / argument))
        else:
            flags.append(argument)
    return study, flags


def _print_if_current(directory: Path) -> None:
    """Never the tables of an earlier study, which a run that stopped short may have left."""
    from circuitaudit.report.terminal import print_results

    if current := Plan.current_results(directory):
        print_results(current)
        print(f"Results are in {directory / paths.RESULTS}", file=sys.stderr)
