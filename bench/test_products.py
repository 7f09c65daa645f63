"""A CPU's matrix products alone, in each format, on four layers of SmolLM2-1.7B's shape."""

from functools import cache

import pytest
import torch
from floors import ceilings
from measure import race

from latentfuse_kernels.cpu import CpuOps
from latentfuse_kernels.matrix import Matrix

SHAPES = 4 * [(6144, 2048, 1), (2048, 2048, 1), (16384, 2048, 2), (2048, 8192, 1)]  # outputs, inputs and parts
OPS = CpuOps()


@cache
def formats():
    def weights(outputs, inputs):
        rows = (torch.randn(256, inputs) / 50).repeat(outputs // 256, 1)
        return OPS.allocate(rows.shape, torch.bfloat16, rows.device).copy_(rows)

    return {
        "row-major": [Matrix(weights(n, k)) for n, k, _ in SHAPES],
        "panels": [OPS.store(weights(n, k), parts) for n, k, parts in SHAPES],
        "int8": [OPS.store(weights(n, k), parts, "int8") for n, k, parts in SHAPES],
    }


@pytest.mark.parametrize("rows", [1, 16, 32, 256])
def test_products(figures, rows):
    inputs, every_row = {k: torch.randn(rows, k) for _, k, _ in SHAPES}, torch.arange(rows, dtype=torch.int32)

    def step(matrices):
        for matrix, (_, k, parts) in zip(matrices, SHAPES, strict=True):
            OPS.gated(inputs[k], matrix, "silu") if parts == 2 else OPS.logits(inputs[k], every_row, matrix)

    def measure():
        steps = {name: OPS.capture(lambda own=own: step(own)) for name, own in formats().items()}
        found = {"peak bf16 GFLOP/s": ceilings("cpu", torch.bfloat16)[1] / 1e9}
        for name, took in race(steps).items():
            found[f"{name} GB/s"] = sum(it.nbytes for it in formats()[name]) / took / 1e9
            found[f"{name} GOP/s"] = 2 * rows * sum(n * k for n, k, _ in SHAPES) / took / 1e9
        return found

    figures(measure)
