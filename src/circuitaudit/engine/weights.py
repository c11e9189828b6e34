"""A model's weights under their own names, with its adapter merged in."""

import re
from collections.abc import Mapping
from functools import partial
from pathlib import Path

import xxhash
from torch import Tensor

from circuitaudit.digest import digest
from circuitaudit.engine.lora import UNEMBEDDING, Lora, plain_name
from circuitaudit.engine.tensor_files import LazyTensors, Loader, tensor_loaders
from circuitaudit.models.folder import read_json

# Masks and frequencies that older checkpoints store beside the weights.
BUFFERS = re.compile(r"\.(attn|attention)\.(bias|masked_bias)$|\.inv_freq$")
WRAPPED = re.compile(r"^(language_model\.model|model\.language_model)\.")
EMBEDDING = re.compile(
    r"\b(wte|embed_in|embed_tokens|tokens_embed|(word|tok)_embeddings?)\.weight$"
)
HASHED_AT_A_TIME = 1 << 22  # numbers


def read_weights(folder: Path, adapter: Path | None = None) -> Mapping[str, Tensor]:
    """Each tensor is read when it is looked up."""
    stored = tensor_loaders(folder)
    loaders = _of_text_decoder({n: load for n, load in stored.items() if not BUFFERS.search(n)})
    if adapter:
        lora = Lora(adapter, read_json(folder / "config.json").get("model_type", ""))
        loaders = _adapted(loaders, lora)
    return LazyTensors(loaders)


def _of_text_decoder(loaders: dict[str, Loader]) -> dict[str, Loader]:
    """Takes a multimodal wrapper's decoder out, under the names that it would have alone."""
    if not any(WRAPPED.match(name) for name in loaders):
        return loaders
    decoder = {}
    for name, loader in loaders.items():
        if WRAPPED.match(name):
            decoder[WRAPPED.sub("model.", name)] = loader
        elif name.endswith(UNEMBEDDING):
            decoder[UNEMBEDDING] = loader
    return decoder


def _adapted(loaders: dict[str, Loader], lora: Lora) -> dict[str, Loader]:
    def merged(name: str, load: Loader) -> Tensor:
        return lora.merged(name, load())

    embedding = next(filter(EMBEDDING.search, loaders), None)
    is_tied = UNEMBEDDING not in map(plain_name, loaders)
    # An adapter changes one of two tied matrices, and leaves the other as it was.
    if embedding and is_tied and (lora.changes(embedding) or lora.changes(UNEMBEDDING)):
        loaders = loaders | {UNEMBEDDING: loaders[embedding]}
    lora.check_fits(loaders)
    return {n: partial(merged, n, load) if lora.changes(n) else load for n, load in loaders.items()}


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """The same for the same weights, whatever their files, names, tying and dtype."""
    return digest(sorted(set(map(_hashed, tensors.values()))))


def _hashed(tensor: Tensor) -> str:
    hasher = xxhash.xxh3_128()
    for numbers in tensor.flatten().split(HASHED_AT_A_TIME):
        hasher.update(numbers.float().numpy().data)
    return hasher.hexdigest()
