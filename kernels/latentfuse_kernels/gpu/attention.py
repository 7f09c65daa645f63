"""Split-KV attention over the slot table: a partial result for each chunk of keys, then their merge."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Attention, Layout
from latentfuse_kernels.gpu.quantise import TURN, Quantised, store_quantised
from latentfuse_kernels.gpu.softmax import EXACT, UNSEEN, attend_chunk, merge_chunk, score_scale
from latentfuse_kernels.gpu.target import Target, prefetch_lines, start_next, wait
from latentfuse_kernels.gpu.tiling import MAX_PARTIALS, Tiling

_UNALIGNED = ["positions_ptr", "plan_ptr"]


@triton.jit
def _load_item(
    plan_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    item: tl.tensor,
    exists: tl.tensor,
    T: tl.tensor,
    GROUP: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    CHUNK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    words = plan_ptr + 2 + T + 4 * item
    span, chunk = tl.load(words, exists, 0), tl.load(words + 1, exists, 0)
    start, end = tl.load(words + 2, exists, 0), tl.load(words + 3, exists, 0)
    keys = chunk * CHUNK + tl.arange(0, CHUNK)
    rows = (span & 0xFFFF) + tl.arange(0, BLOCK_Q) // GROUP
    live = rows < span >> 16
    slots = tl.load(table_ptr + start + keys, keys < end, -1)
    return chunk, slots, rows, tl.load(positions_ptr + rows, live, -1), tl.load(plan_ptr + 2 + rows, live, 0) + chunk


@triton.jit
def _prefetch_slots(
    k_ptr: tl.tensor, v_ptr: tl.tensor, slots: tl.tensor, D: tl.constexpr, BLOCK_D: tl.constexpr
) -> None:
    d = 32 * tl.arange(0, BLOCK_D // 32)[None, :]
    places, present = slots.to(tl.int64)[:, None] * D + d, (slots >= 0)[:, None] & (d < D)
    prefetch_lines(k_ptr + places, present)
    prefetch_lines(v_ptr + places, present)


@triton.jit(do_not_specialize=["T", "pool"], do_not_specialize_on_alignment=_UNALIGNED)
def _attend_chunks(
    q_ptr: tl.tensor,
    cache_ptr: tl.tensor,
    table_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    partial_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    T: tl.tensor,
    pool: tl.tensor,
    scale: tl.tensor,
    KV_HEADS: tl.constexpr,
    GROUP: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_Q: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Programs take items in turn, as the grid is fixed in a graph and the count of items is not."""
    start_next(PDL)
    kv_head, item, items = tl.program_id(0), tl.program_id(1), tl.load(plan_ptr + (0 if WINDOW is None else 1))
    k_ptr = cache_ptr + kv_head.to(tl.int64) * pool * D
    v_ptr = k_ptr + pool.to(tl.int64) * (KV_HEADS * D)
    heads, d = kv_head * GROUP + tl.arange(0, BLOCK_Q) % GROUP, tl.arange(0, BLOCK_D)[None, :]
    chunk, slots, rows, positions, partials = _load_item(
        plan_ptr, table_ptr, positions_ptr, item, item < items, T, GROUP, BLOCK_Q, CHUNK
    )
    if PDL and D % 32 == 0 and WINDOW is None:
        _prefetch_slots(k_ptr, v_ptr, slots, D, BLOCK_D)
    if item < items or item == 0:  # the others leave their place to the next kernel; one always waits
        wait(PDL)
    for turn in tl.range(item, items, tl.num_programs(1), num_stages=4):
        chunk, slots, rows, positions, partials = _load_item(
            plan_ptr, table_ptr, positions_ptr, turn, True, T, GROUP, BLOCK_Q, CHUNK
        )
        live = positions >= 0
        places, present = slots.to(tl.int64)[:, None] * D + d, (slots >= 0)[:, None] & (d < D)
        q = tl.load(q_ptr + (rows * (KV_HEADS * GROUP) + heads)[:, None] * D + d, live[:, None] & (d < D), 0.0)
        k, v = tl.load(k_ptr + places, present, 0.0), tl.load(v_ptr + places, present, 0.0)
        distance = positions[:, None] - (chunk * CHUNK + tl.arange(0, CHUNK))[None, :]
        result, weight = attend_chunk(q, k, v, distance, scale, WINDOW)
        outputs = (partials * (KV_HEADS * GROUP) + heads)[:, None]
        tl.store(partial_ptr + outputs * D + d, result, live[:, None] & (d < D))
        tl.store(weight_ptr + outputs, weight, live[:, None])


