"""Bias, QK-norm, RoPE and the KV write, which also finishes the split projection before it."""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Attention, Layout
from latentfuse_kernels.gpu.matmul import load_sum
from latentfuse_kernels.gpu.target import Target, start_next, wait

HEADS_A_PROGRAM = 8


@triton.jit(do_not_specialize=["T", "parts", "pool"], do_not_specialize_on_alignment=["positions_ptr", "slots_ptr"])
def _rope_write(
    qkv_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    q_norm_ptr: tl.tensor,
    k_norm_ptr: tl.tensor,
    rotation_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    T: tl.tensor,
    parts: tl.tensor,
    pool: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    R: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_D: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    HALF: tl.constexpr = D // 2
    ALL: tl.constexpr = HEADS + 2 * KV_HEADS
    row = tl.program_id(0)
    head = (tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H))[:, None]  # of q, then k, then v
    d = tl.arange(0, BLOCK_D)[None, :]
    inside, rotated = (head < ALL) & (d < HALF), head < HEADS + KV_HEADS
    slot = tl.load(slots_ptr + row)
    angles = rotation_ptr + tl.maximum(tl.load(positions_ptr + row), 0) * R + d
    # Each d stands for two elements of a head. Past the R that rotate, they pair up in the same way, at no angle.
    if R == D:
        cos, sin = tl.load(angles, d < HALF, 0.0), tl.load(angles + HALF, d < HALF, 0.0)
        at, partner = d, HALF
    else:
        cos, sin = tl.load(angles, d < R // 2, 1.0), tl.load(angles + R // 2, d < R // 2, 0.0)
        at, partner = tl.where(d < R // 2, d, d + R // 2), tl.where(d < R // 2, R // 2, HALF - R // 2)
    if bias_ptr is not None:
        low_bias = tl.load(bias_ptr + head * D + at, inside, 0.0).to(tl.float32)
        high_bias = tl.load(bias_ptr + head * D + at + partner, inside, 0.0).to(tl.float32)
    if WHOLE:
        weights = tl.where(head < HEADS, q_norm_ptr + head * D, k_norm_ptr + (head - HEADS) * D) + at
        low_scale = tl.load(weights, inside & rotated, 0.0).to(tl.float32) + offset
        high_scale = tl.load(weights + partner, inside & rotated, 0.0).to(tl.float32) + offset
    elif q_norm_ptr is not None:
        low_scale = _norm_scale(q_norm_ptr, k_norm_ptr, head < HEADS, at, d < HALF) + offset
        high_scale = _norm_scale(q_norm_ptr, k_norm_ptr, head < HEADS, at + partner, d < HALF) + offset
    wait(PDL)

    source = qkv_ptr + (row * ALL + head) * D + at
    low, high = load_sum(source, inside, T * ALL * D, parts), load_sum(source + partner, inside, T * ALL * D, parts)
    if bias_ptr is not None:
        low, high = low + low_bias, high + high_bias
    if q_norm_ptr is not None:
        if WHOLE:
            q_square = _mean_square(qkv_ptr + row * ALL * D, bias_ptr, 0, HEADS * D, T * ALL * D, parts)
            k_square = _mean_square(qkv_ptr + row * ALL * D, bias_ptr, HEADS * D, KV_HEADS * D, T * ALL * D, parts)
            inverse = tl.rsqrt(tl.where(head < HEADS, q_square, k_square) + eps)
        else:
            inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low, high = (
            tl.where(rotated, low * inverse * low_scale, low),
            tl.where(rotated, high * inverse * high_scale, high),
        )
    low, high = tl.where(rotated, low * cos - high * sin, low), tl.where(rotated, high * cos + low * sin, high)

    # Rows that share a work item multiply each other's values by 0, so a NaN there would spread. The key keeps it.
    low, high = tl.where(rotated | (low == low), low, 0.0), tl.where(rotated | (high == high), high, 0.0)

    to_q = q_ptr + (row * HEADS + head) * D + at
    tl.store(to_q, low, inside & (head < HEADS))
    tl.store(to_q + partner, high, inside & (head < HEADS))
    cached = tl.where(slot >= 0, inside & (head >= HEADS), False)
    to_cache = cache_ptr + ((head - HEADS).to(tl.int64) * pool + slot) * D + at
    tl.store(to_cache, low, cached)
    tl.store(to_cache + partner, high, cached)


@triton.jit
def _norm_scale(q_ptr: tl.tensor, k_ptr: tl.tensor, is_q: tl.tensor, d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_q, tl.load(q_ptr + d, mask, 0.0), tl.load(k_ptr + d, mask, 0.0)).to(tl.float32)


@triton.jit
def _mean_square(
    row_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    FIRST: tl.constexpr,
    SIZE: tl.constexpr,
    stride: tl.tensor,
    parts: tl.tensor,
) -> tl.tensor:
    """Of SIZE elements of a row's projection, from element FIRST on."""
    squares = tl.zeros((1024,), tl.float32)
    for start in range(FIRST, FIRST + SIZE, 1024):
        places = start + tl.arange(0, 1024)
        values = load_sum(row_ptr + places, places < FIRST + SIZE, stride, parts)
        if bias_ptr is not None:
            values += tl.load(bias_ptr + places, places < FIRST + SIZE, 0.0).to(tl.float32)
        squares += values * values
    return tl.sum(squares) / SIZE


def rope_write(qkv: Tensor, layer: Attention, cache: Tensor, layout: Layout, target: Target) -> Tensor:
    """From the projection [parts, T, (heads + 2 * kv_heads) * D] to q."""
    parts, rows, _ = qkv.shape
    q = cache.new_empty(rows, layer.heads, layer.head_dim)
    _rope_write[rows, triton.cdiv(layer.heads + 2 * layer.kv_heads, HEADS_A_PROGRAM)](
        qkv,
        layer.bias,
        layer.q_norm and layer.q_norm.weight,
        layer.k_norm and layer.k_norm.weight,
        layer.rotation,
        layout.rotation_lines,
        layout.slots,
        q,
        cache,
        rows,
        parts,
        cache.shape[2],
        layer.q_norm.eps if layer.q_norm else 0.0,
        layer.q_norm.offset if layer.q_norm else 0.0,
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        D=layer.head_dim,
        R=layer.rotation.shape[1],
        WHOLE=layer.norms_whole_projection,
        BLOCK_H=HEADS_A_PROGRAM,
        BLOCK_D=triton.next_power_of_2(layer.head_dim // 2),
        num_warps=2,
        **target.overlap,
    )
    return q
