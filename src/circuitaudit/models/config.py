"""Finds the text decoder's settings in a config.json, and reads its dimensions."""

from dataclasses import dataclass
from typing import Any, NamedTuple

from circuitaudit.errors import AuditError

ENCODER_TYPES = (
    "bert", "roberta", "xlm-roberta", "distilbert", "albert", "electra", "mpnet", "modernbert",
    "deberta", "deberta-v2", "clip", "siglip",
)  # fmt: skip
# The ends of the names of classes whose weights predict no next token.
OTHER_HEADS = ("ForMaskedLM", "Classification", "ForQuestionAnswering", "ForMultipleChoice")
DEQUANTISED = {"mxfp4": "Mxfp4Config", "fp8": "FineGrainedFP8Config"}  # by transformers' class
WRAPPED_TYPES = {"llava": "llama", "mistral3": "mistral"}  # where `text_config` names none
_LLAMA = {"hidden_act": "silu", "rms_norm_eps": 1e-6, "tie_word_embeddings": False}
# LLaVA's published configs leave these to the class.
_LLAMA_7B = {
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
}
_QWEN = _LLAMA | {
    "num_key_value_heads": 32,
    "max_position_embeddings": 32768,
    "use_sliding_window": False,
    "sliding_window": 4096,
    "max_window_layers": 28,
}
_GEMMA = {
    "hidden_size": 2304,
    "intermediate_size": 9216,
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "num_key_value_heads": 4,
    "head_dim": 256,
    "hidden_activation": "gelu_pytorch_tanh",
    "rms_norm_eps": 1e-6,
    "tie_word_embeddings": True,
    "query_pre_attn_scalar": 256,
    "sliding_window": 4096,
}
# What each family's class in transformers assumes. Gemma 3's published configs rely on it.
DEFAULTS: dict[str, dict[str, Any]] = {
    "gpt2": {
        "activation_function": "gelu_new",
        "layer_norm_epsilon": 1e-5,
        "scale_attn_weights": True,
        "tie_word_embeddings": True,
    },
    "gpt_neox": {"hidden_act": "gelu", "layer_norm_eps": 1e-5, "tie_word_embeddings": False},
    "llama": _LLAMA,
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
    "mistral": _LLAMA
    | {"num_key_value_heads": 8, "sliding_window": 4096, "max_position_embeddings": 131072},
    "olmo2": _LLAMA | {"rms_norm_eps": 1e-5},
    "olmo3": _LLAMA | {"rms_norm_eps": 1e-5, "sliding_window": 4096},
    "phi3": _LLAMA
    | {
        "rms_norm_eps": 1e-5,
        "max_position_embeddings": 4096,
        "original_max_position_embeddings": 4096,
    },
    "gemma2": _GEMMA
    | {
        "vocab_size": 256000,
        "max_position_embeddings": 8192,
        "attn_logit_softcapping": 50.0,
        "final_logit_softcapping": 30.0,
    },
    "gemma3_text": _GEMMA | {"vocab_size": 262208, "max_position_embeddings": 131072},
}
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


def decoder_config(config: dict[str, Any]) -> dict[str, Any]:
    """The settings of the model, or of the text decoder inside a multimodal wrapper."""
    _refuse_other_models(config)
    if isinstance(config.get("text_config"), dict):
        config = _unwrapped(config)
    return DEFAULTS.get(str(config.get("model_type")), {}) | config


def _unwrapped(wrapper: dict[str, Any]) -> dict[str, Any]:
    kind = str(wrapper.get("model_type"))
    text = {"model_type": WRAPPED_TYPES.get(kind, f"{kind}_text")} | wrapper["text_config"]
    if text["model_type"] == "llama":
        text = _LLAMA_7B | text
    if kind in WRAPPED_TYPES and wrapper.get("tie_word_embeddings", kind == "mistral3"):
        text["tie_word_embeddings"] = True
    if kind == "gemma3":
        # The wrapper owns the unembedding: it decides the tying, and caps no logits.
        text["tie_word_embeddings"] = wrapper.get("tie_word_embeddings", True)
        text["final_logit_softcapping"] = None
    return text


