"""Every backend's backward ops against the reference, at odd shapes."""

from dataclasses import replace

import numpy as np
import pytest
import test_ops
import torch
from test_ops import TOLERANCE, convert, dtype, lay_out, matrix, norm, poisoned_buffers  # noqa: F401
from tiny import error

from latentfuse.runtime.execute.batch import Batch
from latentfuse_kernels.arguments import Attention
from latentfuse_kernels.backward import GradientOps, gradient_ops_for
from latentfuse_kernels.cpu import instruction_sets


@pytest.fixture(params=[*instruction_sets(), "triton-invariant"])
def backend(request):
    backend = test_ops.Backend(request.param)
    backend.ops = gradient_ops_for(backend.ops)
    backend.ops.kept = []
    return backend


def reference(op, *arguments):
    return getattr(GradientOps(), op)(
        *(convert(it, lambda t: t.float() if t.is_floating_point() else t) for it in arguments)
    )


@pytest.mark.parametrize("activation", ["silu", "gelu_tanh"])
def test_activate(backend, activation):
    both = torch.randn(3, 2 * 531) * torch.tensor([[1], [4], [100]])
    for op, *arguments in (
        ("activate", both, activation, torch.float32),
        ("back_activate", torch.randn(3, 531), both, activation),
    ):
        assert all(error(*pair) < 1e-5 for pair in zip(backend(op, *arguments), reference(op, *arguments), strict=True))


@pytest.mark.parametrize("before", [False, True])
def test_join_leaves_its_inputs_as_they_are(backend, dtype, before):  # noqa: F811
    inputs = torch.randn(2, 3, 70)
    delta, residual = given = inputs.to(backend.device, copy=True)
    norms = norm(70, dtype, 1.0) if before else None, norm(70, dtype)
    expected = reference("join", inputs[0], norms[0], inputs[1], norms[1])
    found = backend("join", delta, norms[0], residual, norms[1])
    assert all(error(*pair) < TOLERANCE[dtype] for pair in zip(found, expected, strict=True))
    assert torch.equal(given.cpu(), inputs)


@pytest.mark.parametrize(("eps", "passing"), [(1e-5, False), (0.5, True), (None, True)])
def test_back_norm(backend, dtype, eps, passing):  # noqa: F811
    gradient, x, other = torch.randn(3, 4, 70)
    arguments = gradient, 3 * x, replace(norm(70, dtype, 1.0), eps=eps), other if passing else None
    assert error(backend("back_norm", *arguments), reference("back_norm", *arguments)) < 1e-5


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 7, 5), (9, 1101, 72), (70, 130, 301), (300, 33, 290), (2, 4200, 40)]
)
def test_back_project_keeps_each_rows_scale_and_bits(backend, dtype, rows, outputs, inputs):  # noqa: F811
    x, weight = (
        torch.randn(rows, outputs) * torch.logspace(-25, 20, rows)[:, None],
        matrix(outputs, inputs, dtype, scale=0.3),
    )
    found, expected = backend("back_project", x, weight), reference("back_project", x, weight)
    assert all(error(*pair) < TOLERANCE[dtype] for pair in zip(found, expected, strict=True))
    assert backend.interpreted or torch.equal(backend("back_project", x[-1:], weight), found[-1:])


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rotated", "window", "normed"),
    [
        (4, 2, 64, 64, None, None),
        (7, 1, 24, 18, 40, "heads"),
        (18, 1, 16, 16, None, "heads"),
        (4, 2, 80, 2, 3, "whole"),
    ],
)
def test_back_attention_and_rotation(backend, dtype, heads, kv_heads, dim, rotated, window, normed):  # noqa: F811
    width, angles = (heads + 2 * kv_heads) * dim, 6 * torch.rand(140, rotated // 2)
    norms = [normed and norm(dim * (count if normed == "whole" else 1), dtype, 1.0) for count in (heads, kv_heads)]
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = Attention(matrix(width, 8, dtype), None, *norms, rotation, heads, kv_heads, dim, dim**-0.5, window, dtype)
    slots, batch = np.random.default_rng(0).permutation(99).astype(np.int32), Batch(99, 99)
    # Two candidates, a sequence that goes on at the next position, and one with no context. Then a row of padding.
    for rows, table in (6, slots[:51]), (3, np.r_[slots[:45], slots[51:54]]), (1, slots[5:54][::-1]), (2, slots[60:62]):
        batch.add([0] * rows, table)
    layout, cache = lay_out(backend, layer, batch, 13), torch.randn(2, kv_heads, 99, dim).to(dtype)
    cache[:, :, slots[62:]] = torch.nan
    q, gradient = torch.randn(13, heads, dim).to(dtype), 1e-12 * torch.randn(13, heads * dim)
    mixed = test_ops.reference("attention", q, layer, cache, layout).to(dtype)
    q[12] = gradient[12] = torch.nan
    arguments = gradient, backend.activation(mixed), backend.activation(q), cache, layer, layout, 6
    found, expected = (op("back_attention", *arguments)[:12] for op in (backend, reference))
    parts = (it.split([heads * dim, kv_heads * dim, kv_heads * dim], 1) for it in (found, expected))
    assert all(error(*pair) < 2 * TOLERANCE[dtype] for pair in zip(*parts, strict=True))

    arguments = torch.randn(13, width), torch.randn(13, width) if normed else None, layer, layout
    assert error(backend("back_rotate", *arguments)[:12], reference("back_rotate", *arguments)[:12]) < 1e-5
