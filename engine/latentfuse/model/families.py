"""The model families, each as a row of data: what its weights are called, and where it differs from Llama."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from latentfuse_kernels.arguments import WINDOW, DeltaShape

FromConfig = Callable[[Any], float]


def _one(config: Any) -> float:
    return 1.0


def head_dim(config: Any) -> int:
    return getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads


@dataclass(frozen=True)
class Routing:
    """The experts of a layer, in `mlp.experts`, and how `mlp.gate` chooses among them."""

    experts: int
    intermediate: int  # of each
    chosen: int
    normalise: bool
    shared: int = 0  # the intermediate size of `mlp.shared_expert`, which every token takes


def _qwen3_routing(config: Any, layer: int) -> Routing | None:
    if layer in config.mlp_only_layers or config.num_experts <= 0 or (layer + 1) % config.decoder_sparse_step:
        return None
    return Routing(config.num_experts, config.moe_intermediate_size, config.num_experts_per_tok, config.norm_topk_prob)


def _qwen3_5_routing(config: Any, layer: int) -> Routing:
    sizes = config.num_experts, config.moe_intermediate_size, config.num_experts_per_tok
    return Routing(*sizes, normalise=True, shared=config.shared_expert_intermediate_size)


def _qwen3_5_delta_net(config: Any) -> DeltaShape:
    for name, supported in (("linear_conv_kernel_dim", WINDOW + 1), ("hidden_act", "silu")):
        if (found := getattr(config, name)) != supported:
            raise ValueError(f"{config.model_type} with {name}={found!r} is not supported; it must be {supported!r}")
    heads = config.linear_num_key_heads, config.linear_num_value_heads
    return DeltaShape(*heads, config.linear_key_head_dim, config.linear_value_head_dim)


@dataclass(frozen=True)
class Family:
    """Names are those of a layer's modules in transformers. A norm that a family lacks is None."""

    attention_norm: str | None = "input_layernorm"
    qkv: tuple[str, ...] = ("self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj")
    qkv_bias: bool = False
    qk_norms: bool = False  # `self_attn.q_norm` and `k_norm`
    norms_whole_projection: bool = False  # those two; otherwise each head alone
    gated_attention: bool = False  # `self_attn.q_proj` also has a gate for each of attention's outputs
    delta_net: Callable[[Any], DeltaShape] | None = None  # `linear_attn`, in layers of the type "linear_attention"
    attention_output_norm: str | None = None  # on the branch, before it joins the residual stream
    mlp_norm: str | None = "post_attention_layernorm"
    gate_up: tuple[str, ...] = ("mlp.gate_proj", "mlp.up_proj")
    routing: Callable[[Any, int], Routing | None] = lambda config, layer: None  # None for a layer with a plain MLP
    mlp_output_norm: str | None = None
    norm_offset: float = 0.0  # a norm scales by this plus its weight

    activation: str = "hidden_act"  # the config's name for it
    window_in_every_layer: bool = False  # `sliding_window` applies with no `layer_types`
    rotates: Callable[[Any, int], bool] = lambda config, layer: True
    partial_rotation: bool = False  # it honours `partial_rotary_factor`
    length_is_stretched: bool = False  # `max_position_embeddings` already counts the rope's factor

    attention_scale: FromConfig = lambda config: head_dim(config) ** -0.5
    embedding_scale: FromConfig = _one  # on tokens' embeddings
    input_scale: FromConfig = _one  # on every input, vectors too
    branch_scale: FromConfig = _one  # on each branch, before it joins the residual stream
    logit_scale: FromConfig = _one


_GEMMA3 = Family(
    qk_norms=True,
    attention_output_norm="post_attention_layernorm",
    mlp_norm="pre_feedforward_layernorm",
    mlp_output_norm="post_feedforward_layernorm",
    norm_offset=1.0,
    activation="hidden_activation",
    length_is_stretched=True,
    attention_scale=lambda config: config.query_pre_attn_scalar**-0.5,
    embedding_scale=lambda config: config.hidden_size**0.5,
)
_OLMO = Family(
    attention_norm=None,
    qk_norms=True,
    norms_whole_projection=True,
    attention_output_norm="post_attention_layernorm",
    mlp_norm=None,
    mlp_output_norm="post_feedforward_layernorm",
)
_MISTRAL = Family(window_in_every_layer=True)
_QWEN3_5 = Family(
    qk_norms=True, gated_attention=True, delta_net=_qwen3_5_delta_net, norm_offset=1.0, partial_rotation=True
)

# By the config's `model_type`. Phi-4 has Phi-3's.
FAMILIES = {
    "llama": Family(),
    "mistral": _MISTRAL,
    "qwen2": Family(qkv_bias=True),
    "qwen3": Family(qk_norms=True),
    "qwen3_moe": Family(qk_norms=True, window_in_every_layer=True, routing=_qwen3_routing),
    **dict.fromkeys(("qwen3_5", "qwen3_5_text"), _QWEN3_5),
    **dict.fromkeys(("qwen3_5_moe", "qwen3_5_moe_text"), replace(_QWEN3_5, routing=_qwen3_5_routing)),
    "gemma3": _GEMMA3,
    "gemma3_text": _GEMMA3,
    "smollm3": Family(rotates=lambda config, layer: bool(config.no_rope_layers[layer])),
    "olmo2": _OLMO,
    "olmo3": _OLMO,
    "phi3": replace(_MISTRAL, qkv=("self_attn.qkv_proj",), gate_up=("mlp.gate_up_proj",), partial_rotation=True),
    "granite": Family(
        attention_scale=lambda config: config.attention_multiplier,
        input_scale=lambda config: config.embedding_multiplier,
        branch_scale=lambda config: config.residual_multiplier,
        logit_scale=lambda config: 1 / config.logits_scaling,
    ),
}
