"""Products with a weight matrix outside a step: forward on the engine's kernels, and backward in torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse_kernels import Ops

BLOCK = 1 << 20  # weights that are widened at a time, so that they stay in cache
GPU_BLOCK = 1 << 24  # and so that a block outlasts its launch
FEW_ROWS = 16


def project(ops: Ops, x: Tensor, weight: Tensor) -> Tensor:
    """`x @ weight.T` in fp32, for [rows, inputs] `x`."""
    with torch.cuda.device_of(x):
        return ops.logits(x.contiguous(), torch.arange(len(x), dtype=torch.int32, device=x.device), weight)


def wide_product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b` in fp32, without a whole fp32 copy of the weights `b`."""
    if b.is_cuda and b.dtype == torch.bfloat16:  # not float16, in which a small `a` would vanish
        return torch.mm(a.bfloat16(), b, torch.float32)
    rows = max((BLOCK if b.is_cpu else GPU_BLOCK) // b.shape[1], 1)
    total = a.new_zeros(len(a), b.shape[1], dtype=torch.float32)
    for left, right in zip(a.float().split(rows, 1), b.split(rows), strict=True):
        total.addmm_(left, right.float())
    return total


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
            _product(gradient, weight).to(ctx.dtype) if for_x else None,
            _product(gradient.T, x).to(weight.dtype) if for_weight else None,
        )


def _product(a: Tensor, b: Tensor) -> Tensor:
    """`a @ b`. Without bf16 instructions, torch's 16-bit product on a CPU is many times slower than widening."""
    native = b.is_cpu and b.dtype == torch.bfloat16 and torch.cpu.get_capabilities().get("avx512_bf16")
    if not b.is_cpu or b.dtype == torch.float32 or native:
        return a.to(b.dtype) @ b
    if len(a) <= FEW_ROWS and not torch.is_grad_enabled():
        # A weighted sum of b's rows, which widens them in registers: twice as fast as `wide_product` at 9 rows.
        every_row = torch.arange(len(b), device=b.device).expand(len(a), -1)
        return F.embedding_bag(every_row, b.detach(), mode="sum", per_sample_weights=a.to(b.dtype))
    return wide_product(a, b)
