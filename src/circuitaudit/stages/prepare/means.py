"""Reduces the activation shards to one method's means."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from circuitaudit.engine.intervention import Side
from circuitaudit.jobs.files import stored_prompts
from circuitaudit.jobs.setup import ModelSetup, Units
from circuitaudit.jobs.stage import File, Job, Stage
from circuitaudit.tasks.prompts import Prompt

if TYPE_CHECKING:
    from circuitaudit.engine.backend import Index, SiteTensors
    from circuitaudit.engine.cache import Stored


class Means(Stage):
    outputs = {"means": "activations/means/{method}/{key}.safetensors"}
    worker = "model"  # it has torch imported

    prompts: File
    activations: list[File]
    shards: list[tuple[int, int]]  # the rows of each file
    other_set: list[tuple[int, int, File]] = []  # the shards of the set that the task is against
    method: str
    dictionaries: Units = Units()  # whose features and errors are averaged too
    model: ModelSetup  # loaded only for replies, and for shards whose values were not kept

    def run(self, job: Job) -> None:
        from safetensors.torch import save_file

        from circuitaudit.engine.edits.means import Slots, compute_means
        from circuitaudit.engine.edits.replacements import averaged_features
        from circuitaudit.jobs.resident import RESIDENT

        prompts = stored_prompts(self.prompts)

        def shard(
            rows: Sequence[Prompt], path: str, side: Side
        ) -> tuple[Sequence[Prompt], "Stored"]:
            return rows, RESIDENT.recorded(self.model, rows, path, side)

        averaged = Slots(prompts, self.method).side
        shards = (
            shard(prompts.rows[start:stop], path, averaged)
            for (start, stop), path in zip(self.shards, self.activations, strict=True)
        )
        codes = averaged_features(self.dictionaries.coders("cpu").values())
        others = prompts.other_set.rows
        other_set = (
            shard(others[start:stop], path, "prompt") for start, stop, path in self.other_set
        )
        replies = self._read_in_replies()
        means = compute_means(prompts, self.method, shards, codes, replies, other_set)
        with job.writing("means") as partial:
            save_file(means, partial)

    def _read_in_replies(self) -> Iterator[tuple["SiteTensors", "Index"]]:
        from circuitaudit.engine.edits.means import Slots
        from circuitaudit.engine.teacher_forcing import read_in_replies
        from circuitaudit.jobs.resident import RESIDENT

        if not stored_prompts(self.prompts).generation:
            return
        slots = Slots(stored_prompts(self.prompts), self.method)
        if slots.is_global:  # a reply's tokens take the mean of the prompts'
            return
        for rows, path in zip(self.shards, self.activations, strict=True):
            yield from read_in_replies(
                RESIDENT.runner(self.model, self.prompts, rows, path), slots.side
            )
