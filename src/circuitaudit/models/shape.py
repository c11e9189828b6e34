"""The dimensions of a decoder-only transformer, read from its config.json."""

from dataclasses import dataclass
from typing import Any

from circuitaudit.errors import AuditError
from circuitaudit.models.config import decoder_config

GATED_ACTIVATIONS = ("silu", "swish")
GATED_TYPES = ("llama", "qwen", "gemma", "mistral", "olmo", "phi3")
PARALLEL_TYPES = ("gpt_neox", "gptj", "codegen", "phi", "cohere", "cohere2", "falcon")
ANY_MLP_WIDTH_KEY = ("intermediate_size", "n_inner", "ffn_dim")
# These families read no `intermediate_size`, though a tool may have left one in the config.
MLP_WIDTH_KEYS: dict[str, tuple[str, ...]] = {
    **dict.fromkeys(("gpt2", "gptj", "codegen", "gpt_bigcode"), ("n_inner",)),
    **dict.fromkeys(("opt", "xglm"), ("ffn_dim",)),
    **dict.fromkeys(("bloom", "mpt"), ()),
    "falcon": ("ffn_hidden_size",),
}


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
    # DeepSeek's values are of another width than its queries and keys.
    head_width_keys = () if kind == "gpt2" else ("v_head_dim", "head_dim")
    activation = config.get("hidden_act")
    return Shape(
        model_type=kind,
        layers=size("num_hidden_layers", "n_layer", "num_layers", "n_layers"),
        heads=heads,
        width=width,
        head_width=size(*head_width_keys, default=width // heads),
        mlp_width=size(*MLP_WIDTH_KEYS.get(kind, ANY_MLP_WIDTH_KEY), default=4 * width),
        vocabulary=size("vocab_size"),
        context=_short_context(config) or context,
        parallel=_is_parallel(config),
        gated=kind.startswith(GATED_TYPES) or activation in GATED_ACTIVATIONS,
    )


def _is_parallel(config: dict[str, Any]) -> bool:
    key = "parallel_attn" if config.get("model_type") == "falcon" else "use_parallel_residual"
    return bool(config.get(key, config.get("model_type") in PARALLEL_TYPES))


def _short_context(config: dict[str, Any]) -> int | None:
    """Past this length LongRoPE turns every position differently, so padding would count."""
    rope = config.get("rope_scaling") or config.get("rope_parameters") or {}
    if "long_factor" not in rope:
        return None
    key = "original_max_position_embeddings"
    return config.get(key) or rope.get(key)
