"""What every output of a run must say before its numbers, if the run is not a full audit."""

from circuitaudit.storage.tables import Tables

QUICK = "Quick run: fewer prompts and draws than the study asks for. Do not report these numbers."
ON_DISCOVERY = "Scored on discovery rows: the test rows were not used. Do not report these numbers."


def run_labels(tables: Tables) -> list[str]:
    """Results with any label cannot be packed."""
    applies = {QUICK: tables.is_quick, ON_DISCOVERY: tables.scored_on == "discovery"}
    return [label for label in applies if applies[label]]
