"""What the decoder needs to know from a transformers config, and which configs it refuses."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latentfuse import compat
from latentfuse.model.families import FAMILIES, Family, Routing, head_dim
from latentfuse_kernels.arguments import Activation, DeltaShape

# Not "dynamic", whose frequencies change with every token, and so would leave no cached key valid.
ROPE_KINDS = ("default", "linear", "llama3", "yarn", "longrope")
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
    rope: tuple[str, ...] | None  # which of the model's ropes that is: its layer type or, if it has one rope, ()
    routing: Routing | None
    delta_net: DeltaShape | None = None  # if it has that, and a state, in place of attention and KV


@dataclass(frozen=True)
class Spec:
    family: Family
    hidden: int
    intermediate: int
    heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context_length: int
    # With LongRoPE, a sequence of more positions than this rotates differently, all of it. The rotation then has
    # this many lines for short sequences, followed by those for long ones.
    short_length: int | None
    eps: float
    activation: Activation
    attention_scale: float
    embedding_scale: float
    input_scale: float
    branch_scale: float
    logit_scale: float
    layers: tuple[LayerSpec, ...]

    @property
    def kv_values(self) -> int:
        """The numbers in one position's keys and values."""
        return sum(not layer.delta_net for layer in self.layers) * 2 * self.kv_heads * self.head_dim

    @property
    def state_shape(self) -> tuple[int, ...]:
        """Of one sequence's fp32 states, by layer. Without any, it is (0,)."""
        shapes = [layer.delta_net.state for layer in self.layers if layer.delta_net]
        return (len(shapes), *shapes[0]) if shapes else (0,)

    def state_slots(self, dtype: torch.dtype) -> int:
        """How many positions' KV takes the memory of one sequence's states."""
        return math.ceil(4 * math.prod(self.state_shape) / (self.kv_values * dtype.itemsize))


def read_spec(full_config: Any, device: torch.device) -> Spec:
    if full_config.model_type not in FAMILIES:
        raise ValueError(f"architecture {full_config.model_type!r} is not supported; use one of {', '.join(FAMILIES)}")
    config, family = full_config.get_text_config(), FAMILIES[full_config.model_type]
    require_unquantised(full_config)
    for feature in UNSUPPORTED_FEATURES:
        if getattr(config, feature, None):
            raise ValueError(f"{config.model_type} with {feature}={getattr(config, feature)} is not supported")
    activation = getattr(config, family.activation)
    if activation not in ACTIVATIONS:
        raise ValueError(f"activation {activation!r} is not supported; use one of {', '.join(ACTIVATIONS)}")

    uniform_kind = "sliding_attention" if family.window_in_every_layer else "full_attention"
    kinds = getattr(config, "layer_types", None) or [uniform_kind] * config.num_hidden_layers
    parameters = compat.rope_parameters(config)
    by_kind = kinds[0] in parameters
    ropes = {(kind,): parameters[kind] for kind in kinds} if by_kind else {(): parameters}
    context_length = max(_context_length(config, family, rope) for rope in ropes.values())
    short_length = _short_length(ropes)
    rotations = {key: _rotation(config, key, rope, context_length, short_length, device) for key, rope in ropes.items()}
    unrotated = no_rotation((short_length or 0) + context_length, device)

    def layer(index: int, kind: str) -> LayerSpec:
        rope = None if not family.rotates(config, index) else (kind,) if by_kind else ()
        window = config.sliding_window if kind == "sliding_attention" else None
        routing = family.routing(config, index)
        if routing and not 0 < routing.chosen <= routing.experts:
            raise ValueError(f"num_experts_per_tok={routing.chosen} must be from 1 to the {routing.experts} experts")
        delta_net = family.delta_net(config) if family.delta_net and kind == "linear_attention" else None
        return LayerSpec(window, unrotated if rope is None else rotations[rope], rope, routing, delta_net)

    layers = tuple(layer(*pair) for pair in enumerate(kinds[: config.num_hidden_layers]))
    if all(layer.delta_net for layer in layers):
        raise ValueError(f"{config.model_type} needs at least one layer of the type full_attention")

    return Spec(
        family=family,
        hidden=config.hidden_size,
        intermediate=getattr(config, "intermediate_size", 0),  # a model with experts in every layer may lack it
        heads=config.num_attention_heads,
        kv_heads=config.num_key_value_heads,
        head_dim=head_dim(config),
        vocabulary=config.vocab_size,
        context_length=context_length,
        short_length=short_length,
        eps=config.rms_norm_eps,
        activation=ACTIVATIONS[activation],
        attention_scale=family.attention_scale(config),
        embedding_scale=family.embedding_scale(config),
        input_scale=family.input_scale(config),
        branch_scale=family.branch_scale(config),
        logit_scale=family.logit_scale(config),
        layers=layers,
    )


def no_rotation(length: int, device: torch.device) -> Tensor:
    """A rotation of one pair of elements, by no angle."""
    return torch.tensor([1.0, 0.0], dtype=torch.float32, device=device).repeat(length, 1)


def require_unquantised(config: Any) -> None:
    for holder in (config, config.get_text_config()):
        if quantisation := getattr(holder, "quantization_config", None):
            method = dict(quantisation).get("quant_method", "unnamed")
            raise ValueError(f"quantised checkpoints ({method}) are not supported; use bf16, fp16 or fp32 weights")


def _context_length(config: Any, family: Family, rope: dict[str, Any]) -> int:
    """Linear and YaRN scaling are often switched on without raising max_position_embeddings."""
    stretched = rope["rope_type"] in ("linear", "yarn") and not family.length_is_stretched
    original = rope.get("original_max_position_embeddings") or config.max_position_embeddings
    return max(config.max_position_embeddings, int(original * (rope.get("factor") or 1)) if stretched else 0)


def _short_length(ropes: dict[Any, dict[str, Any]]) -> int | None:
    lengths = (rope["original_max_position_embeddings"] for rope in ropes.values() if rope["rope_type"] == "longrope")
    return next(lengths, None)


def _rotation(
    config: Any, key: tuple[str, ...], rope: dict[str, Any], length: int, short: int | None, device: torch.device
) -> Tensor:
    if rope["rope_type"] not in ROPE_KINDS:
        raise ValueError(f"rope scaling {rope['rope_type']!r} is not supported; use one of {', '.join(ROPE_KINDS)}")
    share = rope.get("partial_rotary_factor", 1)
    if share != 1 and not FAMILIES[config.model_type].partial_rotation:
        raise ValueError(f"{config.model_type} with partial_rotary_factor={share} is not supported")

    def lines(count: int) -> Tensor:
        if rope["rope_type"] == "default":
            rotated = int(head_dim(config) * share)
            frequencies, scale = 1.0 / rope["rope_theta"] ** (torch.arange(0, rotated, 2).float() / rotated), 1.0
        else:
            frequencies, scale = compat.scaled_frequencies(config, rope["rope_type"], count, *key)
        angles = torch.arange(count, device=device).float()[:, None] * frequencies.to(device)
        return torch.cat([angles.cos(), angles.sin()], dim=-1) * scale

    return torch.cat([lines(short), lines(length)]) if short else lines(length)
