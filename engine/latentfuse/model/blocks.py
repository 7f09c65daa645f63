"""The decoder's weights, block by block, and how a family's named tensors fill them."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Protocol

import torch
from torch import Tensor

from latentfuse.model.cost import Cost
from latentfuse.model.experts import Experts
from latentfuse.model.families import Routing
from latentfuse.model.mixers import Mixer
from latentfuse.model.mlp import Mlp
from latentfuse.model.spec import LayerSpec, Spec
from latentfuse_kernels.arguments import WINDOW, Attention, DeltaNet, DeltaShape, Norm, Router
from latentfuse_kernels.matrix import Matrix

EMBEDDING, HEAD = "embed_tokens.weight", "lm_head.weight"
Store = Callable[[Tensor, int], Matrix]  # as `Ops.store`: a matrix and its count of parts


class Take(Protocol):
    def __call__(self, shapes: dict[str, tuple[int, ...]]) -> Tensor:
        """The named tensors, of these shapes, joined along their first axis, in the engine's dtype and on its device.

        Names are those of transformers' decoder module, such as "layers.0.mlp.up_proj.weight", and HEAD.
        """


@dataclass(frozen=True)
class Layer:
    """A mixer and an MLP. Each reads the residual stream through a norm, and may norm what it adds to it."""

    attention_norm: Norm
    attention: Mixer
    output: Matrix
    attention_output_norm: Norm | None
    mlp_norm: Norm
    mlp: Mlp | Experts
    mlp_output_norm: Norm | None

    @property
    def cost(self) -> Cost:
        return Cost.of_attention(self.attention) + Cost.of_products(self.output) + self.mlp.cost


@dataclass(frozen=True)
class Weights:
    embedding: Matrix
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Matrix
    dtype: torch.dtype  # of the inputs, the KV and a GPU's activations

    @property
    def attentions(self) -> list[Attention]:
        """The mixers that keep KV."""
        return [it.attention for it in self.layers if isinstance(it.attention, Attention)]

    @property
    def step_bytes(self) -> int:
        """The size of the matrices that a step of one row reads."""
        layers = (it.attention.weight.nbytes + it.output.nbytes + it.mlp.token_bytes for it in self.layers)
        return sum(layers) + self.head.nbytes

    @cached_property
    def costs(self) -> list[Cost]:
        """For each index, that of the layers from it on."""
        costs = [layer.cost for layer in self.layers]
        return [Cost.total(costs[first:]) for first in range(len(costs) + 1)]


def row_major(data: Tensor, parts: int) -> Matrix:
    """The `Store` for memory that transformers may read too."""
    return Matrix(data)


def build_weights(spec: Spec, take: Take, tied: bool, store: Store = row_major) -> Weights:
    """`tied` says that the head is the embedding."""
    family, hidden = spec.family, spec.hidden
    # These two come first, while there is room to hold such a large matrix in two forms.
    table = store(take({EMBEDDING: (spec.vocabulary, hidden)}), 1)
    head = table if tied else store(take({HEAD: (spec.vocabulary, hidden)}), 1)
    no_weight = torch.zeros(hidden, dtype=table.dtype, device=table.device)

    def norm(name: str, size: int = hidden) -> Norm:
        return Norm(take({f"{name}.weight": (size,)}), spec.eps, family.norm_offset)

    def layer(prefix: str, layer_spec: LayerSpec) -> Layer:
        def joined(names: tuple[str, ...], rows: tuple[int, ...], *columns: int, kind: str = "weight") -> Tensor:
            rows = rows if len(names) > 1 else (sum(rows),)  # the family stores them joined already
            return take({f"{prefix}{name}.{kind}": (size, *columns) for name, size in zip(names, rows, strict=True)})

        def input_norm(name: str | None) -> Norm:
            return norm(prefix + name) if name else Norm(no_weight, None, 1.0)

        def output_norm(name: str | None) -> Norm | None:
            scaling = None if spec.branch_scale == 1 else Norm(no_weight, None, spec.branch_scale)
            return norm(prefix + name) if name else scaling

        def qk_norm(name: str, whole: int) -> Norm | None:
            size = whole if family.norms_whole_projection else spec.head_dim
            return norm(f"{prefix}self_attn.{name}", size) if family.qk_norms else None

        def mlp(inner: int) -> Mlp:
            gate_up = store(joined(family.gate_up, (inner, inner), hidden), 2)
            return Mlp(gate_up, store(joined(("mlp.down_proj",), (hidden,), inner), 1), spec.activation)

        def experts(routing: Routing) -> Experts:
            count, inner = routing.experts, routing.intermediate
            # The router is small, and a rounding there would change which experts run.
            router = Router(Matrix(joined(("mlp.gate",), (count,), hidden)), routing.chosen, routing.normalise)
            name = f"{prefix}mlp.experts"
            gate_up = store(take({f"{name}.gate_up_proj": (count, 2 * inner, hidden)}).flatten(0, 1), 2 * count)
            down = store(take({f"{name}.down_proj": (count, hidden, inner)}).flatten(0, 1), count)
            shared = shared_expert(routing.shared) if routing.shared else None
            return Experts(router, gate_up, down, spec.activation, shared)

        def shared_expert(inner: int) -> Experts:
            router = Router(Matrix(joined(("mlp.shared_expert_gate",), (1,), hidden)), 1, False, abstains=True)
            gate_up = joined(("mlp.shared_expert.gate_proj", "mlp.shared_expert.up_proj"), (inner, inner), hidden)
            down = joined(("mlp.shared_expert.down_proj",), (hidden,), inner)
            return Experts(router, store(gate_up, 2), store(down, 1), spec.activation)

        def delta_net(shape: DeltaShape) -> tuple[Mixer, Matrix]:
            heads, values = shape.heads, shape.heads * shape.value_dim
            names = tuple(f"linear_attn.in_proj_{part}" for part in ("qkv", "z", "b", "a"))
            return DeltaNet(
                weight=store(joined(names, (shape.channels, values, heads, heads), hidden), 1),
                convolution=joined(("linear_attn.conv1d",), (shape.channels,), 1, WINDOW + 1)[:, 0],
                log_rates=joined(("linear_attn",), (heads,), kind="A_log"),
                step_bias=joined(("linear_attn",), (heads,), kind="dt_bias"),
                norm=Norm(joined(("linear_attn.norm",), (shape.value_dim,)), spec.eps),
                shape=shape,
            ), store(joined(("linear_attn.out_proj",), (hidden,), values), 1)

        def attention() -> tuple[Mixer, Matrix]:
            queries, keys = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
            return Attention(
                weight=store(joined(family.qkv, (queries * (1 + family.gated_attention), keys, keys), hidden), 1),
                bias=joined(family.qkv, (queries, keys, keys), kind="bias") if family.qkv_bias else None,
                q_norm=qk_norm("q_norm", queries),
                k_norm=qk_norm("k_norm", keys),
                rotation=layer_spec.rotation,
                heads=spec.heads,
                kv_heads=spec.kv_heads,
                head_dim=spec.head_dim,
                scale=spec.attention_scale,
                window=layer_spec.window,
                dtype=table.dtype,
                gated=family.gated_attention,
            ), store(joined(("self_attn.o_proj",), (hidden,), queries), 1)

        mixer, output = delta_net(layer_spec.delta_net) if layer_spec.delta_net else attention()
        return Layer(
            attention_norm=input_norm(family.attention_norm),
            attention=mixer,
            output=output,
            attention_output_norm=output_norm(family.attention_output_norm),
            mlp_norm=input_norm(family.mlp_norm),
            mlp=experts(layer_spec.routing) if layer_spec.routing else mlp(spec.intermediate),
            mlp_output_norm=output_norm(family.mlp_output_norm),
        )

    return Weights(
        embedding=replace(table, scale=float(torch.tensor(spec.embedding_scale).to(table.dtype))),  # as transformers
        layers=tuple(layer(f"layers.{index}.", it) for index, it in enumerate(spec.layers)),
        final_norm=norm("norm"),
        head=replace(head, scale=spec.logit_scale),
        dtype=table.dtype,
    )
