"""The ops of hybrid models: every backend against the reference, and the reference against a closed form."""

from dataclasses import replace

import numpy as np
import pytest
import test_backward_ops
import torch
from test_ops import TOLERANCE, backend, dtype, matrix, norm, poisoned_buffers, reference  # noqa: F401
from tiny import error

from latentfuse.runtime.execute.walks import NONE, Walk, pack_walks
from latentfuse_kernels.arguments import Attention, DeltaNet, DeltaShape, Layout, Router
from latentfuse_kernels.backward import gradient_ops_for
from latentfuse_kernels.cpu import CpuOps

SMALL, WIDE = DeltaShape(1, 2, 16, 32), DeltaShape(1, 1, 32, 128)


def delta_net(shape, dtype=torch.float32):  # noqa: F811
    """Its first head forgets slowly, and its last fast."""
    rates, taps = torch.linspace(-4, 2, shape.heads), torch.randn(shape.channels, 4)
    weights = (it.to(dtype) for it in (taps, rates, torch.randn(shape.heads)))
    return DeltaNet(matrix(shape.outputs, 8, dtype), *weights, norm(shape.value_dim, dtype), shape)


def layout_of(rows, *walks):
    """Rows that no walk takes are padding."""
    starts = torch.full((rows,), -1, dtype=torch.int32)
    for number, walk in enumerate(walks):
        starts[list(walk.rows)] = number
    return Layout(starts, starts, starts.clamp(min=0), starts, starts, walks=torch.from_numpy(pack_walks(walks)))


def run(backend, projected, layer, snapshots, *walks):  # noqa: F811
    """The outputs, and the snapshots afterwards."""
    snapshots = snapshots.to(backend.device, copy=True)
    return backend("delta", projected, layer, snapshots, layout_of(len(projected), *walks)).cpu(), snapshots.cpu()


def test_the_reference_recalls_the_last_value_written_under_a_key():
    """With orthogonal keys, full strength and no decay, the state is a dictionary."""
    shape, keys, asked = DeltaShape(1, 1, 16, 16), [3, 5, 3, 9], [3, 3, 3, 5]
    layer = replace(delta_net(shape), convolution=torch.tensor([0.0, 0, 0, 1]).repeat(48, 1))
    values, unit = torch.randn(4, 16), torch.eye(16)
    projected = torch.cat([unit[asked], unit[keys], values, torch.ones(4, 16), torch.tensor([[99.0, -99]] * 4)], 1)
    out = reference("delta", projected, layer, torch.empty(0, *shape.state), layout_of(4, Walk(NONE, NONE, range(4))))
    recalled = torch.nn.functional.silu(values[[0, 0, 2, 1]]) / 4
    expected = recalled * (recalled.square().mean(1, True) + layer.norm.eps).rsqrt() * layer.norm.weight
    assert error(out, expected * torch.tensor(1.0).sigmoid()) < 1e-5


@pytest.mark.parametrize("shape", [SMALL, WIDE], ids=["small", "wide"])
def test_walks(backend, dtype, shape, monkeypatch):  # noqa: F811
    if backend.interpreted and not (shape is WIDE) == (dtype == torch.float32) == backend.ops.batch_invariant:
        pytest.skip("the interpreter is slow")
    monkeypatch.setattr(backend.ops, "invariant_rows", backend.ops.invariant_rows and 1)  # so that a GPU takes chunks
    long = 2 if backend.interpreted and shape is WIDE else 35
    layer, projected, before = (
        delta_net(shape, dtype),
        torch.randn(long + 7, shape.outputs),
        torch.randn(4, *shape.state),
    )
    projected[-1], before[3] = torch.nan, torch.nan
    walks = [
        Walk(0, 0, [0]),  # a step in place, with a tree of drafts below it
        Walk(0, NONE, [1, 2]),
        Walk(0, NONE, [1, 3]),
        Walk(1, 3, range(6, long + 6)),
        Walk(NONE, 1, [4, 5]),  # it overwrites what the one before read
    ]
    out, after = run(backend, projected, layer, before, *walks)
    expected = reference("delta", projected, layer, before, layout_of(len(projected), *walks))
    assert error(out[:-1], expected[:-1]) < TOLERANCE[dtype]
    assert error(after, before) < (TOLERANCE[dtype] if backend.is_gpu else 1e-5) and torch.equal(after[2], before[2])


