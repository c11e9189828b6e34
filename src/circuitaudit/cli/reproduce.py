"""circuitaudit reproduce"""

from argparse import Namespace

from circuitaudit.artifact.compare import TOLERANCE, compare
from circuitaudit.artifact.unpack import contained_environment, unpack
from circuitaudit.errors import AuditError
from circuitaudit.pipeline.launch import launch
from circuitaudit.pipeline.paths import RESULTS
from circuitaudit.report.cells import Grid
from circuitaudit.report.terminal import new_console, plain, table
from circuitaudit.storage.parquet import write_table
from circuitaudit.storage.tables import Tables

COMPARED = ("estimates", "scorecard")
SHOWN = 40


def main(options: Namespace) -> int:
    """The exit status is 1 if a verdict or an estimate differs."""
    directory = options.directory.absolute()
    artifact = unpack(options.archive, directory)
    packed = Tables.read(artifact / RESULTS, COMPARED)
    environment = contained_environment(directory, packed.study)
    status, problems = launch(
        artifact / "study.yaml", directory, ["--cores", options.cores], environment
    )
    if status:
        raise AuditError(*problems or [f"the rerun ended with status {status}."])
    rerun = Tables.read(directory / RESULTS, COMPARED)
    estimates, verdicts = compare(packed, rerun)
    report = directory / "differences.parquet"
    write_table(report, estimates, rerun.provenance["digest"], rerun.provenance)

    console, differing = new_console(), estimates[~estimates["agrees"]]
    largest = estimates.groupby(["claim", "quantity"], sort=False)["difference"].agg(
        ["size", "max"]
    )
    rows = [
        [c, q, str(count), f"{most:.1e}"] for c, q, count, most in largest.reset_index().to_numpy()
    ]
    console.print(table(Grid(["Claim", "Quantity", "Estimates", "Largest difference"], rows)))
    for found in (differing.drop(columns="agrees"), verdicts):
        if not found.empty:
            cells = [list(map(str, row)) for row in found.head(SHOWN).to_numpy()]
            console.print(table(Grid(list(found.columns), cells)))
    for package, version in packed.provenance["packages"].items():
        if (ours := rerun.provenance["packages"].get(package)) != version:
            console.print(plain(f"{package} was {version}, and is {ours} here."))
    console.print(
        plain(
            f"{len(verdicts)} of {len(packed['scorecard'])} verdicts differ, and {len(differing)} "
            f"of {len(estimates):,} estimates differ by more than {TOLERANCE:g}. Each difference "
            f"is in {report}."
        ),
        soft_wrap=True,
    )
    return int(not (differing.empty and verdicts.empty))
