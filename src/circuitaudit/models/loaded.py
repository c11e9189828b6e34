"""Saves a model that a notebook has loaded, as a folder named by its content."""

import copy
import tempfile
from pathlib import Path
from typing import Any

import torch
import transformers
import xxhash
from torch import Tensor

from circuitaudit.digest import content_digest, digest
from circuitaudit.errors import AuditError
from circuitaudit.models.shape import read_shape
from circuitaudit.storage import store

BRIDGED = "._original_component"  # what TransformerLens adds to the path of a module that it wraps
PROBE_TOKENS = 6
# In log-probability, between the loaded model and the saved one, which may be on two devices.
TOLERANCE, NARROW_TOLERANCE = 0.05, 1.0


def save_loaded_model(loaded: Any, tokenizer: Any, parent: Path) -> Path:
    """`loaded` is of transformers, TransformerLens or nnsight. It is left as it was."""
    model = _inner_model(loaded)
    tokenizer = tokenizer if tokenizer is not None else getattr(loaded, "tokenizer", None)
    if not hasattr(tokenizer, "save_pretrained"):
        raise AuditError("this model carries no tokenizer. Pass one as `tokenizer`.")
    plain = _plain_copy(model)
    folder = parent / _content_key(plain, tokenizer)
    if not store.is_sound(folder, folder.name):
        with store.sealed(folder, folder.name) as partial:
            plain.save_pretrained(partial)
            tokenizer.save_pretrained(partial)
    _check_same_output(model, folder)
    return folder


def _inner_model(loaded: Any) -> Any:
    if getattr(loaded, "compatibility_mode", False):
        raise AuditError(
            "this TransformerLens model is in compatibility mode, which folds and centres its "
            "weights, and so changes what an ablation removes. Pass the model's name instead."
        )
    if getattr(loaded, "peft_config", None):
        raise AuditError(
            "this model has a PEFT adapter. Pass `model.merge_and_unload()`, or the folder that "
            "`save_pretrained` writes for the adapter."
        )
    candidates = (loaded, getattr(loaded, "original_model", None), getattr(loaded, "_module", None))
    for model in candidates:
        if isinstance(model, transformers.PreTrainedModel) and model.can_generate():
            read_shape(model.config.to_dict())  # refuses what cannot be audited
            return model
    raise AuditError(
        f"a {type(loaded).__name__} is not a causal language model of transformers, "
        "TransformerLens or nnsight. Pass one, or a model's name or folder."
    )


def _plain_copy(model: Any) -> Any:
    """A model of the same class that shares its tensors, without any library's wrappers."""
    # Not the model's own `state_dict`, which TransformerLens rewrites.
    named = [*model.named_parameters(remove_duplicate=False), *model.named_buffers()]
    tensors = {name.replace(BRIDGED, ""): tensor for name, tensor in named}
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config))
    names = list(plain.state_dict())
    if absent := [name for name in names if name not in tensors or tensors[name].is_meta]:
        raise AuditError(
            f"this model does not hold its weight {absent[0]} in memory. Pass its name or folder "
            "instead, or load it whole (in nnsight, with `dispatch=True`)."
        )
    plain.load_state_dict({name: tensors[name].detach() for name in names}, assign=True)
    return plain


def _content_key(model: Any, tokenizer: Any) -> str:
    config = model.config.to_diff_dict()
    for key in ("architectures", "dtype", "transformers_version"):  # saving fills these in
        config.pop(key, None)
    weights = {name: _hashed(tensor) for name, tensor in model.state_dict().items()}
    with tempfile.TemporaryDirectory() as folder:
        tokenizer.save_pretrained(folder)
        return digest(config, weights, content_digest(Path(folder)))


def _hashed(tensor: Tensor) -> str:
    raw = tensor.cpu().contiguous().flatten().view(torch.uint8)
    return f"{tensor.dtype} {xxhash.xxh3_128_hexdigest(raw.numpy().data)}"


@torch.no_grad()
def _check_same_output(model: Any, folder: Path) -> None:
    saved = transformers.AutoModelForCausalLM.from_pretrained(
        folder, attn_implementation="eager", trust_remote_code=False
    )
    tokens = torch.arange(1, 1 + PROBE_TOKENS)[None]
    training = [module for module in model.modules() if module.training]
    try:
        for module in training:
            module.training = False
        live = model(tokens.to(model.device)).logits.float().cpu()
    finally:
        for module in training:
            module.training = True
    difference = (live.log_softmax(-1) - saved(tokens).logits.float().log_softmax(-1)).abs().max()
    if difference > (TOLERANCE if model.dtype == torch.float32 else NARROW_TOLERANCE):
        raise AuditError(
            "this model's output is not what its weights alone give, so the audit would be of "
            "another model. Remove its hooks, and any change made through a library's wrapper."
        )
