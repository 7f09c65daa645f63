"""What the decoder needs to know from a transformers config, and which configs it refuses."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from latentfuse_kernels.arguments import Activation

FAMILIES = ("llama", "mistral", "qwen2", "qwen3", "gemma3", "gemma3_text")
# Kinds whose frequencies change with the sequence's length would invalidate cached keys.
ROPE_KINDS = ("default", "linear", "llama3", "yarn")
ACTIVATIONS: dict[str, Activation] = {"silu": "silu", "gelu_pytorch_tanh": "gelu_tanh"}
UNSUPPORTED_FEATURES = (
    "attention_bias",
    "mlp_bias",
    "attn_logit_softcapping",
    "final_logit_softcapping",
    "use_bidirectional_attention",
)


@dataclass(frozen=True)
class LayerSpec:
    window: int | None
    rotation: Tensor  # as in `Attention.rotation`; layers of one kind share it


@dataclass(frozen=True)
class Spec:
    hidden: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context_length: int
    eps: float
    activation: Activation
    attention_scale: float
    gemma: bool  # scaled embeddings, norms that scale by 1 + w, and a norm on each branch's output
    layers: tuple[LayerSpec, ...]

    @property
    def kv_values(self) -> int:
        """The numbers in one position's keys and values."""
        return len(self.layers) * 2 * self.kv_heads * self.head_dim


def read_spec(full_config: Any, device: torch.device) -> Spec:
    if full_config.model_type not in FAMILIES:
        raise ValueError(f"architecture {full_config.model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    config = full_config.get_text_config()
    require_unquantised(full_config)
    for feature in UNSUPPORTED_FEATURES:
        if getattr(config, feature, None):
            raise ValueError(f"{config.model_type} with {feature}={getattr(config, feature)} is not supported")
    gemma = config.model_type == "gemma3_text"
    activation = config.hidden_activation if gemma else config.hidden_act
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is not supported; use one of {', '.join(ACTIVATIONS)}")

    head_dim = getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads
    uniform_kind = "sliding_attention" if config.model_type == "mistral" else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform_kind] * config.num_hidden_layers
    ropes = {kind: config.rope_parameters[kind] for kind in kinds} if gemma else {None: config.rope_parameters}
    context_length = max(_context_length(config, rope) for rope in ropes.values())
    rotations = {kind: _rotation(config, kind, rope, head_dim, context_length, device) for kind, rope in ropes.items()}
    return Spec(
        hidden=config.hidden_size,
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim,
        vocabulary=config.vocab_size,
        context_length=context_length,
        eps=config.rms_norm_eps,
        activation=ACTIVATIONS[activation],
        attention_scale=(config.query_pre_attn_scalar if gemma else head_dim) ** -0.5,
        gemma=gemma,
        layers=tuple(
            LayerSpec(
                config.sliding_window if kind == "sliding_attention" else None, rotations[kind if gemma else None]
            )
            for kind in kinds
        ),
    )


def require_unquantised(config: Any) -> None:
    for holder in (config, config.get_text_config()):
        if quantisation := getattr(holder, "quantization_config", None):
            method = dict(quantisation).get("quant_method", "unnamed")
            raise ValueError(f"quantised checkpoints ({method}) are not supported; use bf16, fp16 or fp32 weights")


def _context_length(config: Any, rope: dict[str, Any]) -> int:
    """Linear and YaRN scaling are often switched on without raising max_position_embeddings. Gemma's has been."""
    stretched = rope["rope_type"] in ("linear", "yarn") and config.model_type != "gemma3_text"
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return max(config.max_position_embeddings, int(original * (rope.get("factor") or 1)) if stretched else 0)


def _rotation(
    config: Any, kind: str | None, rope: dict[str, Any], head_dim: int, length: int, device: torch.device
) -> Tensor:
    if rope["rope_type"] not in ROPE_KINDS:
        raise ValueError(f"rope scaling {rope['rope_type']!r} is not supported; use one of {', '.join(ROPE_KINDS)}")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise ValueError(f"partial_rotary_factor={rope['partial_rotary_factor']} is not supported")
    if rope["rope_type"] == "default":
        frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, head_dim, 2).float() / head_dim), 1.0
    else:
        frequencies, scale = ROPE_INIT_FUNCTIONS[rope["rope_type"]](config, layer_type=kind)
    angles = torch.arange(length, device=device).float()[:, None] * frequencies.to(device)
    return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale
