"""Attention for a long run of one sequence's rows, with the bits that split-KV attention gives each of them.

A program takes many rows through all their chunks, so keys are read far less often and no partial goes to memory.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Attention
from latentfuse_kernels.gpu.softmax import EXACT, UNSEEN, attend_chunk, merge_chunk, score_scale
from latentfuse_kernels.gpu.target import Target
from latentfuse_kernels.gpu.tiling import Tiling


@triton.jit(do_not_specialize=["T", "keys", "pool"], do_not_specialize_on_alignment=["slots_ptr"])
def _attend_run(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    slots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    T: tl.tensor,
    keys: tl.tensor,
    pool: tl.tensor,
    scale: tl.tensor,
    HEADS: tl.constexpr,
    KV_HEADS: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    BLOCK_V: tl.constexpr,
    CHUNK: tl.constexpr,
) -> None:
    head, end = tl.program_id(0), T - tl.program_id(2) * BLOCK_Q  # the last rows, which have the most keys, go first
    rows = (end - BLOCK_Q + tl.arange(0, BLOCK_Q))[:, None]
    d, columns = tl.arange(0, BLOCK_D)[None, :], tl.program_id(1) * BLOCK_V + tl.arange(0, BLOCK_V)[None, :]
    k_ptr = cache_ptr + (head // (HEADS // KV_HEADS)).to(tl.int64) * pool * D
    v_ptr = k_ptr + pool.to(tl.int64) * (KV_HEADS * D)
    q = tl.load(q_ptr + (rows * HEADS + head) * D + d, (rows >= 0) & (d < D), 0.0)
    seen = keys - T + end
    begin = 0 if WINDOW is None else tl.maximum(seen - BLOCK_Q - WINDOW + 1, 0) // CHUNK * CHUNK
    mixed, total = tl.zeros((BLOCK_Q, BLOCK_V), tl.float32), tl.zeros((BLOCK_Q, 1), tl.float32)
    best = tl.full((BLOCK_Q, 1), UNSEEN, tl.float32)
    for start in range(begin, seen, CHUNK):
        chunk = start + tl.arange(0, CHUNK)
        places, present = tl.load(slots_ptr + chunk, chunk < seen, 0).to(tl.int64)[:, None] * D, (chunk < seen)[:, None]
        k = tl.load(k_ptr + places + d, present & (d < D), 0.0)
        v = tl.load(v_ptr + places + columns, present & (columns < D), 0.0)
        result, weight = attend_chunk(q, k, v, keys - T + rows - chunk[None, :], scale, WINDOW)
        mixed, total, best = merge_chunk(mixed, total, best, result, weight)
    tl.store(out_ptr + (rows * HEADS + head) * D + columns, mixed / tl.maximum(total, 1.0), (rows >= 0) & (columns < D))


def attend_run(q: Tensor, layer: Attention, cache: Tensor, slots: Tensor, out: Tensor, target: Target) -> None:
    """Fills `out` [n, heads * D] for the last n rows of the sequence in `slots`."""
    tiling = Tiling.of(layer, target)
    block_d, chunk = tiling.width, tiling.keys
    # Wider results would not fit the registers beside a chunk's scores.
    block_q, block_v = 128, min(block_d, 128 if target.capability == 90 or chunk < 128 else 64)
    if (block_q * block_d + chunk * (block_d + block_v)) * cache.itemsize >= target.shared_bytes:
        block_q //= 2  # a head of 256 on a card with 99 KiB
    _attend_run[layer.heads, block_d // block_v, triton.cdiv(len(q), block_q)](
        q,
        cache,
        slots,
        out,
        len(q),
        len(slots),
        cache.shape[2],
        score_scale(layer),
        HEADS=layer.heads,
        KV_HEADS=layer.kv_heads,
        D=layer.head_dim,
        WINDOW=layer.window,
        BLOCK_Q=block_q,
        BLOCK_D=block_d,
        BLOCK_V=block_v,
        CHUNK=chunk,
        num_warps=block_q // 16,
        num_stages=3,
        **EXACT,
    )
