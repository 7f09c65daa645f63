"""Activations on their way into int8, as int8.py defines it. The kernels that make them call `store_quantised`."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels import int8
from latentfuse_kernels.gpu.target import Target, start_next, wait

TURN, LEAST = tl.constexpr(int8.TURN), tl.constexpr(int8.LEAST)


class Quantised(NamedTuple):
    whole: Tensor  # [T, runs * run] int8
    units: Tensor  # [T, runs] fp32

    @classmethod
    def empty(cls, x: Tensor, run: int) -> "Quantised":
        runs = triton.cdiv(x.shape[1], run)
        return cls(x.new_empty(len(x), runs * run, dtype=torch.int8), x.new_empty(len(x), runs, dtype=torch.float32))

    @property
    def run(self) -> int:
        return self.whole.shape[1] // self.units.shape[1]


@triton.jit
def _butterflies(x: tl.tensor, STRIDE: tl.constexpr) -> tl.tensor:
    pairs = tl.reshape(x, (x.numel // (2 * STRIDE), 2, STRIDE))
    high = tl.arange(0, 2)[None, :, None] == 1
    sums, differences = tl.sum(pairs, 1, keep_dims=True), tl.sum(tl.where(high, -pairs, pairs), 1, keep_dims=True)
    return tl.reshape(tl.where(high, differences, sums), x.shape)


@triton.jit
def rotated(x: tl.tensor) -> tl.tensor:
    """Along the last axis of an fp32 tile, which must be whole turns."""
    for level in tl.static_range(6):
        x = _butterflies(x, 1 << level)
    return x


@triton.jit
def store_quantised(x: tl.tensor, whole_ptr: tl.tensor, units_ptr: tl.tensor, runs: tl.tensor, live: tl.tensor) -> None:
    """`x` is [n, run] in the activations' dtype. `runs` [n, 1] are their numbers, counted through all rows."""
    x = rotated(x.to(tl.float32))
    top = tl.max(x.to(tl.int32, bitcast=True) & 0x7FFFFFFF, 1, keep_dims=True)  # as integers, so that NaN is largest
    top = top.to(tl.float32, bitcast=True)
    unit = tl.div_rn(tl.where(top < LEAST, LEAST, top), 127.0)
    # Adding this much leaves the nearest integer in the low bits.
    whole = tl.fma(x, tl.div_rn(1.0, unit), 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(whole_ptr + runs.to(tl.int64) * x.shape[1] + tl.arange(0, x.shape[1])[None, :], whole, live)
    tl.store(units_ptr + runs, unit, live)


@triton.jit(do_not_specialize=["count"])
def _quantise(
    x_ptr: tl.tensor,
    whole_ptr: tl.tensor,
    units_ptr: tl.tensor,
    count: tl.tensor,
    K: tl.constexpr,
    RUN: tl.constexpr,
    BLOCK: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    wait(PDL)
    RUNS: tl.constexpr = (K + RUN - 1) // RUN
    runs = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = runs % RUNS * RUN + tl.arange(0, RUN)[None, :]
    x = tl.load(x_ptr + (runs // RUNS).to(tl.int64) * K + columns, (runs < count) & (columns < K), 0.0)
    store_quantised(x, whole_ptr, units_ptr, runs, runs < count)


def quantise(x: Tensor, run: int, target: Target) -> Quantised:
    """For activations whose own kernel has not done it."""
    out = Quantised.empty(x, run)
    count, block = out.units.numel(), 2048 // run
    _quantise[(triton.cdiv(count, block),)](x, *out, count, K=x.shape[1], RUN=run, BLOCK=block, **target.overlap)
    return out
