"""The gates of a gated attention, which lie after each head's q in its projection."""

from typing import Literal

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Attention
from latentfuse_kernels.gpu.target import Target, start_next, wait


@triton.jit
def _gates(
    both_ptr: tl.tensor,
    x_ptr: tl.tensor,
    at_qkv_ptr: tl.tensor,
    at_gated_ptr: tl.tensor,
    out_ptr: tl.tensor,
    WAY: tl.constexpr,
    Q: tl.constexpr,
    WIDTH: tl.constexpr,
    D: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """`i` counts the WIDTH columns of q, k and v, of which the first Q are q's."""
    start_next(PDL)
    row, i = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    in_both, in_qkv, in_q = row * (WIDTH + Q) + i + tl.minimum(i // D * D, Q), row * WIDTH + i, row * Q + i
    wait(PDL)
    if WAY == "drop":
        tl.store(out_ptr + in_qkv, tl.load(both_ptr + in_both, i < WIDTH), i < WIDTH)
    else:
        x, gate = tl.load(x_ptr + in_q, i < Q, 0.0).to(tl.float32), tl.load(both_ptr + in_both + D, i < Q, 0.0)
        if WAY == "apply":
            tl.store(out_ptr + in_q, x * tl.sigmoid(gate), i < Q)
        else:
            tl.store(out_ptr + in_both, tl.load(at_qkv_ptr + in_qkv, i < WIDTH), i < WIDTH)
            tl.store(out_ptr + in_both + D, x * tl.load(at_gated_ptr + in_q, i < Q, 0.0) * tl.sigmoid(-gate), i < Q)


def gates(
    way: Literal["drop", "apply", "back"], both: Tensor, layer: Attention, target: Target, *sources: Tensor
) -> Tensor:
    """`sources` are as many as the way reads of: x, the gradient at q, k and v, and that at the gated x."""
    queries, width = layer.heads * layer.head_dim, (layer.heads + 2 * layer.kv_heads) * layer.head_dim
    like = sources[0] if way == "apply" else both
    out = like.new_empty(len(both), width if way == "drop" else like.shape[1])
    _gates[len(out), triton.cdiv(queries if way == "apply" else width, 1024)](
        *(both, *(*sources, None, None, None)[:3], out),
        WAY=way,
        Q=queries,
        WIDTH=width,
        D=layer.head_dim,
        BLOCK=1024,
        **target.overlap,
    )
    return out
