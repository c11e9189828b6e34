"""Writes the neurons and the direction that study.yaml audits, with transformers alone.

They are found on sentences about animals. The task `sva` that tests them is about people.
"""

from itertools import permutations
from pathlib import Path

import numpy as np
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

MODEL = "distilbert/distilgpt2"
NOUNS = ["dog", "cat", "bird", "horse", "cow", "lion"]
NEURONS = 50
BLOCK = 4  # the direction is in this block's output
HERE = Path(__file__).parent

tokenizer = AutoTokenizer.from_pretrained(MODEL)
model = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)


def run(ending: str) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
    """At the last token: the neurons, their gradients for "are" over "is", and the stream."""
    texts = [
        f"{tokenizer.bos_token}The {subject}{ending} near the {other}{other_ending}"
        for subject, other in permutations(NOUNS, 2)
        for other_ending in ("", "s")
    ]
    neurons: list[torch.Tensor] = []
    hooks = [
        block.mlp.c_proj.register_forward_pre_hook(lambda _, inputs: neurons.append(inputs[0]))
        for block in model.transformer.h
    ]
    tokens = tokenizer(texts, return_tensors="pt")
    output = model(**tokens, output_hidden_states=True, logits_to_keep=1)
    for hook in hooks:
        hook.remove()
    plural, singular = tokenizer.encode(" are is")
    score = output.logits[:, -1, plural] - output.logits[:, -1, singular]
    gradients = torch.autograd.grad(score.sum(), neurons)
    stream = output.hidden_states[BLOCK + 1][:, -1]
    return (
        torch.stack(neurons)[:, :, -1].detach(),
        torch.stack(gradients)[:, :, -1],
        stream.detach(),
    )


plural_neurons, gradients, plural_stream = run("s")
singular_neurons, _, singular_stream = run("")

effects = ((plural_neurons - singular_neurons) * gradients).mean(1)  # [layers, neurons]
best = sorted(
    divmod(at, effects.shape[1]) for at in effects.flatten().topk(NEURONS).indices.tolist()
)
(HERE / "neurons.txt").write_text("".join(f"m{layer}.n{unit}@end\n" for layer, unit in best))
np.save(HERE / "number.npy", (plural_stream - singular_stream).mean(0).numpy())
