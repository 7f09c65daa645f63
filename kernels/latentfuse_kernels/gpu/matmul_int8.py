"""Matrix products in int8. They are cut and tiled as those of matmul.py are, so a row's result is its own."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.matmul import activated, segments
from latentfuse_kernels.gpu.quantise import TURN, Quantised, store_quantised
from latentfuse_kernels.gpu.softmax import EXACT
from latentfuse_kernels.gpu.target import Target, start_next, wait
from latentfuse_kernels.matrix import Matrix


@triton.jit
def sum_runs(
    w_rows: tl.tensor,
    x_ptr: tl.tensor,
    x_units_ptr: tl.tensor,
    x_rows: tl.tensor,
    live: tl.tensor,
    first: tl.tensor,
    K: tl.constexpr,
    LENGTH: tl.constexpr,
    RUN: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tensor:
    """[weight rows, x rows]: LENGTH inputs from `first`, in the weights' units. Each run's sum is exact."""
    RUNS: tl.constexpr = (K + RUN - 1) // RUN
    total, k = tl.zeros((w_rows.shape[0], x_rows.shape[0]), tl.float32), tl.arange(0, RUN)
    for start in range(0, LENGTH, STEP):
        for offset in tl.static_range(0, STEP, RUN):
            at = first + start + offset
            real = live if K % LENGTH == 0 else tl.where(at < K, live, False)
            w_ptrs = w_rows[:, None] + at + k[None, :]
            w = tl.load(w_ptrs) if K % LENGTH == 0 else tl.load(w_ptrs, (at + k < K)[None, :], 0)
            x = tl.load(x_ptr + x_rows[None, :] * (RUNS * RUN) + at + k[:, None], real[None, :], 0)
            units = tl.load(x_units_ptr + x_rows * RUNS + at // RUN, real, 0.0)
            total = tl.fma(tl.dot(w, x, out_dtype=tl.int32).to(tl.float32), units[None, :], total)
    return total


@triton.jit(do_not_specialize=["M"], do_not_specialize_on_alignment=["rows_ptr"])
def _matmul_int8(
    x_ptr: tl.tensor,
    x_units_ptr: tl.tensor,
    rows_ptr: tl.tensor,
    w_ptr: tl.tensor,
    w_units_ptr: tl.tensor,
    out_ptr: tl.tensor,
    out_whole_ptr: tl.tensor,
    out_units_ptr: tl.tensor,
    M: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    K: tl.constexpr,
    RUN: tl.constexpr,
    SEGMENT: tl.constexpr,
    OWN_SEGMENTS: tl.constexpr,
    ACTIVATION: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    STEP: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    tiles_m = tl.cdiv(M, BLOCK_M)
    tile_n, split = tl.program_id(0) // tiles_m, tl.program_id(1)
    n = tl.minimum(tile_n * BLOCK_N + tl.arange(0, BLOCK_N), N - 1)
    if ACTIVATION is not None:  # gate and up rows alternate in a tile
        n = n // 2 + n % 2 * (N // 2)
    w_rows, w_units = w_ptr + n.to(tl.int64) * K, tl.load(w_units_ptr + n)[:, None] * scale
    m = tl.program_id(0) % tiles_m * BLOCK_M + tl.arange(0, BLOCK_M) + wait(PDL)
    x_rows = m if rows_ptr is None else tl.load(rows_ptr + m, m < M, 0)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for segment in range(OWN_SEGMENTS):
        first = (split + segment) * SEGMENT
        part = sum_runs(w_rows, x_ptr, x_units_ptr, x_rows, m < M, first, K, SEGMENT, RUN, STEP) * w_units
        total = part if OWN_SEGMENTS == 1 else total + part
    start_next(PDL)

    result = activated(tl.trans(total), ACTIVATION).to(out_ptr.dtype.element_ty)
    WIDTH: tl.constexpr = N if ACTIVATION is None else N // 2
    columns, live = (tile_n * result.shape[1] + tl.arange(0, result.shape[1]))[None, :], (m < M)[:, None]
    tl.store(out_ptr + (split * M + m)[:, None].to(tl.int64) * WIDTH + columns, result, live & (columns < WIDTH))
    if out_whole_ptr is not None:  # the tile is one turn wide
        runs = m[:, None] * ((WIDTH + TURN - 1) // TURN) + tile_n
        store_quantised(tl.where(columns < WIDTH, result, 0.0), out_whole_ptr, out_units_ptr, runs, live)


def matmul(
    x: Quantised,
    weight: Matrix,
    target: Target,
    *,
    out: Tensor | None = None,
    activation: str | None = None,
    rows: Tensor | None = None,
    quantised: Quantised | None = None,
) -> Tensor:
    """As matmul.py's, which with no `out` is `partial`. A gated product also fills `quantised`, in runs of a turn."""
    m, n, k, run = len(x.whole if rows is None else rows), len(weight), weight.data[0].numel(), x.run
    count = segments(n, k, target) if out is None and run == TURN.value else 1
    block_m = min(max(16, triton.next_power_of_2(m)), 128 if run > TURN.value and rows is None else 64)
    block_n, parts = 128 if activation or m > 64 else 64, count if m <= 256 else 1
    step = max(run, 128)
    if out is None:
        out = x.units.new_empty(parts, m, n, dtype=torch.float32)
    # Few rows are bound by memory, which needs many loads in flight. Small tiles share a multiprocessor.
    room = target.shared_bytes // (1 if run > TURN.value else 2) - 4096
    block_m //= 2 if 2 * (block_m + block_n) * step > target.shared_bytes - 4096 else 1
    _matmul_int8[triton.cdiv(m, block_m) * triton.cdiv(n, block_n), parts](
        *(*x, rows, weight.data, weight.units, out, *(quantised or (None, None)), m, float(weight.scale)),
        N=n,
        K=k,
        RUN=run,
        SEGMENT=triton.cdiv(k, step * count) * step,
        OWN_SEGMENTS=count // parts,
        ACTIVATION=activation,
        BLOCK_M=block_m,
        BLOCK_N=block_n,
        STEP=step,
        num_warps=block_n // 16,
        num_stages=min(max(room // ((block_m + block_n) * step), 2), 8),
        **target.overlap | EXACT,
    )
    return out
