"""The backward ops that work on one row at a time: of the activation, the norms and the rotation."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Activation, Attention, Layout, Norm


@triton.jit
def _activate(
    gradient_ptr: tl.tensor,
    both_ptr: tl.tensor,
    out_ptr: tl.tensor,
    N: tl.constexpr,
    GELU: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    first, columns = tl.program_id(0).to(tl.int64) * N, tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, places = columns < N, 2 * first + columns
    gate, up = tl.load(both_ptr + places, inside, 0.0), tl.load(both_ptr + places + N, inside, 0.0)
    # Both activations are gate * sigmoid(z), where z = gate * (linear + cubic).
    linear, cubic = 1.5957691216057308 if GELU else 1.0, 0.0713548162726009 * gate * gate if GELU else 0.0
    opening = tl.sigmoid(gate * (linear + cubic))
    if gradient_ptr is None:
        tl.store(out_ptr + first + columns, gate * opening * up, inside)
    else:
        gradient = tl.load(gradient_ptr + first + columns, inside, 0.0) * opening
        tl.store(out_ptr + places, gradient * up * (1 + gate * (1 - opening) * (linear + 3 * cubic)), inside)
        tl.store(out_ptr + places + N, gradient * gate, inside)


def activate(gradient: Tensor | None, both: Tensor, activation: Activation, out: Tensor) -> Tensor:
    """With a `gradient`, its backward op."""
    rows, inner = len(both), both.shape[1] // 2
    _activate[rows, triton.cdiv(inner, 512)](gradient, both, out, N=inner, GELU=activation == "gelu_tanh", BLOCK=512)
    return out


@triton.jit
def back_normalised(gradient: tl.tensor, x: tl.tensor, eps: tl.tensor, size: tl.tensor) -> tl.tensor:
    """The gradient at a row `x` of `size` numbers and zeros, from that at the row over its RMS."""
    scale = tl.rsqrt(tl.sum(x * x) / size + eps)
    return (gradient - x * scale * (tl.sum(gradient * x) / size * scale)) * scale


@triton.jit
def _back_norm(
    gradient_ptr: tl.tensor,
    x_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    passing_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    inside, places = tl.arange(0, BLOCK) < H, tl.program_id(0) * H + tl.arange(0, BLOCK)
    weight = offset + tl.load(weight_ptr + tl.arange(0, BLOCK), inside, 0.0).to(tl.float32)
    gradient = tl.load(gradient_ptr + places, inside, 0.0) * weight
    if eps is not None:
        gradient = back_normalised(gradient, tl.load(x_ptr + places, inside, 0.0), eps, H)
    if passing_ptr is not None:
        gradient += tl.load(passing_ptr + places, inside, 0.0)
    tl.store(out_ptr + places, gradient, inside)


def back_norm(gradient: Tensor, x: Tensor, norm: Norm, passing: Tensor | None = None) -> Tensor:
    out, hidden = torch.empty_like(gradient), x.shape[1]
    _back_norm[(len(x),)](gradient, x, norm.weight, passing, out, norm.eps, norm.offset, H=hidden, **_block(hidden))
    return out


@triton.jit(do_not_specialize_on_alignment=["positions_ptr"])
def _back_rotate(
    gradient_ptr: tl.tensor,
    projected_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    out_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    Q: tl.constexpr,
    KV: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A program takes what one norm covers: a head or, with WHOLE, all Q numbers of q, or all KV of k or v."""
    row, part, i = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK)
    first = tl.where(part == 0, 0, Q + (part - 1) * KV) if WHOLE else part * D
    size = tl.where(part == 0, Q, KV) if WHOLE else D
    inside, places = i < size, row * (Q + 2 * KV) + first + i
    gradient = tl.load(gradient_ptr + places, inside, 0.0)
    if first < Q + KV:
        turns, low = inside & (i % D < R), i % D < R // 2
        angles = rotation_ptr + tl.maximum(tl.load(positions_ptr + row), 0) * R + i % D % (R // 2)
        partner = tl.load(gradient_ptr + places + tl.where(low, R // 2, -(R // 2)), turns, 0.0)
        sin = tl.load(angles + R // 2, turns, 0.0)
        gradient = gradient * tl.load(angles, turns, 1.0) + partner * tl.where(low, sin, -sin)
        if projected_ptr is not None:
            weight = tl.load(tl.where(first < Q, q_norm_ptr + i, k_norm_ptr + i), inside, 0.0).to(tl.float32)
            x = tl.load(projected_ptr + places, inside, 0.0)
            gradient = back_normalised(gradient * (offset + weight), x, eps, size)
    tl.store(out_ptr + places, gradient, inside)


def back_rotate(gradient: Tensor, projected: Tensor | None, layer: Attention, layout: Layout) -> Tensor:
    out, norm, whole, size = torch.empty_like(gradient), layer.q_norm, layer.norms_whole_projection, layer.head_dim
    _back_rotate[len(out), 3 if whole else layer.heads + 2 * layer.kv_heads](
        *(gradient, projected, norm and norm.weight, layer.k_norm and layer.k_norm.weight),
        *(layer.rotation, layout.rotation_lines, out, norm and norm.eps, norm and norm.offset),
        Q=layer.heads * size,
        KV=layer.kv_heads * size,
        D=size,
        R=layer.rotation.shape[1],
        WHOLE=whole,
        **_block(layer.heads * size if whole else size),
    )
    return out


def _block(size: int) -> dict[str, int]:
    block = triton.next_power_of_2(size)
    return {"BLOCK": block, "num_warps": min(max(block // 256, 1), 16)}
