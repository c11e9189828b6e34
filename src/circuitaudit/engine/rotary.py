"""The frequencies of rotary position embeddings."""

from types import SimpleNamespace

import torch
from torch import Tensor

from circuitaudit.models.architecture import Rope
from circuitaudit.models.shape import Shape


def rotary_frequencies(rope: Rope | None, shape: Shape) -> tuple[Tensor, float]:
    """The angle per position of each rotated pair, and the factor on its cosine and sine.

    Some scalings change with the length of the text, but none within `shape.context`.
    """
    if rope is None:
        return torch.zeros(0), 1.0
    if rope["rope_type"] == "default":
        rotated = int(shape.head_width * rope["partial_rotary_factor"])
        return 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
    # Imported here, since it takes a second and most models need no scaling.
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config = SimpleNamespace(
        rope_parameters=rope,
        head_dim=shape.head_width,
        hidden_size=shape.width,
        num_attention_heads=shape.heads,
        max_position_embeddings=rope["max_position_embeddings"],
        standardize_rope_params=lambda: None,
    )
    return ROPE_INIT_FUNCTIONS[rope["rope_type"]](config)
