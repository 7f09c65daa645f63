"""Attention's gradient: at the queries, and then at the keys and values of the step's own rows.

A program serves one row and one KV head. Gradients stay fp32, and enter the tensor cores as TF32, which has its range.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Attention, Layout
from latentfuse_kernels.gpu.softmax import UNSEEN

_UNALIGNED = ["positions_ptr", "starts_ptr", "slots_ptr"]


@triton.jit(do_not_specialize=["pool"], do_not_specialize_on_alignment=_UNALIGNED)
def _back_to_queries(
    gradient_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool: tl.tensor,
    scale: tl.tensor,
    slots_ptr: tl.tensor,
    mixed_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHUNK: tl.constexpr,
    PRECISION: tl.constexpr,
) -> None:
    """Also writes two sums for each query: the log of its softmax's denominator, and its gradient times its result."""
    row, kv_head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    member = (tl.program_id(2) * 16 + tl.arange(0, 16))[:, None]
    query, live = (row * KV_HEADS + kv_head) * GROUP + member, (member < GROUP) & (d < D)
    q, gradient = tl.load(q_ptr + query * D + d, live, 0.0), tl.load(gradient_ptr + query * D + d, live, 0.0)
    mean = tl.sum(gradient * tl.load(mixed_ptr + query * D + d, live, 0.0).to(tl.float32), 1, keep_dims=True)
    end, table = tl.load(positions_ptr + row) + 1, slots_ptr + tl.load(starts_ptr + row)
    result = tl.zeros((16, BLOCK_D), tl.float32)
    total, best = tl.zeros((16, 1), tl.float32), tl.full((16, 1), UNSEEN, tl.float32)
    for first in range(tl.maximum(end - WINDOW, 0), end, CHUNK):
        keys = first + tl.arange(0, CHUNK)
        places = (kv_head.to(tl.int64) * pool + tl.load(table + keys, keys < end, 0))[:, None] * D + d
        present = (keys < end)[:, None] & (d < D)
        k = tl.load(cache_ptr + places, present, 0.0)
        v = tl.load(cache_ptr + places + pool.to(tl.int64) * (KV_HEADS * D), present, 0.0)
        scores = tl.where((keys < end)[None, :], tl.dot(q, tl.trans(k), input_precision="ieee") * scale, UNSEEN)
        higher = tl.maximum(best, tl.max(scores, 1, keep_dims=True))
        shares, fade = tl.exp(scores - higher), tl.exp(best - higher)
        slopes = shares * (tl.dot(gradient, tl.trans(v.to(tl.float32)), input_precision=PRECISION) - mean)
        result = tl.dot(slopes, k.to(tl.float32), result * fade, input_precision=PRECISION)
        total, best = total * fade + tl.sum(shares, 1, keep_dims=True), higher
    total = tl.maximum(total, 1.0)  # a padding row has no keys
    tl.store(out_ptr + (query + row * 2 * KV_HEADS) * D + d, result * (scale / total), live)
    tl.store(sums_ptr + 2 * query, best + tl.log(total), member < GROUP)
    tl.store(sums_ptr + 2 * query + 1, mean, member < GROUP)


@triton.jit(do_not_specialize=["pool"], do_not_specialize_on_alignment=_UNALIGNED)
def _back_to_keys(
    gradient_ptr: tl.tensor,
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    sums_ptr: tl.tensor,
    out_ptr: tl.tensor,
    pool: tl.tensor,
    scale: tl.tensor,
    slots_ptr: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    """Goes through the queries of the row and of the later ones in its sequence, CHUNK at a time."""
    row, kv_head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    position, start = tl.load(positions_ptr + row), tl.load(starts_ptr + row)
    own = cache_ptr + (kv_head.to(tl.int64) * pool + tl.maximum(tl.load(slots_ptr + row), 0)) * D + d
    k = tl.load(own, d < D, 0.0).to(tl.float32)
    v = tl.load(own + pool.to(tl.int64) * (KV_HEADS * D), d < D, 0.0).to(tl.float32)
    at_k, at_v = tl.zeros((CHUNK, BLOCK_D), tl.float32), tl.zeros((CHUNK, BLOCK_D), tl.float32)
    first, more = 0, position >= 0
    while more:
        turn = first + tl.arange(0, CHUNK)[:, None]
        far = turn // GROUP
        sees = (row + far < tl.num_programs(0)) & (far < WINDOW)
        sees &= tl.load(starts_ptr + row + far, sees, -1) == start
        sees &= tl.load(positions_ptr + row + far, sees, -1) == position + far
        query = ((row + far) * KV_HEADS + kv_head) * GROUP + turn % GROUP
        q = tl.load(q_ptr + query * D + d, sees & (d < D), 0.0).to(tl.float32)
        gradient = tl.load(gradient_ptr + query * D + d, sees & (d < D), 0.0)
        shares = tl.exp(tl.sum(q * k, 1, keep_dims=True) * scale - tl.load(sums_ptr + 2 * query, sees, 0.0))
        at_k += shares * (tl.sum(gradient * v, 1, keep_dims=True) - tl.load(sums_ptr + 2 * query + 1, sees, 0.0)) * q
        at_v += shares * gradient
        first, more = first + CHUNK, tl.min(sees.to(tl.int32)) > 0
    to_k = out_ptr + ((row * (GROUP + 2) + GROUP) * KV_HEADS + kv_head) * D + d
    tl.store(to_k, tl.sum(at_k, 0, keep_dims=True) * scale, d < D)
    tl.store(to_k + KV_HEADS * D, tl.sum(at_v, 0, keep_dims=True), d < D)


def back_attention(
    gradient: Tensor, mixed: Tensor, q: Tensor, cache: Tensor, layer: Attention, layout: Layout, longest: int
) -> Tensor:
    rows, group, width = len(q), layer.heads // layer.kv_heads, max(triton.next_power_of_2(layer.head_dim), 16)
    out = gradient.new_empty(rows, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
    sums, exact = gradient.new_empty(rows, layer.heads, 2), layer.dtype == torch.float32
    given = gradient, q, cache, layout.positions, layout.starts, sums, out, cache.shape[2], float(layer.scale)
    shape = {"KV_HEADS": layer.kv_heads, "GROUP": group, "D": layer.head_dim, "BLOCK_D": width}
    shape["WINDOW"] = min(layer.window or 2**30, 2**30)
    _back_to_queries[rows, layer.kv_heads, triton.cdiv(group, 16)](
        *(*given, layout.table, mixed),
        CHUNK=16 if exact or width > 128 else 32,
        PRECISION="ieee" if exact else "tf32",
        num_stages=2,
        **shape,
    )
    _back_to_keys[rows, layer.kv_heads](*given, layout.slots, CHUNK=16, **shape)
    return out