@triton.jit(do_not_specialize_on_alignment=_UNALIGNED)
def _merge_chunks(
    partial_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    plan_ptr: tl.tensor,
    out_ptr: tl.tensor,
    whole_ptr: tl.tensor,
    units_ptr: tl.tensor,
    HEADS: tl.constexpr,
    D: tl.constexpr,
    WINDOW: tl.constexpr,
    BLOCK_D: tl.constexpr,
    CHUNK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    AT_ONCE: tl.constexpr = 8
    row, head, d = tl.program_id(0), tl.program_id(1), tl.arange(0, BLOCK_D)[None, :]
    position, first = tl.load(positions_ptr + row), tl.load(plan_ptr + 2 + row)
    begin = 0 if WINDOW is None else tl.maximum(position - WINDOW + 1, 0) // CHUNK
    end = tl.where(first < 0, 0, position // CHUNK + 1)
    wait(PDL)
    mixed = tl.zeros((1, BLOCK_D), tl.float32)
    total, best = tl.zeros((), tl.float32), tl.full((), UNSEEN, tl.float32)
    for start in range(begin, end, AT_ONCE):
        for offset in tl.static_range(AT_ONCE):  # unrolled, so that their loads are in flight together
            partial, present = (first + start + offset) * HEADS + head, start + offset < end
            result = tl.load(partial_ptr + partial * D + d, tl.where(present, d < D, False), 0.0)
            weight = tl.load(weight_ptr + partial, present, float("-inf"))
            mixed, total, best = merge_chunk(mixed, total, best, result, weight)
    mixed = (mixed / tl.maximum(total, 1.0)).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + (row * HEADS + head) * D + d, mixed, d < D)
    if whole_ptr is not None:
        turns, first_turn = tl.arange(0, BLOCK_D // TURN)[:, None], (row * HEADS + head) * (D // TURN)
        mixed = tl.reshape(mixed, (BLOCK_D // TURN, TURN))
        store_quantised(mixed, whole_ptr, units_ptr, first_turn + turns, turns < D // TURN)


def attention(
    q: Tensor, layer: Attention, cache: Tensor, layout: Layout, target: Target, quantised: Quantised | None = None
) -> Tensor:
    """Rows in the plan's long runs come out as zeros. If a head is whole turns, it can fill `quantised` too."""
    assert layout.plan_words is not None
    group = layer.heads // layer.kv_heads
    tiling = Tiling.of(layer, target)
    capacity = max(min(layout.plan.partials, max(MAX_PARTIALS, len(layer.rotation) // tiling.keys + 1)), 1)
    partial = q.new_empty(capacity, layer.heads, layer.head_dim, dtype=torch.float32)
    weight = q.new_empty(capacity, layer.heads, dtype=torch.float32)  # log2 of each partial's softmax denominator
    out = q.new_empty(len(q), layer.heads * layer.head_dim)
    common = {"D": layer.head_dim, "WINDOW": layer.window, "BLOCK_D": tiling.width, "CHUNK": tiling.keys}
    common |= target.overlap | EXACT
    programs = min(capacity, max(tiling.programs * target.multiprocessors // layer.kv_heads, 1))
    for first, end, offset in layout.plan.slabs or [(0, len(q), 0)]:
        positions, words = layout.positions[first:end], layout.plan_words[offset:]
        _attend_chunks[layer.kv_heads, programs](
            q[first:end],
            cache,
            layout.table,
            positions,
            words,
            partial,
            weight,
            end - first,
            cache.shape[2],
            score_scale(layer),
            KV_HEADS=layer.kv_heads,
            GROUP=group,
            BLOCK_Q=tiling.queries,
            num_warps=tiling.warps,
            **common,
        )
        _merge_chunks[end - first, layer.heads](
            *(partial, weight, positions, words, out[first:end]),
            *([it[first:end] for it in quantised] if quantised else (None, None)),
            HEADS=layer.heads,
            num_warps=1,
            num_stages=1,
            **common,
        )
    return out
