"""Loads a model with transformers, for the backends that hook it."""

from pathlib import Path
from typing import Any

import torch
import transformers

from circuitaudit.engine.lora import Lora
from circuitaudit.errors import AuditError


def load_pretrained(folder: Path, adapter: Path | None, device: str, dtype: torch.dtype) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        model, loading = transformers.AutoModelForCausalLM.from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise AuditError(f"transformers cannot load {folder}: {error}") from None
    if missing := loading["missing_keys"]:
        raise AuditError(f"the weights in {folder} lack {min(missing)}, which would be random.")
    model = model.to(device).eval().requires_grad_(False)
    if adapter:
        _merge_into(model, Lora(adapter, model.config.model_type))
    return model


def _merge_into(model: Any, lora: Lora) -> None:
    names = [name for name, _ in model.named_parameters(remove_duplicate=False)]
    lora.check_fits(names)
    for name in filter(lora.changes, names):
        module, _, attribute = name.rpartition(".")
        weight = model.get_parameter(name)
        # A new parameter, so that a matrix that was tied to this one stays as it was.
        merged = torch.nn.Parameter(lora.merged(name, weight).to(weight), requires_grad=False)
        setattr(model.get_submodule(module), attribute, merged)
