"""Measures what random neurons, features and directions are matched on, over all scored prompts."""

from collections.abc import Iterator
from typing import TYPE_CHECKING

from circuitaudit.jobs.files import stored_circuit, stored_means
from circuitaudit.jobs.measuring import OverAllShards
from circuitaudit.jobs.stage import File, Job

if TYPE_CHECKING:
    from circuitaudit.engine.runner import Runner


class Spread(OverAllShards):
    outputs = {"spread": "measurements/spread/{method}/{key}.safetensors"}

    method: str
    means: File | None
    donor_seed: int

    def run(self, job: Job) -> None:
        from safetensors.torch import save_file

        from circuitaudit.engine.spread import measure_spread

        spread = measure_spread(self._runners, stored_circuit(self.circuit), self.method)
        with job.writing("spread") as partial:
            save_file({key: tensor.cpu().contiguous() for key, tensor in spread.items()}, partial)

    def _runners(self) -> Iterator["Runner"]:
        from circuitaudit.jobs.resident import RESIDENT

        for rows, activations in zip(self.shards, self.activations, strict=True):
            yield RESIDENT.runner(self.model, self.prompts, rows, activations).using(
                means=stored_means(self.method, self.means),
                seed=self.donor_seed,
                coders=self.units.coders(RESIDENT.backend(self.model).device),
            )
