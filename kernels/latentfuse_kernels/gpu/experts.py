"""Routed experts. Every grid follows from the count of rows alone, so a CUDA graph serves any routing.

As in matmul.py, a product adds along K in one order whatever the tile, so a row's result is its own.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Router, Routes
from latentfuse_kernels.gpu.matmul import activated, add_gradient, load_sum
from latentfuse_kernels.gpu.matmul_int8 import sum_runs
from latentfuse_kernels.gpu.quantise import TURN, quantise, rotated
from latentfuse_kernels.gpu.target import Target, start_next, wait
from latentfuse_kernels.gpu.top_k import NOTHING, rank
from latentfuse_kernels.matrix import Matrix


@triton.jit(do_not_specialize=["T", "parts"], do_not_specialize_on_alignment=["positions_ptr"])
def _choose_experts(
    logits_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    chances_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    T: tl.tensor,
    parts: tl.tensor,
    E: tl.constexpr,
    CHOSEN: tl.constexpr,
    NORMALISE: tl.constexpr,
    ABSTAINS: tl.constexpr,
    BLOCK_E: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    wait(PDL)
    row, e = tl.program_id(0), tl.arange(0, BLOCK_E)
    logits = tl.where(e < E, load_sum(logits_ptr + row * E + e, e < E, T * E, parts), float("-inf"))
    # Ranks differ even where logits are equal or NaN, so the experts are always real and distinct.
    ranks, places = tl.where(e < E, rank(logits, e), NOTHING), tl.full((BLOCK_E,), CHOSEN, tl.int32)
    for place in range(CHOSEN):
        best = ranks == tl.max(ranks)
        ranks, places = tl.where(best, NOTHING, ranks), tl.where(best, place, places)
    top = tl.maximum(tl.max(logits), 0.0) if ABSTAINS else tl.max(logits)
    chances = tl.exp(logits - top)
    if NORMALISE:
        chances = tl.where(places < CHOSEN, chances, 0.0)
    chances /= tl.sum(chances) + tl.exp(-top) if ABSTAINS else tl.sum(chances)
    experts = e if positions_ptr is None else tl.where(tl.load(positions_ptr + row) < 0, -1, e)
    tl.store(chances_ptr + row * E + e, chances, e < E)
    tl.store(experts_ptr + row * CHOSEN + places, experts, places < CHOSEN)
    tl.store(shares_ptr + row * CHOSEN + places, chances, places < CHOSEN)


@triton.jit(do_not_specialize=["pairs"])
def _sort_pairs(
    experts_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    pairs: tl.tensor,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """A program counts the pairs of the experts before its own, and then lists its own."""
    start_next(PDL)
    pairs += wait(PDL)
    own, at, lanes = tl.program_id(0), 0, tl.arange(0, BLOCK)
    for first in range(0, pairs, BLOCK):
        experts = tl.load(experts_ptr + first + lanes, first + lanes < pairs, -1)
        at += tl.sum(((experts >= 0) & (experts < own)).to(tl.int32))
    tl.store(starts_ptr + own, at)
    for first in range(0, pairs, BLOCK):
        mine = (tl.load(experts_ptr + first + lanes, first + lanes < pairs, -1) == own).to(tl.int32)
        tl.store(order_ptr + at + tl.cumsum(mine) - 1, first + lanes, mine > 0)
        at += tl.sum(mine)


def route(logits: Tensor, router: Router, positions: Tensor | None, target: Target) -> Routes:
    """`logits` are [parts, T, E], to be added in order."""
    (parts, rows, count), chosen = logits.shape, router.chosen
    experts, order, starts = (
        logits.new_empty(size, dtype=torch.int32) for size in ((rows, chosen), rows * chosen, count + 1)
    )
    chances, shares = logits.new_empty(rows, count), logits.new_empty(rows, chosen)
    sizes = {"E": count, "CHOSEN": chosen, "NORMALISE": router.normalise, "ABSTAINS": router.abstains}
    sizes["BLOCK_E"] = triton.next_power_of_2(count)
    _choose_experts[(rows,)](
        logits, positions, chances, experts, shares, rows, parts, **sizes, num_warps=1, **target.overlap
    )
    _sort_pairs[(count + 1,)](experts, order, starts, rows * chosen, BLOCK=1024, **target.overlap)
    return Routes(experts, order, starts, shares, chances)


@triton.jit
def _routed(
    x_ptr: tl.tensor,
    x_units_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_units_ptr: tl.tensor,
    out_ptr: tl.tensor,
    order_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    E: tl.constexpr,
    N: tl.constexpr,
    K: tl.constexpr,
    STORED: tl.constexpr,
    REPEAT: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BACK: tl.constexpr,
    BLOCK_E: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """Each expert's pairs are cut into tiles, which are numbered through all experts. Later programs have no work."""
    start_next(PDL)
    e = tl.arange(0, BLOCK_E) + wait(PDL)
    starts, ends = tl.load(starts_ptr + e, e < E, 0), tl.load(starts_ptr + e + 1, e < E, 0)
    tile_n, tile_m, tiles = tl.program_id(0), tl.program_id(1), tl.cdiv(ends - starts, BLOCK_M)
    passed = tl.cumsum(tiles) <= tile_m
    expert = tl.sum(passed.to(tl.int32))
    if expert >= E:
        return
    m = tl.load(starts_ptr + expert) + (tile_m - tl.sum(tl.where(passed, tiles, 0))) * BLOCK_M + tl.arange(0, BLOCK_M)
    live = m < tl.load(starts_ptr + expert + 1)
    pairs = tl.load(order_ptr + m, live, 0).to(tl.int64)

    n, k = tile_n * BLOCK_N + tl.arange(0, BLOCK_N), tl.arange(0, BLOCK_K)
    n = tl.minimum(n, (STORED if BACK else N) - 1)
    if ACTIVATION is not None:  # gate and up rows alternate in a tile
        n = n // 2 + n % 2 * (N // 2)
    first_row = expert.to(tl.int64) * (K if BACK else N)
    if x_units_ptr is not None:
        LENGTH: tl.constexpr = (STORED + BLOCK_K - 1) // BLOCK_K * BLOCK_K
        w_rows = w_ptr + (first_row + n) * STORED
        total = sum_runs(w_rows, x_ptr, x_units_ptr, pairs // REPEAT, live, 0, STORED, LENGTH, TURN, BLOCK_K)
        total *= tl.load(w_units_ptr + first_row + n)[:, None]
    else:
        STRIDE: tl.constexpr = STORED if BACK else 1  # of the weights, along K
        w_ptrs = w_ptr + first_row * STORED + n[:, None] * (1 if BACK else K) + k[None, :] * STRIDE
        x_ptrs = x_ptr + (pairs // REPEAT)[None, :] * K + k[:, None]
        total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        for first in range(0, K, BLOCK_K):
            inside = (first + k < K) | (K % BLOCK_K == 0)
            w = tl.load(w_ptrs + first * STRIDE, inside[None, :], 0)
            x = tl.load(x_ptrs + first, inside[:, None] & live[None, :], 0.0)
            if w_units_ptr is not None:
                x *= tl.load(w_units_ptr + first_row + first + k, inside, 0.0)[:, None]
            total = add_gradient(w, x, total) if BACK else tl.dot(w, x.to(w.dtype), total, input_precision="ieee")
        if w_units_ptr is not None:
            total = tl.trans(rotated(tl.trans(total)))

    result = activated(tl.trans(total), ACTIVATION)
    WIDTH: tl.constexpr = N if ACTIVATION is None else N // 2
    columns = tile_n * result.shape[1] + tl.arange(0, result.shape[1])
    tl.store(out_ptr + pairs[:, None] * WIDTH + columns[None, :], result, live[:, None] & (columns < WIDTH)[None, :])


def routed(
    x: Tensor, weight: Matrix, routes: Routes, activation: str | None, target: Target, back: bool = False
) -> Tensor:
    pairs, count = len(routes.order), routes.expert_count
    n, k = (weight.inputs if back else len(weight) // count), x.shape[1]
    itemsize, in_int8 = weight.data.itemsize, weight.units is not None and not back
    out = x.new_empty(pairs, n // 2) if activation else x.new_empty(pairs, n, dtype=torch.float32)
    # Room for twice an expert's even share of the pairs, so that few experts are read twice.
    block_m = min(max(triton.next_power_of_2(2 * pairs // count), 16), 128 if x.itemsize == itemsize == 2 else 64)
    block_n, block_k = max(block_m, 64), 32 if itemsize == 4 else 128 if block_m <= 32 and not back else 64
    room = target.shared_bytes // (2 if block_m <= 64 else 1) - 1024  # small tiles share a multiprocessor
    # At most this many tiles: each expert that is chosen may leave one nearly empty.
    _routed[triton.cdiv(n, block_n), (pairs + min(pairs, count) * (block_m - 1)) // block_m](
        *(quantise(x, TURN.value, target) if in_int8 else (x, None)),
        *(weight.data, weight.units, out, routes.order, routes.starts),
        E=count,
        N=n,
        K=k,
        STORED=weight.data[0].numel(),
        REPEAT=pairs // len(x),
        ACTIVATION=activation,
        BACK=back,
        BLOCK_E=triton.next_power_of_2(count),
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        BLOCK_K=block_k,
        num_warps=block_n // 16,
        num_stages=min(room // ((block_m * x.itemsize + block_n * itemsize) * block_k), 5 if itemsize <= 2 else 2),
        **target.overlap,
    )
    return out


@triton.jit
def _mix(
    x_ptr: tl.tensor,
    onto_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    shares_ptr: tl.tensor,
    out_ptr: tl.tensor,
    H: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    wait(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    total = tl.zeros((BLOCK,), tl.float32)
    for place in tl.static_range(CHOSEN):
        pair = row * CHOSEN + place
        total = tl.fma(tl.load(shares_ptr + pair), tl.load(x_ptr + pair * H + columns, columns < H, 0.0), total)
    total = tl.where(tl.load(experts_ptr + row * CHOSEN) < 0, 0.0, total)
    if onto_ptr is not None:
        total += tl.load(onto_ptr + row * H + columns, columns < H, 0.0)
    tl.store(out_ptr + row * H + columns, total, columns < H)


def mix(x: Tensor, routes: Routes, onto: Tensor | None, target: Target) -> Tensor:
    (rows, chosen), hidden = routes.experts.shape, x.shape[1]
    out = x.new_empty(rows, hidden)
    _mix[rows, triton.cdiv(hidden, 512)](
        x, onto, routes.experts, routes.shares, out, H=hidden, CHOSEN=chosen, BLOCK=512, **target.overlap
    )
    return out


@triton.jit
def _back_route(
    gradient_ptr: tl.tensor,
    x_ptr: tl.tensor,
    experts_ptr: tl.tensor,
    chances_ptr: tl.tensor,
    out_ptr: tl.tensor,
    H: tl.constexpr,
    E: tl.constexpr,
    CHOSEN: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_E: tl.constexpr,
) -> None:
    row, columns, e = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK_H), tl.arange(0, BLOCK_E)
    gradient, at_chances = tl.load(gradient_ptr + row * H + columns, columns < H, 0.0), tl.zeros((BLOCK_E,), tl.float32)
    for place in range(CHOSEN):
        pair = row * CHOSEN + place
        at_share = tl.sum(gradient * tl.load(x_ptr + pair * H + columns, columns < H, 0.0))
        at_chances = tl.where(e == tl.load(experts_ptr + pair), at_share, at_chances)
    chances = tl.load(chances_ptr + row * E + e, e < E, 0.0)
    tl.store(out_ptr + row * E + e, chances * (at_chances - tl.sum(at_chances * chances)), e < E)


def back_route(gradient: Tensor, x: Tensor, routes: Routes) -> Tensor:
    (rows, chosen), sizes, out = (
        routes.experts.shape,
        (x.shape[1], routes.expert_count),
        torch.empty_like(routes.chances),
    )
    blocks = map(triton.next_power_of_2, sizes)
    _back_route[(rows,)](gradient, x, routes.experts, routes.chances, out, *sizes, chosen, *blocks)
    return out
