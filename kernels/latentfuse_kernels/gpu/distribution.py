"""Logits to their whole softmax and its entropy. Blocks are cut by the vocabulary alone, and added in order."""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.gpu.top_k import BLOCK, load_block, load_summaries, summaries, summarise
from latentfuse_kernels.reference import SOFTMAX_FLOOR


@triton.jit
def _summarise(
    logits_ptr: tl.tensor,
    best_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    coldness: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values, ids = load_block(logits_ptr + row * V, block, V, BLOCK)
    place = row * tl.num_programs(1) + block
    summarise(values * coldness, ids, best_ptr + place, mass_ptr + place)


@triton.jit
def _normalise(
    logits_ptr: tl.tensor,
    best_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    out_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    coldness: tl.tensor,
    FLOOR: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    _, peak, mass, finite = load_summaries(best_ptr + row * BLOCKS, mass_ptr + row * BLOCKS, BLOCKS, PADDED)
    values, ids = load_block(logits_ptr + row * V, block, V, BLOCK)
    below = values * coldness - peak
    shares = tl.where(finite, tl.where(below < FLOOR, 0.0, tl.exp(below) / mass), float("nan"))
    tl.store(out_ptr + row * V + ids, shares, ids < V)
    tl.store(parts_ptr + row * BLOCKS + block, tl.sum(shares * (tl.log(mass) - tl.maximum(below, FLOOR))))


@triton.jit
def _add_blocks(parts_ptr: tl.tensor, out_ptr: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr) -> None:
    row, blocks = tl.program_id(0), tl.arange(0, PADDED)
    tl.store(out_ptr + row, tl.sum(tl.load(parts_ptr + row * BLOCKS + blocks, blocks < BLOCKS, 0.0)))


def softmax(logits: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
    logits, (rows, vocabulary), coldness = logits.contiguous(), logits.shape, 1 / temperature
    best, mass = summaries(logits)
    out, parts, entropy = logits.new_empty(logits.shape), logits.new_empty(best.shape), logits.new_empty(rows)
    sizes, padded = {"V": vocabulary, "BLOCK": BLOCK}, triton.next_power_of_2(best.shape[1])
    _summarise[best.shape](logits, best, mass, coldness, **sizes, num_warps=2)
    _normalise[best.shape](logits, best, mass, out, parts, coldness, SOFTMAX_FLOOR, **sizes, PADDED=padded)
    _add_blocks[(rows,)](parts, entropy, BLOCKS=best.shape[1], PADDED=padded, num_warps=1)
    return out, entropy