def test_a_rows_bits_do_not_depend_on_how_its_walk_is_cut(backend):  # noqa: F811
    if backend.interpreted:
        pytest.skip("only a GPU's own rounding tells")
    rows = 70
    layer, projected, empty = delta_net(SMALL), torch.randn(rows, SMALL.outputs), torch.empty(1, *SMALL.state)
    whole = run(backend, projected, layer, empty, Walk(NONE, 0, range(rows)))
    cut = run(backend, projected, layer, empty, Walk(NONE, 0, [0]), Walk(0, 0, [1, 2]), Walk(0, 0, range(3, rows)))
    assert all(map(torch.equal, whole, cut))


@pytest.mark.parametrize("shape", [SMALL, WIDE], ids=["small", "wide"])
def test_back_delta(backend, shape):  # noqa: F811
    if backend.interpreted and (shape is WIDE or not backend.ops.batch_invariant):
        pytest.skip("the interpreter is slow")
    backend.ops, layer = gradient_ops_for(backend.ops), delta_net(shape, torch.float16)
    layout = layout_of(8, Walk(1, NONE, range(5)), Walk(NONE, NONE, [5, 6]))
    gradient, projected = 1e-12 * torch.randn(8, shape.heads * shape.value_dim), torch.randn(8, shape.outputs)
    projected[7] = gradient[7] = torch.nan
    arguments = gradient, projected, layer, torch.randn(2, *shape.state), layout
    keys, values = shape.key_heads * shape.key_dim, shape.heads * shape.value_dim
    # b and a count as one part. The gradient at a is a difference of sums, whose rounding is on the scale of b's.
    found, expected = (
        op("back_delta", *arguments)[:7].split([keys, keys, values, values, 2 * shape.heads], 1)
        for op in (backend, test_backward_ops.reference)
    )
    assert max(map(error, found, expected)) < 2e-5


def test_gates(backend, dtype):  # noqa: F811
    layer = Attention(matrix(8, 8, dtype), None, None, None, torch.ones(1, 2), 3, 1, 22, 1.0, None, dtype, gated=True)
    both, x = 5 * torch.randn(2, 8 * 22), backend.activation(torch.randn(2, 66).to(dtype))
    assert torch.equal(backend("drop_gates", both, layer).cpu(), reference("drop_gates", both, layer))
    assert error(backend("apply_gates", x, both, layer), reference("apply_gates", x, both, layer)) < TOLERANCE[dtype]
    backend.ops, arguments = gradient_ops_for(backend.ops), (torch.randn(2, 5 * 22), torch.randn(2, 66), x, both, layer)
    assert error(backend("back_gates", *arguments), test_backward_ops.reference("back_gates", *arguments)) < 1e-5


def test_a_lone_expert_whose_router_abstains_gets_a_sigmoid(backend):  # noqa: F811
    x, weight = torch.randn(4, 40) * torch.tensor([[1], [1], [300], [-300]]), matrix(1, 40, torch.float32)
    shares = backend("route", x, Router(weight, 1, False, abstains=True)).shares
    assert error(shares, (x @ weight.rows(slice(None)).T).sigmoid()) < 1e-5


@pytest.mark.parametrize(
    "words",
    [[2, 4, 4], [1, 3, 9, 0, 0, 1, 0], [1, 3, 3], [1, 3, 7, 1, 0, 1, 0], [1, 3, 7, 0, 0, 2, 0], [1, 3, 7, 0, 0, 1, 2]],
)
def test_the_cpu_refuses_walks_that_leave_their_tensors(words):
    layout = replace(layout_of(2), walks=torch.from_numpy(np.array(words, np.int32)))
    with pytest.raises(IndexError, match="walks"):
        CpuOps().delta(torch.zeros(2, SMALL.outputs), delta_net(SMALL), torch.zeros(1, *SMALL.state), layout)
