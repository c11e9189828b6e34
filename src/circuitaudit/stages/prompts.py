"""Writes one split of a task, or a corpus, in a model's tokens."""

from pathlib import Path

from circuitaudit.errors import AuditError
from circuitaudit.job import Job
from circuitaudit.models.shape import Shape
from circuitaudit.models.tokenizer import Tokenizer
from circuitaudit.models.toy import toy_tokenizer
from circuitaudit.storage.parquet import write_outputs
from circuitaudit.tasks.load import load_corpus, load_task
from circuitaudit.tasks.stored import to_table


def run(job: Job) -> None:
    source, shape = job.local["source"], Shape(**job.local["shape"])
    folder = job.local["tokenizer"]
    tokenizer = Tokenizer.load(Path(folder)) if folder else Tokenizer(toy_tokenizer(), bos=None)
    if "corpus" in source:
        prompts = load_corpus(Path(source["corpus"]), tokenizer, shape)
    else:
        task = load_task(source["task"], tokenizer, shape)
        prompts = (
            task.test[source["counterfactual"]] if source["counterfactual"] else task.discovery
        )
    if prompts.digest() != job.settings["content"]:
        raise AuditError("the prompts were edited during the run. Run the same command again.")
    write_outputs(job, prompts=to_table(prompts, tokenizer))
