"""Checks each dictionary on the task's prompts. A wrong site or centring fails in no other way."""

from collections.abc import Iterator

import pandas as pd

from circuitaudit.stages.circuit import stored_circuit
from circuitaudit.stages.measuring import ModelStage, stored_prompts
from circuitaudit.stages.stage import File, Job
from circuitaudit.stages.units import Units

POOR_FIT = 0.5  # of the variance unexplained; past it, other sites and scales are tried too
Row = tuple[str, str, float, int]


class DictionaryFit(ModelStage):
    outputs = {"fit": "measurements/dictionary_fit/{key}.parquet"}

    circuit: File
    units: Units

    def passes(self) -> float:
        return 2

    def run(self, job: Job) -> None:
        job.write_tables(
            fit=pd.DataFrame(self._rows(), columns=["quantity", "scope", "value", "n"])
        )

    def _rows(self) -> Iterator[Row]:
        from circuitaudit.engine.coders import Dictionary
        from circuitaudit.engine.fit import Fit, measure_fits, other_centring, other_settings
        from circuitaudit.stages.resident import RESIDENT

        backend = RESIDENT.backend(self.model)
        rows = stored_prompts(self.prompts).rows
        features = [node for node in stored_circuit(self.circuit).nodes if node.kind == "feature"]
        fits = {
            name: Fit(coder, [node for node in features if node.basis == name])
            for name, coder in self.units.coders(backend.device).items()
            if isinstance(coder, Dictionary)
        }
        tried = {
            f"{name} with {setting}": Fit(other)
            for name, fit in fits.items()
            for setting, other in other_centring(fit.dictionary).items()
        }
        measure_fits(backend, rows, [*fits.values(), *tried.values()], self.model.batch_tokens)
        further = {
            f"{name} with {setting}": Fit(other)
            for name, fit in fits.items()
            if fit.unexplained_variance > POOR_FIT
            for setting, other in other_settings(fit, backend.shape).items()
        }
        if further:
            measure_fits(backend, rows, list(further.values()), self.model.batch_tokens)

        for name, fit in fits.items():
            yield "unexplained_variance", f"dictionary:{name}", fit.unexplained_variance, fit.tokens
            yield "active_features", f"dictionary:{name}", fit.active_features, fit.tokens
            for node, share, tokens in fit.firing_shares():
                yield "firing_share", f"node:{node}", share, tokens
        for setting, fit in (tried | further).items():
            yield "unexplained_variance", f"setting:{setting}", fit.unexplained_variance, fit.tokens
