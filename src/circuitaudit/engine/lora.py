"""Merges a LoRA adapter into its base model's weights, one weight at a time."""

import re
from collections import defaultdict
from collections.abc import Iterable
from pathlib import Path

from torch import Tensor

from circuitaudit.engine.tensor_files import Loader, tensor_loaders
from circuitaudit.errors import AuditError
from circuitaudit.models.adapter import MERGE_IT, read_adapter

# A module, and which of its tensors this is. `weight` and `bias` take the place of the base's.
SAVED_NAME = re.compile(
    r"(?:base_model\.model\.)?(.+?)(?:\.base_layer)?"
    r"\.(?:(lora_(?:embedding_)?[AB]|lora_magnitude_vector)(?:\.weight)?|(weight|bias))"
)
# What differs between a weight's name in a file, in a loaded model and in a multimodal wrapper.
PREFIXES = re.compile(r"^((model|transformer|gpt_neox|language_model)\.)+")
VISION = re.compile(r"\b(vision_tower|multi_modal_projector)\.")  # which no text reaches
UNEMBEDDING = "lm_head.weight"
FACTORS = ({"A", "B"}, {"A", "B", "magnitude_vector"}, {"embedding_A", "embedding_B"})


def plain_name(name: str) -> str:
    return PREFIXES.sub("", name).replace("embed_out.", "lm_head.")


class Lora:
    def __init__(self, folder: Path, model_type: str) -> None:
        self._folder = folder
        self._settings = read_adapter(folder)
        self._is_gpt2 = model_type == "gpt2"
        self._modules: dict[str, str] = {}  # as PEFT names them, by the weight's plain name
        self._factors = defaultdict[str, dict[str, Loader]](dict)
        self._replacements: dict[str, Loader] = {}
        for saved, loader in tensor_loaders(folder).items():
            if VISION.search(saved):
                continue
            if not (found := SAVED_NAME.fullmatch(saved)):
                raise self._misfit(f"its tensor {saved} is of an unknown kind")
            module, factor, parameter = found.groups()
            name = plain_name(f"{module}.{parameter or 'weight'}")
            self._modules[name] = module
            if factor:
                self._factors[name][factor.removeprefix("lora_")] = loader
            else:
                self._replacements[name] = loader
        if not self._modules:
            raise self._misfit("it changes no weight of the text decoder")

    def changes(self, name: str) -> bool:
        return plain_name(name) in self._modules

    def check_fits(self, names: Iterable[str]) -> None:
        if absent := set(self._modules) - set(map(plain_name, names)):
            raise self._misfit(f"the base model has no weight {min(absent)}")

    def merged(self, name: str, base: Tensor) -> Tensor:
        """In float32."""
        name = plain_name(name)
        weight = self._replacements[name]() if name in self._replacements else base
        if weight.shape != base.shape:
            raise self._misfit(f"its {name} is {list(weight.shape)}, not {list(base.shape)}")
        weight = weight.to(base.device).float()
        if name not in self._factors:
            return weight
        factors = {key: load().to(weight) for key, load in self._factors[name].items()}
        if set(factors) not in FACTORS:
            raise self._misfit(f"it has {', '.join(sorted(factors))} for {name}")
        # Embeddings and GPT-2's layers are stored as [in, out].
        is_transposed = "embedding_A" in factors or (self._is_gpt2 and name != UNEMBEDDING)
        merged = self._with_factors(name, weight.T if is_transposed else weight, factors)
        return merged.T if is_transposed else merged

    def _with_factors(self, name: str, weight: Tensor, factors: dict[str, Tensor]) -> Tensor:
        prefix = "embedding_" if "embedding_A" in factors else ""
        down, up = factors[f"{prefix}A"], factors[f"{prefix}B"]
        if (len(up), down.shape[-1]) != weight.shape:
            raise self._misfit(f"its change to {name} has another shape than that weight")
        merged = weight.addmm(up, down, alpha=self._settings.scale(self._modules[name], len(down)))
        if "magnitude_vector" in factors:  # DoRA
            merged *= (factors["magnitude_vector"].flatten() / merged.norm(dim=1))[:, None]
        return merged

    def _misfit(self, reason: str) -> AuditError:
        return AuditError(
            f"the adapter in {self._folder} does not fit its base model: {reason}. Name the model "
            f"that it was trained on as `base`. Or: {MERGE_IT}"
        )
