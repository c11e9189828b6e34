"""Loads a model with transformers, for the backends that hook it."""

from pathlib import Path
from typing import Any

import torch
import transformers

from circuitaudit.errors import AuditError


def load_pretrained(folder: Path, device: str, dtype: torch.dtype) -> Any:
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
    return model
