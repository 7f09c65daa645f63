"""A product with a weight matrix on the CPU's kernels, outside a step, that autograd can differentiate."""

from typing import Any

import torch
from torch import Tensor

from latentfuse_kernels import Ops
from latentfuse_kernels.cpu import CpuOps
from latentfuse_kernels.matrix import Matrix

MANY_ROWS = 64  # below this a CPU's kernel is faster than torch, and its bits do not depend on the threads


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32, without a whole fp32 copy of the weights `b`."""
    tracked = torch.is_grad_enabled() and (a.requires_grad or b.requires_grad)
    return (CpuOps() if b.is_cpu and not tracked else Ops()).back_project(a, Matrix(b.contiguous()))


class Linear(torch.autograd.Function):
    """Gives `forward(x, weight)`, a fast way to `x @ weight.T` for [rows, inputs] `x`, that product's gradients."""

    @staticmethod
    def forward(ctx: Any, forward: Any, x: Tensor, weight: Tensor) -> Tensor:
        ctx.dtype = x.dtype
        ctx.save_for_backward(x if weight.requires_grad else None, weight)
        return forward(x, weight)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, Tensor | None, Tensor | None]:
        x, weight = ctx.saved_tensors
        _, for_x, for_weight = ctx.needs_input_grad
        return (
            None,
            _product_of_used_rows(gradient, weight).to(ctx.dtype) if for_x else None,
            _product(gradient.T, x).to(weight.dtype) if for_weight else None,
        )


def _product_of_used_rows(gradient: Tensor, weight: Tensor) -> Tensor:
    """A loss often reads a few positions' logits among many. A GPU would have to be waited for to say which."""
    if not gradient.is_cpu or torch.is_grad_enabled():
        return _product(gradient, weight)
    [used] = ((gradient.amax(1) != 0) | (gradient.amin(1) != 0)).nonzero(as_tuple=True)
    if len(used) in (0, len(gradient)):
        return _product(gradient, weight)
    rows = _product(gradient[used], weight)
    return rows.new_zeros(len(gradient), rows.shape[1]).index_copy_(0, used, rows)


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`, for a gradient `a`, which may be far too small or too large for float16."""
    # Without bf16 instructions, torch's 16-bit product is many times slower than widening.
    native = b.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    return a.to(b.dtype) @ b if len(a) >= MANY_ROWS and (native or b.dtype == torch.float32) else wide_product(a, b)
