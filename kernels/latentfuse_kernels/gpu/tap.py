"""A tap on the residual stream: edits some of its rows, norms those again, and can copy it out."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Norm
from latentfuse_kernels.gpu.norm import normalised
from latentfuse_kernels.gpu.target import Target, start_next, wait


@triton.jit(do_not_specialize_on_alignment=["codes_ptr"])
def _tap(
    stream_ptr: tl.tensor,
    codes_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    copy_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    x_ptr: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside, places = columns < H, tl.program_id(0) * H + columns
    code = tl.load(codes_ptr + tl.program_id(0))
    wait(PDL)
    row = tl.load(stream_ptr + places, inside, 0.0).to(tl.float32)
    if code != 0:
        vector = tl.load(vectors_ptr + (tl.abs(code) - 1).to(tl.int64) * H + columns, inside, 0.0)
        row = tl.where(code > 0, row + vector, vector)
        tl.store(stream_ptr + places, row, inside)
        if weight_ptr is not None:
            scale = offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
            tl.store(x_ptr + places, normalised(row, eps, H) * scale, inside)
    if copy_ptr is not None:
        tl.store(copy_ptr + places, row, inside)


def tap(
    stream: Tensor, codes: Tensor, vectors: Tensor, read: bool, norm: Norm | None, x: Tensor, target: Target
) -> Tensor | None:
    rows, hidden = stream.shape
    copy, block = stream.new_empty(rows, hidden, dtype=torch.float32) if read else None, triton.next_power_of_2(hidden)
    _tap[(rows,)](
        stream,
        codes,
        vectors,
        copy,
        norm and norm.weight,
        norm and x,
        norm and norm.eps,
        norm and norm.offset,
        H=hidden,
        BLOCK=block,
        num_warps=min(max(block // 256, 1), 16),
        **target.overlap,
    )
    return copy
