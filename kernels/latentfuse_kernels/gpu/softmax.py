"""Attention's arithmetic, which every kernel that attends shares so that a row gets the same bits from each.

Nothing here depends on how a tile is spread over threads. Kernels that call it launch with `EXACT`.
"""

import math

import triton
import triton.language as tl

from latentfuse_kernels.arguments import Attention

EXACT = {"enable_fp_fusion": False}  # or the compiler would fuse a product and a sum in one kernel and not in another
UNSEEN = tl.constexpr(-1e30)


def score_scale(layer: Attention) -> float:
    """The `scale` of `attend_chunk`, whose softmax is in base 2."""
    return layer.scale * math.log2(math.e)


@triton.jit
def attend_chunk(
    q: tl.tensor, k: tl.tensor, v: tl.tensor, distance: tl.tensor, scale: tl.tensor, WINDOW: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """For at most 128 keys, each `distance` behind its query: the result, and log2 of the softmax's denominator."""
    visible = distance >= 0 if WINDOW is None else (distance >= 0) & (distance < WINDOW)
    scores = tl.where(visible, tl.dot(q, tl.trans(k), input_precision="ieee") * scale, UNSEEN)
    best = tl.max(scores, 1, keep_dims=True)
    shares = tl.exp2(scores - best)
    # Added in fixed point, where order does not matter: the bits of 1 + share count units of 2^-23 up from those of 1.
    units = tl.sum((1.0 + shares).to(tl.int32, bitcast=True) - 0x3F800000, 1, keep_dims=True)
    total = units.to(tl.float32) * 2.0**-23
    return tl.dot(shares.to(v.dtype), v, input_precision="ieee") * (1.0 / total), best + tl.log2(total)


@triton.jit
def merge_chunk(
    mixed: tl.tensor, total: tl.tensor, best: tl.tensor, result: tl.tensor, weight: tl.tensor
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Takes in the next chunk; `mixed / total` is the answer so far. One in which a row saw no key changes nothing."""
    higher = tl.maximum(best, weight)
    share, fade = tl.exp2(weight - higher), tl.exp2(best - higher)
    return tl.fma(mixed, fade, result * share), tl.fma(total, fade, share), higher
