"""Loads a model's folder through transformers: whole, split, dequantised or with an adapter."""

import logging
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
import transformers

from circuitaudit.engine.model.weights import Lora
from circuitaudit.errors import AuditError
from circuitaudit.models.config import DEQUANTISED, quantisation


def auto_class(config: Any) -> Any:
    is_causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return getattr(transformers, f"AutoModelFor{'CausalLM' if is_causal else 'ImageTextToText'}")


def load_pretrained(
    folder: Path,
    adapter: Path | None,
    device: str,
    dtype: torch.dtype,
    split_gb: Mapping[str, float] | None = None,
) -> Any:
    """With `split_gb`, accelerate fills those devices. Other weights stay in their files."""
    transformers.logging.disable_progress_bar()
    try:
        config = transformers.AutoConfig.from_pretrained(folder, trust_remote_code=False)
        options: dict[str, Any] = {}
        if split_gb:
            room = {
                name if name == "cpu" else torch.device(name).index: int(gigabytes * 1024**3)
                for name, gigabytes in split_gb.items()
            }
            options |= {"device_map": "sequential", "max_memory": room}
        if method := quantisation(config.to_dict()):
            settings = getattr(transformers, DEQUANTISED[method])
            options["quantization_config"] = settings(dequantize=True)
        model, loading = auto_class(config).from_pretrained(
            folder,
            dtype=dtype,
            attn_implementation="eager",
            trust_remote_code=False,
            output_loading_info=True,
            **options,
        )
    except (OSError, ValueError, RuntimeError) as error:
        raise AuditError(f"transformers cannot load {folder}: {error}") from None
    if missing := loading["missing_keys"]:
        raise AuditError(f"the weights in {folder} lack {min(missing)}, which would be random.")
    for weight in model.parameters() if method else ():  # MXFP4 gives bfloat16 whatever is asked
        weight.data = weight.data.to(torch.promote_types(weight.dtype, dtype))
    if split_gb:
        places = getattr(model, "hf_device_map", {"": model.device}).values()
        names = [f"cuda:{place}" if isinstance(place, int) else str(place) for place in places]
        logging.getLogger("circuitaudit").info(
            f"accelerate placed the model's weights on: {', '.join(dict.fromkeys(names))}."
        )
    model = (model if split_gb else model.to(device)).eval().requires_grad_(False)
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
