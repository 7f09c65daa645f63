"""Logits to their top k, with no softmax tensor and no sort.

One pass summarises each block of a row by its best token and its mass. Then a program a row takes the best of the
summaries k times, each time reading only that block again.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 1024
NOTHING = tl.constexpr(-(2**63) + 1)  # ranks below every token


@triton.jit
def rank(values: tl.tensor, ids: tl.tensor) -> tl.tensor:
    """One int64 that orders tokens by value, and equals by lowest id."""
    bits = tl.where(values == 0, 0.0, values).to(tl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.int64) << 32 | (0x7FFFFFFF - ids).to(tl.int64)


@triton.jit
def unrank(ranks: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    bits = (ranks >> 32).to(tl.int32)
    return (bits ^ ((bits >> 31) & 0x7FFFFFFF)).to(tl.float32, bitcast=True), 0x7FFFFFFF - ranks.to(tl.int32)


@triton.jit
def load_block(row_ptr: tl.tensor, block: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    ids = block * BLOCK + tl.arange(0, BLOCK)
    return tl.load(row_ptr + ids, ids < V, float("-inf")), ids


@triton.jit
def summarise(values: tl.tensor, ids: tl.tensor, best_ptr: tl.tensor, mass_ptr: tl.tensor) -> None:
    best = tl.max(rank(values, ids))
    tl.store(best_ptr, best)
    tl.store(mass_ptr, tl.sum(tl.exp(values - tl.maximum(unrank(best)[0], -3e38))))


@triton.jit
def load_summaries(
    best_ptr: tl.tensor, mass_ptr: tl.tensor, BLOCKS: tl.constexpr, PADDED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """Each block's best rank, the row's largest value, the row's mass relative to it, and whether that is finite."""
    blocks = tl.arange(0, PADDED)
    bests = tl.load(best_ptr + blocks, blocks < BLOCKS, NOTHING)
    peak = unrank(tl.max(bests))[0]
    masses = tl.load(mass_ptr + blocks, blocks < BLOCKS, 0.0) * tl.exp(unrank(bests)[0] - peak)
    mass = tl.sum(tl.where(blocks < BLOCKS, masses, 0.0))
    return bests, peak, mass, mass >= 0.5


@triton.jit
def runner_up(
    row_ptr: tl.tensor, best: tl.tensor, divisor: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> tl.tensor:
    """The rank that follows `best` in its block."""
    values, ids = load_block(row_ptr, unrank(best)[1] // BLOCK, V, BLOCK)
    ranks = rank(tl.div_rn(values, divisor), ids)
    return tl.max(tl.where(ranks < best, ranks, NOTHING))


@triton.jit
def _summarise(
    logits_ptr: tl.tensor, best_ptr: tl.tensor, mass_ptr: tl.tensor, V: tl.constexpr, BLOCK: tl.constexpr
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values, ids = load_block(logits_ptr + row * V, block, V, BLOCK)
    place = row * tl.num_programs(1) + block
    summarise(values, ids, best_ptr + place, mass_ptr + place)


@triton.jit(do_not_specialize=["k"])
def _select(
    logits_ptr: tl.tensor,
    best_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    logprobs_ptr: tl.tensor,
    ids_ptr: tl.tensor,
    k: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row = tl.program_id(0).to(tl.int64)
    bests, peak, mass, finite = load_summaries(best_ptr + row * BLOCKS, mass_ptr + row * BLOCKS, BLOCKS, PADDED)
    for place in range(k):
        best = tl.max(bests)
        value, token = unrank(best)
        tl.store(logprobs_ptr + row * k + place, tl.where(finite, value - peak - tl.log(mass), float("nan")))
        tl.store(ids_ptr + row * k + place, tl.where(finite, token, -1))
        if finite and place + 1 < k:
            following = runner_up(logits_ptr + row * V, best, tl.full((), 1.0, tl.float32), V, BLOCK)
            bests = tl.where(bests == best, following, bests)


def summaries(logits: Tensor) -> tuple[Tensor, Tensor]:
    """Room for each block's best rank and mass."""
    shape = (len(logits), triton.cdiv(logits.shape[1], BLOCK))
    return logits.new_empty(shape, dtype=torch.int64), logits.new_empty(shape)


def top_k(logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    best, mass = summaries(logits)
    logprobs, ids = logits.new_empty(rows, k), logits.new_empty(rows, k, dtype=torch.int32)
    _summarise[best.shape](logits, best, mass, V=vocabulary, BLOCK=BLOCK, num_warps=2)
    padded = triton.next_power_of_2(best.shape[1])
    _select[(rows,)](logits, best, mass, logprobs, ids, k, V=vocabulary, BLOCK=BLOCK, PADDED=padded)
    return logprobs, ids
