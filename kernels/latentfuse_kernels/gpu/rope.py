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
    angles = rotation_ptr + tl.maximum(tl.load(positions_ptr + row), 0) * D + d
    cos, sin = tl.load(angles, d < HALF, 0.0), tl.load(angles + HALF, d < HALF, 0.0)
    if bias_ptr is not None:
        low_bias = tl.load(bias_ptr + head * D + d, inside, 0.0).to(tl.float32)
        high_bias = tl.load(bias_ptr + head * D + d + HALF, inside, 0.0).to(tl.float32)
    if q_norm_ptr is not None:
        low_scale = _norm_scale(q_norm_ptr, k_norm_ptr, head < HEADS, d, d < HALF) + offset
        high_scale = _norm_scale(q_norm_ptr, k_norm_ptr, head < HEADS, d + HALF, d < HALF) + offset
    wait(PDL)

    source = qkv_ptr + (row * ALL + head) * D + d
    low, high = load_sum(source, inside, T * ALL * D, parts), load_sum(source + HALF, inside, T * ALL * D, parts)
    if bias_ptr is not None:
        low, high = low + low_bias, high + high_bias
    if q_norm_ptr is not None:
        inverse = tl.rsqrt(tl.sum(low * low + high * high, 1, keep_dims=True) / D + eps)
        low, high = (
            tl.where(rotated, low * inverse * low_scale, low),
            tl.where(rotated, high * inverse * high_scale, high),
        )
    low, high = tl.where(rotated, low * cos - high * sin, low), tl.where(rotated, high * cos + low * sin, high)

    # Rows that share a work item multiply each other's values by 0, so a NaN there would spread. The key keeps it.
    low, high = tl.where(rotated | (low == low), low, 0.0), tl.where(rotated | (high == high), high, 0.0)

    to_q = q_ptr + (row * HEADS + head) * D + d
    tl.store(to_q, low, inside & (head < HEADS))
    tl.store(to_q + HALF, high, inside & (head < HEADS))
    cached = tl.where(slot >= 0, inside & (head >= HEADS), False)
    to_cache = cache_ptr + ((head - HEADS).to(tl.int64) * pool + slot) * D + d
    tl.store(to_cache, low, cached)
    tl.store(to_cache + HALF, high, cached)


@triton.jit
def _norm_scale(q_ptr: tl.tensor, k_ptr: tl.tensor, is_q: tl.tensor, d: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.where(is_q, tl.load(q_ptr + d, mask, 0.0), tl.load(k_ptr + d, mask, 0.0)).to(tl.float32)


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
        layout.positions,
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
        BLOCK_H=HEADS_A_PROGRAM,
        BLOCK_D=triton.next_power_of_2(layer.head_dim // 2),
        num_warps=2,
        **target.overlap,
    )
    return q
