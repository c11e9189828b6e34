"""Caches the value of every part on one shard of prompts, and scores the intact model."""

from circuitaudit.engine.intervention import Side, intact
from circuitaudit.stages.measuring import ModelStage, score_table, scores_of, stored_prompts
from circuitaudit.stages.stage import Job

BASELINES = {"intact": intact(), "counterfactual": intact("counterfactual")}


class Activations(ModelStage):
    outputs = {
        "activations": "activations/shards/{key}.safetensors",
        "scores": "measurements/baseline/{key}.parquet",
    }

    rows: tuple[int, int]

    def passes(self) -> float:
        return 3

    def run(self, job: Job) -> None:
        from safetensors.torch import save_file

        from circuitaudit.engine import cache
        from circuitaudit.engine.runner import Runner
        from circuitaudit.engine.weights import fingerprint, read_weights
        from circuitaudit.stages.resident import RESIDENT

        RESIDENT.drop_runner()
        backend = RESIDENT.backend(self.model)
        prompts = stored_prompts(self.prompts)
        rows = prompts.rows[slice(*self.rows)]
        sides: list[Side] = ["prompt"] if prompts.is_corpus else ["prompt", "counterfactual"]
        tensors = cache.record(backend, rows, sides, self.model.batch_tokens)
        runner = Runner(backend, prompts, rows, tensors, batch_tokens=self.model.batch_tokens)
        scores = {} if prompts.is_corpus else scores_of(runner, BASELINES)
        with job.writing("activations") as partial:
            save_file(tensors, partial)
        del runner, tensors
        is_first = self.rows[0] == 0
        weights = fingerprint(read_weights(self.model.checked_folder())) if is_first else ""
        job.write_tables(scores=score_table(scores, range(*self.rows)).assign(weights=weights))
