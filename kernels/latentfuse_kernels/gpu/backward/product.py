"""A gradient's way back through a matrix product. Its sum is cut by the weight's shape alone, and added in order."""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.matmul import MAX_SEGMENTS, add_gradient
from latentfuse_kernels.gpu.parts import add_parts
from latentfuse_kernels.gpu.quantise import rotated
from latentfuse_kernels.gpu.target import Target
from latentfuse_kernels.matrix import Matrix

COLUMNS = 64  # a turn of int8


@triton.jit(do_not_specialize=["M"])
def _back_project(
    x_ptr: tl.tensor,
    w_ptr: tl.tensor,
    units_ptr: tl.tensor,
    out_ptr: tl.tensor,
    M: tl.tensor,
    scale: tl.tensor,
    N: tl.constexpr,
    STORED: tl.constexpr,
    K: tl.constexpr,
    STEPS: tl.constexpr,
    BLOCK_M: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_K: tl.constexpr,
) -> None:
    m = (tl.program_id(0) * BLOCK_M + tl.arange(0, BLOCK_M)).to(tl.int64)[None, :]
    n, part = (tl.program_id(1) * BLOCK_N + tl.arange(0, BLOCK_N))[:, None], tl.program_id(2)
    total = tl.zeros((BLOCK_N, BLOCK_M), tl.float32)
    for step in range(STEPS):
        k = (part * STEPS + step) * BLOCK_K + tl.arange(0, BLOCK_K)
        w = tl.load(w_ptr + k.to(tl.int64)[None, :] * STORED + n, (k < K)[None, :] & (n < STORED), 0)
        x = tl.load(x_ptr + m * K + k[:, None], (k < K)[:, None] & (m < M), 0.0)
        if units_ptr is not None:
            x *= tl.load(units_ptr + k, k < K, 0.0)[:, None]
        total = add_gradient(w, x, total)
    if units_ptr is not None:
        total = tl.trans(rotated(tl.trans(total)))
    tl.store(out_ptr + (part * M + m) * N + n, total * scale, (m < M) & (n < N))


def back_project(x: Tensor, weight: Matrix, target: Target) -> Tensor:
    m, k, n = len(x), len(weight), weight.inputs
    tiles, depth = triton.cdiv(n, COLUMNS), 32 if weight.data.itemsize == 4 else 64
    # Enough parts that few rows still give each multiprocessor a few programs.
    parts = min(triton.cdiv(3 * target.multiprocessors, tiles), triton.cdiv(k, 512), MAX_SEGMENTS.value)
    out, rows = x.new_empty(parts, m, n), min(max(triton.next_power_of_2(m), 16), 64)
    _back_project[triton.cdiv(m, rows), tiles, parts](
        *(x, weight.data, weight.units, out, m, float(weight.scale)),
        N=n,
        STORED=weight.data[0].numel(),
        K=k,
        STEPS=triton.cdiv(k, parts * depth),
        BLOCK_M=rows,
        BLOCK_N=COLUMNS,
        BLOCK_K=depth,
        num_stages=4 if rows < 64 else 3,
    )
    return out[0] if parts == 1 else add_parts(out, target)
