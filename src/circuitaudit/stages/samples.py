"""The files that hold one model's measurements on one set of prompts."""

from circuitaudit.analysis.sample import Sample
from circuitaudit.stages.stage import File, Record


class SampleFiles(Record):
    prompts: File
    baseline: list[File]
    runs: dict[str, list[File]]  # score tables, by method
    restore: list[File] = []
    keeps_correct: bool = False

    def read(self, draws: int = 0) -> Sample:
        """With the first `draws` random circuits."""
        baseline = [*self.baseline, *self.restore]
        return Sample.read(self.prompts, baseline, self.runs, draws, self.keeps_correct)
