"""The half of a layer that mixes positions, forward and back: attention, gated attention or a gated DeltaNet."""

from torch import Tensor

from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, DeltaNet, Layout
from latentfuse_kernels.backward import GradientOps

Mixer = Attention | DeltaNet


def mix(ops: Ops, x: Tensor, mixer: Mixer, cache: Tensor, layout: Layout) -> Tensor:
    """From the normed input to that of the output projection. `cache` is the layer's KV, or its snapshots."""
    if isinstance(mixer, Attention) and not mixer.gated:
        return ops.attention(ops.qkv(x, mixer, cache, layout), mixer, cache, layout)
    projected = ops.linear(x, mixer.weight)
    if isinstance(mixer, DeltaNet):
        mixed, needed = ops.delta(projected, mixer, cache, layout), cache
    else:
        q = ops.rotate(ops.drop_gates(projected, mixer), mixer, cache, layout)
        mixed = needed = ops.apply_gates(ops.attention(q, mixer, cache, layout), projected, mixer)
    if isinstance(ops, GradientOps):
        ops.kept += needed, projected
    return mixed


def back_mix(
    ops: GradientOps, gradient: Tensor, mixer: Mixer, kept: list[Tensor], layout: Layout, longest: int
) -> Tensor:
    """The gradient at the mixer's projection, from that at what `mix` gave. It pops what that has kept."""
    if isinstance(mixer, DeltaNet):
        return ops.back_delta(gradient, kept.pop(), mixer, kept.pop(), layout)
    if not mixer.gated:
        at_qkv = ops.back_attention(gradient, kept.pop(), kept.pop(), kept.pop(), mixer, layout, longest)
        return ops.back_rotate(at_qkv, kept.pop() if mixer.q_norm else None, mixer, layout)
    both, gated = kept.pop(), kept.pop()
    at_mixed = ops.apply_gates(gradient, both, mixer)
    at_qkv = ops.back_attention(at_mixed, kept.pop(), kept.pop(), kept.pop(), mixer, layout, longest)
    at_qkv = ops.back_rotate(at_qkv, ops.drop_gates(both, mixer) if mixer.q_norm else None, mixer, layout)
    return ops.back_gates(at_qkv, gradient, gated, both, mixer)
