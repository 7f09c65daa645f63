"""Residual add and RMS norm, which also finishes the split matrix product before it."""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Norm
from latentfuse_kernels.gpu.matmul import load_sum
from latentfuse_kernels.gpu.quantise import Quantised, store_quantised
from latentfuse_kernels.gpu.target import Target, start_next, wait


@triton.jit(do_not_specialize=["T", "parts"])
def _add_norm(
    delta_ptr: tl.tensor,
    residual_ptr: tl.tensor,
    out_ptr: tl.tensor,
    before_ptr: tl.tensor,
    weight_ptr: tl.tensor,
    whole_ptr: tl.tensor,
    units_ptr: tl.tensor,
    T: tl.tensor,
    parts: tl.tensor,
    before_eps: tl.tensor,
    before_offset: tl.tensor,
    eps: tl.tensor,
    offset: tl.tensor,
    H: tl.constexpr,
    BLOCK: tl.constexpr,
    RUN: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    columns = tl.arange(0, BLOCK)
    inside, places = columns < H, tl.program_id(0) * H + columns
    scale = offset + tl.load(weight_ptr + columns, inside, 0.0).to(tl.float32)
    if before_ptr is not None:
        before_scale = before_offset + tl.load(before_ptr + columns, inside, 0.0).to(tl.float32)
    wait(PDL)
    x = tl.load(residual_ptr + places, inside, 0.0)
    if delta_ptr is not None:
        delta = load_sum(delta_ptr + places, inside, T * H, parts)
        if before_ptr is not None:
            delta = normalised(delta, before_eps, H) * before_scale
        x += delta
        tl.store(residual_ptr + places, x, inside)
    x = (normalised(x, eps, H) * scale).to(out_ptr.dtype.element_ty)
    tl.store(out_ptr + places, x, inside)
    if whole_ptr is not None:
        RUNS: tl.constexpr = (H + RUN - 1) // RUN
        runs, x = tl.arange(0, BLOCK // RUN)[:, None], tl.reshape(tl.where(inside, x, 0.0), (BLOCK // RUN, RUN))
        store_quantised(x, whole_ptr, units_ptr, tl.program_id(0) * RUNS + runs, runs < RUNS)


@triton.jit
def normalised(x: tl.tensor, eps: tl.tensor, H: tl.constexpr) -> tl.tensor:
    """A row of H numbers and zeros, over its RMS. With no `eps`, it stays as it is."""
    if eps is not None:
        x = x * tl.rsqrt(tl.sum(x * x) / H + eps)
    return x


def add_norm(
    delta: Tensor | None,
    before: Norm | None,
    residual: Tensor,
    norm: Norm,
    target: Target,
    quantised: Quantised | None = None,
) -> Tensor:
    """Adds `delta` [parts, T, H] to `residual` in place, and returns its norm, which also goes into `quantised`."""
    rows, hidden = residual.shape
    out, block = residual.new_empty(rows, hidden, dtype=norm.weight.dtype), triton.next_power_of_2(hidden)
    run = quantised.run if quantised else 0
    _add_norm[(rows,)](
        delta,
        residual,
        out,
        before and before.weight,
        norm.weight,
        *(quantised or (None, None)),
        rows,
        0 if delta is None else len(delta),
        (before or norm).eps,
        (before or norm).offset,
        norm.eps,
        norm.offset,
        H=hidden,
        BLOCK=max(block, run),
        RUN=run,
        num_warps=min(max(block // 256, 1), 16),
        **target.overlap,
    )
    return out
