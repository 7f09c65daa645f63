"""Finishes a split matrix product, for a reader that does not add its parts itself."""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.matmul import load_sum
from latentfuse_kernels.gpu.target import Target, start_next, wait


@triton.jit(do_not_specialize=["size", "parts"])
def _add_parts(
    parts_ptr: tl.tensor, out_ptr: tl.tensor, size: tl.tensor, parts: tl.tensor, BLOCK: tl.constexpr, PDL: tl.constexpr
) -> None:
    start_next(PDL)
    places = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    wait(PDL)
    tl.store(out_ptr + places, load_sum(parts_ptr + places, places < size, size.to(tl.int64), parts), places < size)


def add_parts(parts: Tensor, target: Target) -> Tensor:
    out = parts.new_empty(parts.shape[1:])
    _add_parts[(triton.cdiv(out.numel(), 512),)](parts, out, out.numel(), len(parts), BLOCK=512, **target.overlap)
    return out
