"""The model families that the incremental and nnsight backends know, by their module names."""

from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Layout:
    base: str  # the rest are inside it
    embedding: str
    blocks: str
    final_norm: str
    attention_norm: str | None  # this and the rest are inside a block
    qkv: tuple[str, ...]  # one fused projection, or three
    attention_out: str
    mlp_norm: str | None
    mlp_in: tuple[str, ...]  # the gate comes first
    mlp_out: str
    position_embedding: str | None = None  # rotary where there is none
    rms_norm: bool = False
    qkv_by_head: bool = False  # fused as q0 k0 v0 q1 k1 v1 ...
    transposed: bool = False  # weights are [in, out]
    attention_post_norm: str | None = None  # on the output projection's result, bias included
    mlp_post_norm: str | None = None
    qk_norms: tuple[str, str] | None = None  # on queries and keys, before they are rotated
    qk_norms_by_head: bool = True  # or else over all heads together
    qk_norms_heads_first: bool = False  # the library gives them [B, heads, T, head width]
    fused_gate: bool = False  # `mlp_in` is one projection, whose first half is the gate
    gain_offset: float = 0.0  # added to the stored gain of every norm
    scaled_embedding: bool = False  # by the square root of the width

    @property
    def attention(self) -> str:
        return self.attention_out.split(".")[0]

    @property
    def norms(self) -> list[str]:
        """All those of a block."""
        attention = [self.attention_norm, *(self.qk_norms or ()), self.attention_post_norm]
        return [name for name in (*attention, self.mlp_norm, self.mlp_post_norm) if name]


LLAMA = Layout(
    base="model",
    embedding="embed_tokens",
    blocks="layers",
    final_norm="norm",
    attention_norm="input_layernorm",
    qkv=("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"),
    attention_out="self_attn.o_proj",
    mlp_norm="post_attention_layernorm",
    mlp_in=("mlp.gate_proj", "mlp.up_proj"),
    mlp_out="mlp.down_proj",
    rms_norm=True,
)
QK_NORMS = ("self_attn.q_norm", "self_attn.k_norm")
POST_NORMED = replace(
    LLAMA,
    attention_post_norm="post_attention_layernorm",
    mlp_post_norm="post_feedforward_layernorm",
)
GEMMA2 = replace(
    POST_NORMED, mlp_norm="pre_feedforward_layernorm", gain_offset=1.0, scaled_embedding=True
)

LAYOUTS = {
    "gpt2": Layout(
        base="transformer",
        embedding="wte",
        position_embedding="wpe",
        blocks="h",
        final_norm="ln_f",
        attention_norm="ln_1",
        qkv=("attn.c_attn",),
        attention_out="attn.c_proj",
        mlp_norm="ln_2",
        mlp_in=("mlp.c_fc",),
        mlp_out="mlp.c_proj",
        transposed=True,
    ),
    "gpt_neox": Layout(
        base="gpt_neox",
        embedding="embed_in",
        blocks="layers",
        final_norm="final_layer_norm",
        attention_norm="input_layernorm",
        qkv=("attention.query_key_value",),
        attention_out="attention.dense",
        mlp_norm="post_attention_layernorm",
        mlp_in=("mlp.dense_h_to_4h",),
        mlp_out="mlp.dense_4h_to_h",
        qkv_by_head=True,
    ),
    "llama": LLAMA,
    "qwen2": LLAMA,
    "qwen3": replace(LLAMA, qk_norms=QK_NORMS),
    "mistral": LLAMA,
    "phi3": replace(
        LLAMA, qkv=("self_attn.qkv_proj",), mlp_in=("mlp.gate_up_proj",), fused_gate=True
    ),
    "olmo2": replace(
        POST_NORMED, attention_norm=None, mlp_norm=None, qk_norms=QK_NORMS, qk_norms_by_head=False
    ),
    "gemma2": GEMMA2,
    "gemma3_text": replace(GEMMA2, qk_norms=QK_NORMS, qk_norms_heads_first=True),
}
