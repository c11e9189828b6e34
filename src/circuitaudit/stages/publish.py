"""Joins the claims' tables into the top-level ones."""

from collections.abc import Mapping
from pathlib import Path

import pandas as pd

from circuitaudit.analysis.estimates import Estimates
from circuitaudit.criteria.dissociation import dissociations
from circuitaudit.job import Job
from circuitaudit.report.markdown import scorecard_markdown
from circuitaudit.storage import store
from circuitaudit.storage.parquet import FORMAT_VERSION, read_cached, write_table
from circuitaudit.storage.schema import columns, frame
from circuitaudit.storage.tables import Tables


def run(job: Job) -> None:
    """`local["failed"]`, if present, has the claims that are left out and why."""
    failed = job.local.get("failed", {})
    claims = {name: own for name, own in job.inputs["claims"].items() if name not in failed}
    frames = {name: joined(name, claims) for name in next(iter(claims.values()))}
    if "claims" in frames:
        frames["dissociation"] = _dissociation(frames)
    verified = frames.get("claims", frame("claims").assign(claim=""))
    provenance = job.provenance() | {
        "failed": failed,
        "verified_within": verified.set_index("claim")["verified_within"].dropna().to_dict(),
    }
    for name, table in frames.items():
        write_table(Path(job.outputs[name]), table, job.key, provenance)
    if "markdown" in job.outputs:
        manifest = {"format_version": FORMAT_VERSION} | provenance
        store.write_json(Path(job.outputs["manifest"]), manifest, job.key)
        with store.sealed(Path(job.outputs["markdown"]), job.key) as partial:
            partial.write_text(scorecard_markdown(Tables(frames, provenance)), encoding="utf-8")


def joined(table: str, claims: Mapping[str, Mapping[str, list[str]]]) -> pd.DataFrame:
    parts = [read_cached(own[table]).assign(claim=name) for name, own in claims.items()]
    return pd.concat(parts, ignore_index=True)[["claim", *columns(table)]].astype({"claim": "str"})


def _dissociation(frames: Mapping[str, pd.DataFrame]) -> pd.DataFrame:
    estimates = {str(name): Estimates(own) for name, own in frames["estimates"].groupby("claim")}
    rows = list(dissociations(frames["claims"], frames["controls"], estimates))
    table = frame("dissociation", [row[1:] for row in rows])
    table.insert(0, "claim", pd.Series([row[0] for row in rows], dtype="str"))
    return table
