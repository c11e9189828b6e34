"""Reads a model folder's tensors without running any code from it."""

import re
from collections.abc import Mapping
from pathlib import Path

import torch
import xxhash
from safetensors.torch import load_file
from torch import Tensor

from circuitaudit.digest import digest
from circuitaudit.errors import AuditError
from circuitaudit.models.folder import weight_files

# Masks and frequencies that older checkpoints store beside the weights.
BUFFERS = re.compile(r"\.(attn|attention)\.(bias|masked_bias)$|\.inv_freq$")
WRAPPED = re.compile(r"^(language_model\.model|model\.language_model)\.")


def read_weights(folder: Path) -> dict[str, Tensor]:
    if not (files := weight_files(folder)):
        raise AuditError(f"{folder} has no weights. Download or save the model again.")
    tensors: dict[str, Tensor] = {}
    for file in files:
        try:
            if file.suffix == ".safetensors":
                tensors |= load_file(file)
            else:
                tensors |= torch.load(file, "cpu", weights_only=True)
        except Exception as error:  # each format has errors of its own
            raise AuditError(
                f"{file} is damaged, or holds more than tensors ({type(error).__name__}). Delete "
                "it, and download or save the model again."
            ) from None
    weights = {name: tensor for name, tensor in tensors.items() if not BUFFERS.search(name)}
    return _of_text_decoder(weights)


def _of_text_decoder(weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """Takes a multimodal wrapper's decoder out, under the names that it would have alone."""
    if not any(WRAPPED.match(name) for name in weights):
        return weights
    decoder = {}
    for name, tensor in weights.items():
        if WRAPPED.match(name):
            decoder[WRAPPED.sub("model.", name)] = tensor
        elif name.endswith("lm_head.weight"):
            decoder["lm_head.weight"] = tensor
    return decoder


def fingerprint(tensors: Mapping[str, Tensor]) -> str:
    """The same for the same weights, whatever their files, names, tying and dtype."""
    arrays = (tensor.float().contiguous().numpy() for tensor in tensors.values())
    return digest(sorted({xxhash.xxh3_128_hexdigest(array.data) for array in arrays}))
