"""Logits to a sampled token, by the Gumbel-max rule, with no softmax tensor and no sort.

The best noisy token of a superset of the kept tokens is the answer if it is kept itself. If it is not, nothing at
or below its logit is, which raises the floor for the next try. Most rows need one try.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import Draws
from latentfuse_kernels.gpu.noise import gumbel
from latentfuse_kernels.gpu.top_k import (
    BLOCK,
    NOTHING,
    load_block,
    load_summaries,
    rank,
    runner_up,
    summaries,
    summarise,
    unrank,
)

_DRAWS = ["keys_ptr", "counters_ptr", "temperature_ptr"]


@triton.jit(do_not_specialize_on_alignment=_DRAWS)
def _summarise_noisy(
    logits_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    best_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    noisy_ptr: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    values, ids = load_block(logits_ptr + row * V, block, V, BLOCK)
    values = tl.div_rn(values, tl.load(temperature_ptr + row))
    place = row * tl.num_programs(1) + block
    summarise(values, ids, best_ptr + place, mass_ptr + place)
    noise = gumbel(tl.load(keys_ptr + row), block, tl.load(counters_ptr + row), BLOCK)
    tl.store(noisy_ptr + place, tl.max(rank(values + noise, ids)))


@triton.jit
def _mass_above(
    row_ptr: tl.tensor, level: tl.tensor, peak: tl.tensor, temperature: tl.tensor, V: tl.constexpr
) -> tl.tensor:
    WIDE: tl.constexpr = 8192
    mass = tl.zeros((WIDE,), tl.float32)
    for block in range((V + WIDE - 1) // WIDE):
        values = tl.div_rn(load_block(row_ptr, block, V, WIDE)[0], temperature)
        mass += tl.where(values > level, tl.exp(values - peak), 0.0)
    return tl.sum(mass)


@triton.jit
def _replace(ranks_ptr: tl.tensor, old: tl.tensor, new: tl.tensor, BLOCK: tl.constexpr) -> None:
    """Change a block's summary in memory: Triton 3.6 crashes on some `while` loops that carry a tensor."""
    tl.debug_barrier()
    tl.store(ranks_ptr + unrank(old)[1] // BLOCK, new)
    tl.debug_barrier()


@triton.jit(do_not_specialize_on_alignment=[*_DRAWS, "top_k_ptr", "top_p_ptr"])
def _draw(
    logits_ptr: tl.tensor,
    keys_ptr: tl.tensor,
    counters_ptr: tl.tensor,
    temperature_ptr: tl.tensor,
    best_ptr: tl.tensor,
    mass_ptr: tl.tensor,
    noisy_ptr: tl.tensor,
    top_k_ptr: tl.tensor,
    top_p_ptr: tl.tensor,
    tokens_ptr: tl.tensor,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
    PADDED: tl.constexpr,
) -> None:
    BLOCKS: tl.constexpr = (V + BLOCK - 1) // BLOCK
    row, blocks = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED)
    row_ptr, temperature = logits_ptr + row * V, tl.load(temperature_ptr + row)
    top_k, top_p = tl.load(top_k_ptr + row), tl.load(top_p_ptr + row)
    bests, peak, mass, searching = load_summaries(best_ptr + row * BLOCKS, mass_ptr + row * BLOCKS, BLOCKS, PADDED)
    floor = tl.full((), NOTHING, tl.int64)  # tokens that rank above it are still in the running
    if searching and top_k > 0 and top_k < V:
        best, mass, taken, level = tl.max(bests), tl.zeros((), tl.float32), tl.zeros((), tl.int32), peak
        while (taken < top_k or unrank(best)[0] == level) and unrank(best)[0] > float("-inf"):  # with its equals
            level = unrank(best)[0]
            mass, taken, floor = mass + tl.exp(level - peak), taken + 1, best - 1
            _replace(best_ptr + row * BLOCKS, best, runner_up(row_ptr, best, temperature, V, BLOCK), BLOCK)
            best = tl.max(tl.load(best_ptr + row * BLOCKS + blocks, blocks < BLOCKS, NOTHING))

    token = tl.full((), -1, tl.int32)
    while searching:
        # A block's noisy summary is a bound on its tokens that are still in the running.
        bound = tl.max(tl.load(noisy_ptr + row * BLOCKS + blocks, bests > floor, NOTHING))
        token = unrank(bound)[1]
        value = tl.div_rn(tl.load(row_ptr + token), temperature)
        if rank(value, token) > floor:
            searching = top_p < 1.0 and value < peak
            if searching:
                searching = _mass_above(row_ptr, value, peak, temperature, V) >= top_p * mass
                floor = rank(value, tl.zeros((), tl.int32))
        else:
            values, ids = load_block(row_ptr, token // BLOCK, V, BLOCK)
            values = tl.div_rn(values, temperature)
            noise = gumbel(tl.load(keys_ptr + row), token // BLOCK, tl.load(counters_ptr + row), BLOCK)
            ranks = tl.where(rank(values, ids) > floor, rank(values + noise, ids), NOTHING)
            _replace(noisy_ptr + row * BLOCKS, bound, tl.max(ranks), BLOCK)
    tl.store(tokens_ptr + row, token)


def sample(logits: Tensor, draws: Draws) -> Tensor:
    logits, (rows, vocabulary) = logits.contiguous(), logits.shape
    best, mass = summaries(logits)
    tokens = logits.new_empty(rows, dtype=torch.int32)
    common = (logits, draws.keys, draws.counters, draws.temperature, best, mass, torch.empty_like(best))
    _summarise_noisy[best.shape](*common, V=vocabulary, BLOCK=BLOCK)
    padded = triton.next_power_of_2(best.shape[1])
    room = {"num_warps": 16, "maxnreg": 128}  # left to itself, ptxas may spill to fit a second program
    _draw[(rows,)](*common, draws.top_k, draws.top_p, tokens, V=vocabulary, BLOCK=BLOCK, PADDED=padded, **room)
    return tokens
