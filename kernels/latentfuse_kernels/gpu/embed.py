"""Tokens and vectors into the residual stream."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.quantise import TURN, rotated
from latentfuse_kernels.matrix import Matrix


@triton.jit
def _embed(
    tokens_ptr: tl.tensor,
    table_ptr: tl.tensor,
    units_ptr: tl.tensor,
    vectors_ptr: tl.tensor,
    out_ptr: tl.tensor,
    table_scale: tl.tensor,
    scale: tl.tensor,
    H: tl.constexpr,
    DTYPE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, columns = tl.program_id(0), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    token, inside = tl.load(tokens_ptr + row).to(tl.int64), columns < H
    if token >= 0:
        if units_ptr is None:
            x = tl.load(table_ptr + token * H + columns, inside).to(tl.float32) * table_scale
        else:
            PADDED: tl.constexpr = (H + TURN - 1) // TURN * TURN
            x = rotated(tl.load(table_ptr + token * PADDED + columns, columns < PADDED, 0).to(tl.float32))
            x = x * tl.load(units_ptr + token) * table_scale
    else:
        x = tl.load(vectors_ptr + (-1 - token) * H + columns, inside)
    x = x.to(DTYPE).to(tl.float32)
    tl.store(out_ptr + row * H + columns, x if scale is None else x * scale, inside)


def embed(tokens: Tensor, table: Matrix, vectors: Tensor, scale: float = 1.0) -> Tensor:
    hidden, scales = table.inputs, (float(table.scale), None if scale == 1 else float(scale))
    out = tokens.new_empty(len(tokens), hidden, dtype=torch.float32)
    dtype = getattr(tl, str(table.dtype).removeprefix("torch."))
    _embed[len(tokens), triton.cdiv(hidden, 1024)](
        tokens, table.data, table.units, vectors, out, *scales, H=hidden, DTYPE=dtype, BLOCK=1024
    )
    return out
