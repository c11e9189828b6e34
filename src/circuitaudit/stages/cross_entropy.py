"""The cross-entropy of each predicted token, intact and with the circuit knocked out."""

from collections.abc import Sequence

import numpy as np
import pandas as pd

from circuitaudit.circuits.parts import Circuit
from circuitaudit.engine.intervention import intact, knockout
from circuitaudit.engine.readers import CrossEntropy
from circuitaudit.engine.runner import Runner
from circuitaudit.job import Job
from circuitaudit.stages.measuring import job_circuit, job_runner
from circuitaudit.storage.parquet import write_outputs


def measure(runner: Runner, circuit: Circuit, method: str, ids: Sequence[int]) -> pd.DataFrame:
    circuit = circuit.everywhere if runner.prompts.is_corpus else circuit
    losses = runner.measure([intact(), knockout(circuit, method)], CrossEntropy)
    full, ablated = (np.where(np.isfinite(loss), loss, np.nan) for loss in losses)
    places = [
        (prompt_id, position, position >= len(row.tokens))
        for prompt_id, row in zip(ids, runner.rows, strict=True)
        for position in range(1, len(row.tokens) + (len(row.answer[0]) if row.answer else 0))
    ]
    table = pd.DataFrame(places, columns=["prompt_id", "position", "is_answer"])
    return table.assign(ce_full=full, ce_ablated=ablated)


def run(job: Job) -> None:
    with job_runner(job) as runner:
        ids = range(*job.settings["rows"])
        write_outputs(job, tokens=measure(runner, job_circuit(job), job.settings["method"], ids))
