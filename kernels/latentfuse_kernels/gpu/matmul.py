"""Matrix products from one row up, with the gated MLP's activation fused in.

The weights are the tensor cores' first operand, so a tile can be 64 weight rows by as few as 16 activation rows.
K is cut into segments by the weight's shape alone, and they are always added in order, here or by the next kernel.
So a row's result does not depend on the tile, nor on the other rows.
"""

from dataclasses import dataclass, replace

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.target import Target, prefetch_runs, start_next, wait

MAX_SEGMENTS = tl.constexpr(8)
PREFETCH_BYTES = 8 << 20


@triton.jit
def activated(tile: tl.tensor, ACTIVATION: tl.constexpr) -> tl.tensor:
    """`activation(gate) * up`, where the two alternate in the tile's columns. With no activation, the tile."""
    if ACTIVATION is not None:
        gate, up = tl.split(tl.reshape(tile, (tile.shape[0], tile.shape[1] // 2, 2)))
        # GELU's (1 + tanh(u)) / 2 is sigmoid(2u).
        inner = gate if ACTIVATION == "silu" else 1.5957691216057308 * gate * tl.fma(0.044715 * gate, gate, 1.0)
        tile = gate * tl.sigmoid(inner) * up
    return tile


@triton.jit
def add_gradient(w: tl.tensor, x: tl.tensor, total: tl.tensor) -> tl.tensor:
    """`total + w @ x` for an fp32 gradient `x`. It can lie far outside fp16's range, so each row is scaled for that."""
    if w.dtype == tl.float16 or w.dtype == tl.int8:
        unit = tl.maximum(tl.max(tl.abs(x), 0, keep_dims=True) * 2.0**-15, 2.0**-120)
        total = tl.fma(tl.dot(w.to(tl.float16), (x / unit).to(tl.float16)), unit, total)
    else:
        total = tl.dot(w, x.to(w.dtype), total, input_precision="ieee")
    return total


@triton.jit(do_not_specialize=["M", "prefetched"], do_not_specialize_on_alignment=["rows_ptr"])
def _matmul(
    x_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    w_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    prefetched: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    SEGMENT: tl.constexpr,
    OWN_SEGMENTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
    AHEAD: tl.constexpr,
    EARLY: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    if EARLY:
        start_next(PDL)
    tiles_m = tl.cdiv(M, BLOCK_M)
    tile_n, split = tl.program_id(0) // tiles_m, tl.program_id(1)
    m = tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M)
    n = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    if ACTIVATION is not None:  # gate and up rows alternate in a tile
        n = n // 2 + n % 2 * (N // 2)
    w_rows = w_ptr + n.to(tl.int64) * K
    first = split * SEGMENT
    if PDL and K % 64 == 0 and not AHEAD:
        # Keeps memory busy while the small kernels before this one run. Only every fourth row, so that it also
        # stays busy while these are read from L2.
        quarter = tl.minimum(prefetched, tl.minimum(SEGMENT, K - first)) // 32 * 8
        sizes = tl.where(tl.arange(0, BLOCK_N)[:, None] % 4 == 0, quarter * 2, tl.zeros((1, 4), tl.int32))
        prefetch_runs(w_rows[:, None] + first + tl.arange(0, 4)[None, :] * quarter, sizes)
    if not AHEAD or rows_ptr is not None:
        wait(PDL)
    x_rows = m if rows_ptr is None else tl.load(rows_ptr + m, m < M, 0)

    k = tl.arange(0, BLOCK_K)
    w_ptrs = w_rows[:, None] + first + k[None, :]
    x_ptrs = x_ptr + x_rows[None, :] * K + first + k[:, None]
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for segment in range(OWN_SEGMENTS):
        part = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
        following, live = tl.zeros((BLOCK_K, BLOCK_M), x_ptr.dtype.element_ty), 0
        for step in range(SEGMENT // BLOCK_K):
            offset = segment * SEGMENT + step * BLOCK_K
            if AHEAD:
                # Only the weights are pipelined, so they fill shared memory while the kernels before this one run.
                w = tl.load(w_ptrs + offset, eviction_policy="evict_first")
                if step == 0:
                    live = M + wait(PDL)
                    following = tl.load(x_ptrs + offset, (m < live)[None, :], 0.0)
                x, live = following, tl.where(step + 1 < SEGMENT // BLOCK_K, live, 0)
                following = tl.load(x_ptrs + offset + BLOCK_K, (m < live)[None, :], 0.0)
            elif K % SEGMENT == 0:
                w = tl.load(w_ptrs + offset, eviction_policy="evict_first")
                x = tl.load(x_ptrs + offset, (m < M)[None, :], 0.0)
            else:
                inside = first + offset + k < K
                w = tl.load(w_ptrs + offset, inside[None, :], 0.0)
                x = tl.load(x_ptrs + offset, inside[:, None] & (m < M)[None, :], 0.0)
            part = tl.dot(w, x, part, input_precision="ieee")
        total = part if OWN_SEGMENTS == 1 else total + part
    start_next(PDL)

    result = activated(tl.trans(total if scale is None else total * scale), ACTIVATION)
    WIDTH: tl.constexpr = N if ACTIVATION is None else N // 2
    columns = tile_n * result.shape[1] + tl.arange(0, result.shape[1])
    out_ptrs = out_ptr + (split * M + m)[:, None].to(tl.int64) * WIDTH + columns[None, :]
    tl.store(out_ptrs, result, (m < M)[:, None] & (columns < WIDTH)[None, :])


@dataclass(frozen=True)
class Tile:
    m: int
    n: int
    k: int
    warps: int
    stages: int
    split: bool = True  # a program a segment; otherwise one adds them all
    ahead: bool = False  # reads weights before it waits for its activations
    sharing: int = 1  # programs on a multiprocessor


def segments(n: int, k: int, target: Target) -> int:
    """Enough that few rows still give each multiprocessor about two programs."""
    wanted = min(round(2.4 * target.multiprocessors / triton.cdiv(n, 64)), k // 512, MAX_SEGMENTS.value)
    return next((count for count in range(wanted, 1, -1) if k % (128 * count) == 0), 1)


def choose_tile(m: int, n: int, k: int, count: int, itemsize: int, target: Target) -> Tile:
    hopper = target.capability == 90  # its tensor cores read tiles from shared memory, which spares registers
    if itemsize == 4:
        return Tile(16 if m <= 16 else 64, 64, 32, 4, 2, split=m <= 128)
    if m <= 64:
        tile = Tile(max(16, triton.next_power_of_2(m)), 64, 128 if m <= 32 else 64, 4, 8)
    elif m <= 512 or count > 1:
        tile = Tile(128, 128, 64, 8, 6, split=m <= 256)
    else:
        tile = Tile(256 if hopper else 128, 128, 64, 8, 3)
    # A program takes its full share of shared memory, or those that start early would crowd onto few multiprocessors.
    programs = triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n) * (count if tile.split else 1)
    sharing = triton.cdiv(programs, target.multiprocessors)
    if hopper and m <= 16 and sharing <= 3 and k % (256 * count) == 0:
        # Each step then waits for its activations from L2, which costs more than it gains unless steps are this long.
        tile = replace(tile, k=256, ahead=True)
    sharing = (sharing if sharing <= 5 else 3) if m <= 64 else min(sharing, 2 if m <= 128 and hopper else 1)
    if sharing > 3:
        tile = replace(tile, k=64)
    room = (target.shared_bytes // sharing - 1024) // (tile.k * itemsize)  # in rows of either operand
    stages = (room - tile.m) // tile.n if tile.ahead else room // (tile.m + tile.n)
    return replace(tile, stages=min(tile.stages, max(stages, 2)), sharing=sharing)


def matmul(
    x: Tensor,
    weight: Tensor,
    target: Target,
    *,
    partial: bool = False,
    activation: str | None = None,
    rows: Tensor | None = None,
    out: Tensor | None = None,
    scale: float = 1.0,
) -> Tensor:
    """`x[rows] @ weight.T` in fp32; with `partial`, as [parts, M, N] to be added in order; with `activation`, gated."""
    m, (n, k) = len(x if rows is None else rows), weight.shape
    count = segments(n, k, target) if partial else 1
    tile = choose_tile(m, n, k, count, weight.itemsize, target)
    parts = count if tile.split else 1
    if out is None and activation:
        out = x.new_empty(m, n // 2)
    elif out is None:
        out = x.new_empty((parts, m, n) if partial else (m, n), dtype=torch.float32)
    _matmul[triton.cdiv(m, tile.m) * triton.cdiv(n, tile.n), parts](
        x,
        rows,
        weight,
        out,
        m,
        # In elements of a row. The down projection follows no small kernel, and many rows are not bound by memory.
        4 * PREFETCH_BYTES // (weight.itemsize * n * parts) if m <= 128 and k < 2 * n else 0,
        None if scale == 1 else float(scale),
        N=n,
        K=k,
        SEGMENT=triton.cdiv(k, 128 * count) * 128,
        OWN_SEGMENTS=count // parts,
        ACTIVATION=activation,
        BLOCK_M=tile.m,
        BLOCK_N=tile.n,
        BLOCK_K=tile.k,
        AHEAD=tile.ahead,
        # The MLP's successors take each program's place as it ends. After the shorter products that measures slower.
        EARLY=activation is not None or (tile.ahead and k >= 2 * n),
        num_warps=tile.warps,
        num_stages=tile.stages,
        maxnreg=min(2048 // (tile.sharing * tile.warps) // 8 * 8, 255),
        **target.overlap,
    )
    return out


@triton.jit
def load_sum(pointers: tl.tensor, mask: tl.tensor, stride: tl.tensor, parts: tl.tensor) -> tl.tensor:
    """Finishes a `partial` product. `parts` is no constant, so that one build, with one rounding, serves every step."""
    total = tl.load(pointers, mask, 0.0)
    for part in tl.static_range(1, MAX_SEGMENTS):
        total += tl.load(pointers + tl.minimum(part, parts - 1) * stride, tl.where(part < parts, mask, False), 0.0)
    return total
