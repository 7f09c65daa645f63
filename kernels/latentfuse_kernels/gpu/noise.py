"""Seeded draws, equal to `philox`'s, and the perturbation and update of latents that regenerate them."""

import torch
import triton
import triton.language as tl
from torch import Tensor

BLOCK = 256


@triton.jit
def _unit(word: tl.tensor) -> tl.tensor:
    return ((word >> 9).to(tl.float32) + 0.5) * (1.0 / 8388608)


@triton.jit
def _blocks(key: tl.tensor, index: tl.tensor, counter: tl.tensor, sample: tl.tensor) -> tuple[tl.tensor, ...]:
    zeros = tl.zeros_like(index)
    return tl.philox(key, index, zeros + counter, zeros + sample, zeros)


@triton.jit
def _normal(key: tl.tensor, index: tl.tensor, counter: tl.tensor, sample: tl.tensor) -> tl.tensor:
    first, second, _, _ = _blocks(key, index, counter, sample)
    # cos(2 pi u) as the sine's series on [-pi/2, pi/2]: the library's cosine needs a stack, for huge angles.
    x = 6.283185307179586 * (tl.abs(_unit(second) - 0.5) - 0.25)
    series = 1.0 - x * x / 110
    for n in tl.static_range(8, 0, -2):
        series = 1.0 - x * x * (1.0 / (n * (n + 1))) * series
    return tl.sqrt(-2.0 * tl.log(_unit(first))) * x * series


@triton.jit
def gumbel(key: tl.tensor, block: tl.tensor, counter: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """The draws for the tokens from `block * SIZE` on."""
    a, b, c, d = _blocks(key, block * (SIZE // 4) + tl.arange(0, SIZE // 4), counter, 0)
    return -tl.log(-tl.log(_unit(tl.interleave(tl.interleave(a, c), tl.interleave(b, d)))))


@triton.jit(do_not_specialize=["size", "key", "step"])
def _perturb(
    latents_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    sigma: tl.tensor,
    key: tl.int64,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index, sample = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK), tl.program_id(1)
    moved = tl.load(latents_ptr + index, index < size) + sigma * _normal(key, index, step, sample)
    tl.store(out_ptr + sample * size + index, moved, index < size)


@triton.jit(do_not_specialize=["size", "samples", "key", "step"], do_not_specialize_on_alignment=["weights_ptr"])
def _update(
    latents_ptr: tl.tensor,
    weights_ptr: tl.tensor,
    out_ptr: tl.tensor,
    size: tl.tensor,
    samples: tl.tensor,
    key: tl.int64,
    step: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    move = tl.zeros((BLOCK,), tl.float32)
    for sample in range(samples):
        move += tl.load(weights_ptr + sample) * _normal(key, index, step, sample)
    tl.store(out_ptr + index, tl.load(latents_ptr + index, index < size) + move, index < size)


def perturb(latents: Tensor, sigma: float, key: int, step: int, samples: int) -> Tensor:
    size, out = latents.numel(), latents.new_empty(samples, *latents.shape, dtype=torch.float32)
    _perturb[triton.cdiv(size, BLOCK), samples](latents.contiguous(), out, size, float(sigma), key, step, BLOCK=BLOCK)
    return out


def update(latents: Tensor, weights: Tensor, key: int, step: int) -> Tensor:
    size, out = latents.numel(), latents.new_empty(latents.shape, dtype=torch.float32)
    arguments = (latents.contiguous(), weights.contiguous(), out, size, len(weights), key, step)
    _update[(triton.cdiv(size, BLOCK),)](*arguments, BLOCK=BLOCK)
    return out
