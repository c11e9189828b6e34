"""The files that hold one model's measurements on one set of prompts."""

from circuitaudit.stages.stage import File, Record


class SampleFiles(Record):
    prompts: File
    baseline: list[File]
    runs: dict[str, list[File]]  # score tables, by method