def _refuse_other_models(config: dict[str, Any]) -> None:
    kind = str(config.get("model_type"))
    classes = [str(name) for name in config.get("architectures") or []]
    has_other_head = any(name.endswith(OTHER_HEADS) for name in classes)
    text = config.get("text_config") or config
    looks_ahead = text.get("use_bidirectional_attention") in (True, "all")
    looks_ahead = looks_ahead or text.get("is_causal") is False
    if config.get("is_encoder_decoder") or kind in ENCODER_TYPES or has_other_head or looks_ahead:
        raise AuditError(
            f"this is not a causal language model (type {', '.join([kind, *classes])}). It "
            "predicts no next token: name a decoder-only model, such as openai-community/gpt2."
        )
    if quantisation(config) not in ("", *DEQUANTISED):
        raise AuditError(
            "its weights are quantised (`quantization_config` in config.json), and only MXFP4 and "
            "FP8 can be dequantised. Name the model that it was made from."
        )


def quantisation(config: dict[str, Any]) -> str:
    """Its method, or nothing."""
    settings = config.get("quantization_config")
    return str(settings.get("quant_method", "unnamed")) if settings else ""


class Place(NamedTuple):
    kind: str  # of site
    module: str  # its path inside the block
    side: str  # input or output, or how else the value is got there
    width: int


@dataclass(frozen=True)
class SurveyedBlock:
    """One layer, as a survey of the model's modules found it. Any has a stream."""

    path: str
    places: tuple[Place, ...] = ()
    attention: str = ""  # this and the next are modules' names
    mlp: str = ""
    is_mixer: bool = False  # it has linear attention, Mamba or the like, which is one node
    experts: int = 0
    factor: float = 1.0  # on the outputs of attention and the MLP, as they are added
    weights: tuple[tuple[str, int], ...] = ()  # by kind of site, where widths do not give them

    def place(self, kind: str) -> Place | None:
        return next((place for place in self.places if place.kind == kind), None)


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
    heads_per_key: int = 1  # only for counting memory
    # These are from a survey, which only a model that our own forward pass lacks has.
    blocks: tuple[SurveyedBlock, ...] = ()
    parameters: int = 0
    has_cache: bool = True  # one that replies can use

    def has(self, kind: str, layer: int) -> bool:
        """Whether there is such a site. A mixer's value is at `heads`."""
        if kind == "stream" or not self.blocks:
            return kind not in ("experts", "beside")
        return layer < self.layers and self.blocks[layer].place(kind) is not None

    def width_at(self, kind: str, layer: int) -> int:
        if layer < len(self.blocks) and (place := self.blocks[layer].place(kind)):
            return place.width
        widths = {"heads": self.heads * self.head_width, "neurons": self.mlp_width}
        return widths.get(kind, self.width)

    def weights_at(self, kind: str, layer: int) -> int:
        """Of a layer's `heads`, `mlp` or `experts`."""
        if not self.has(kind, layer):
            return 0
        counted = dict(self.blocks[layer].weights) if self.blocks else {}
        if kind == "heads":
            return counted.get(kind, 4 * self.width * self.width_at(kind, layer))
        matrices = 3 if self.gated else 2
        return counted.get(kind, matrices * self.width * self.width_at("neurons", layer))

    @property
    def is_regular(self) -> bool:
        """Whether each block adds to the stream what its heads and its MLP give, and no more."""
        return all(
            block.place("pattern") and block.place("mlp") and not block.place("beside")
            for block in self.blocks
        )

    def is_mixer(self, layer: int) -> bool:
        return layer < len(self.blocks) and self.blocks[layer].is_mixer

    def experts(self, layer: int) -> int:
        return self.blocks[layer].experts if layer < len(self.blocks) else 0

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
        heads_per_key=max(1, heads // size("num_key_value_heads", default=heads)),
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
