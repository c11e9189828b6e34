"""The dimensions of a decoder-only transformer, read from its config.json."""

from dataclasses import dataclass
from typing import Any

from circuitaudit.errors import AuditError
from circuitaudit.models.config import decoder_config

GATED_ACTIVATIONS = ("silu", "swish")
GATED_TYPES = ("llama", "qwen", "gemma", "mistral", "olmo", "phi3")
PARALLEL_TYPES = ("gpt_neox", "gptj", "codegen", "phi", "cohere")


@dataclass(frozen=True)
class Shape:
    model_type: str
    layers: int
    heads: int
    width: int
    head_width: int
    mlp_width: int
    vocabulary: int
    context: int
    parallel: bool = False  # attention and MLP read the same residual stream
    gated: bool = False

    @property
    def head_weights(self) -> int:
        return 4 * self.width * self.head_width

    @property
    def mlp_weights(self) -> int:
        return (3 if self.gated else 2) * self.width * self.mlp_width

    @property
    def layer_weights(self) -> int:
        """Of all layers together, counting keys and values once for each query head."""
        return self.layers * (self.heads * self.head_weights + self.mlp_weights)

    @property
    def weights(self) -> int:
        return self.layer_weights + 2 * self.vocabulary * self.width

    def __str__(self) -> str:
        blocks = ", parallel blocks" if self.parallel else ""
        return f"{self.layers} layers, {self.heads} heads, width {self.width}{blocks}"


def read_shape(config: dict[str, Any]) -> Shape:
    """Refuses anything but a causal language model."""
    config = decoder_config(config)
    kind = str(config.get("model_type"))

    def size(*keys: str, default: int | None = None) -> int:
        value = next((config[key] for key in keys if config.get(key)), default)
        if not isinstance(value, int):
            raise AuditError(f"its config.json (type {kind}) gives none of {', '.join(keys)}.")
        return value

    width = size("hidden_size", "n_embd", "d_model", "n_embed")
    heads = size("num_attention_heads", "n_head", "num_heads", "n_heads", "attention_heads")
    context = size("max_position_embeddings", "n_positions", "n_ctx", "max_seq_len", default=2048)
    activation = config.get("hidden_act")
    return Shape(
        model_type=kind,
        layers=size("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
        heads=heads,
        width=width,
        # DeepSeek's values are of another width than its queries and keys.
        head_width=size("v_head_dim", "head_dim", default=width // heads),
        mlp_width=size("intermediate_size", "n_inner", "ffn_dim", default=4 * width),
        vocabulary=size("vocab_size"),
        context=_short_context(config) or context,
        parallel=bool(config.get("use_parallel_residual", kind in PARALLEL_TYPES)),
        gated=kind.startswith(GATED_TYPES) or activation in GATED_ACTIVATIONS,
    )


def _short_context(config: dict[str, Any]) -> int | None:
    """Past this length LongRoPE turns every position differently, so padding would count."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "long_factor" not in rope:
        return None
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key)
