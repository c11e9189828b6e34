"""Trains the toy induction model, and saves its checkpoints as ordinary model folders."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
import transformers
from torch import Tensor

from circuitaudit.models import toy


def train(seed: int, folder: Path) -> None:
    """Writes `folder/step{N}` for each checkpoint. On one machine, a seed repeats byte for byte."""
    with _repeatable(seed):
        config = transformers.AutoConfig.for_model(**toy.CONFIG)
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        optimiser = torch.optim.Adam(model.parameters(), toy.LEARNING_RATE, fused=True)
        for step in range(toy.STEPS + 1):
            if step > 0:
                tokens = _sequences()
                loss = model(tokens, labels=tokens, use_cache=False).loss
                optimiser.zero_grad()
                (loss + toy.HEAD_PENALTY * _head_norms(model).sum()).backward()
                optimiser.step()
            if step in toy.CHECKPOINTS:
                _save(model, folder / f"step{step}")


@contextmanager
def _repeatable(seed: int) -> Iterator[None]:
    """One thread, since the order of a parallel sum depends on how many there are."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed)
            yield
    finally:
        torch.set_num_threads(threads)


def _sequences() -> Tensor:
    """Each walks round its own cycle of distinct tokens, at times jumping to any place in it."""
    size = toy.BATCH, toy.CONTEXT
    cycles = torch.rand(toy.BATCH, toy.WORDS).argsort(dim=1)
    periods = torch.randint(toy.PERIODS.start, toy.PERIODS.stop, (toy.BATCH, 1))
    jumps = (torch.rand(size) * periods).long()
    moves = torch.where(torch.rand(size) < toy.JUMP_CHANCE, jumps, 1)
    return cycles.gather(1, moves.cumsum(dim=1) % periods)


def _head_norms(model: torch.nn.Module) -> Tensor:
    """The groups of the lasso: each head's value and output weights together."""
    heads, width = toy.CONFIG["num_attention_heads"], toy.CONFIG["hidden_size"]
    groups = []
    for layer in range(toy.CONFIG["num_hidden_layers"]):
        attention = f"gpt_neox.layers.{layer}.attention"
        values = model.get_parameter(f"{attention}.query_key_value.weight").view(heads, 3, -1)[:, 2]
        outputs = model.get_parameter(f"{attention}.dense.weight").view(width, heads, -1)
        groups.append(torch.cat([values, outputs.transpose(0, 1).flatten(1)], dim=1))
    return torch.cat(groups).norm(dim=1)


def _save(model: transformers.PreTrainedModel, folder: Path) -> None:
    model.save_pretrained(folder)
    transformers.PreTrainedTokenizerFast(
        tokenizer_object=toy.toy_tokenizer(), unk_token=toy.UNKNOWN, eos_token=toy.UNKNOWN
    ).save_pretrained(folder)
