"""Every backend's routed experts against transformers' own block, and what must not change a row's bits."""

# ruff: noqa: F811

from contextlib import nullcontext
from dataclasses import replace

import no_gpu
import pytest
import tiny
import torch
from test_ops import REFERENCE, TOLERANCE, backend, convert, dtype, norm, poisoned_buffers  # noqa: F401
from tiny import error
from transformers.models.qwen3_moe.modeling_qwen3_moe import Qwen3MoeSparseMoeBlock

from latentfuse.model.experts import Experts
from latentfuse_kernels.arguments import Router
from latentfuse_kernels.backward import GradientOps, gradient_ops_for
from latentfuse_kernels.cpu import CpuOps
from latentfuse_kernels.matrix import Matrix

HIDDEN = 70


def twins(dtype, count=5, chosen=2, normalise=True):
    """Our experts in `dtype`, and transformers' in fp32 with the same values."""
    shape = {"hidden_size": HIDDEN, "moe_intermediate_size": 37, "num_experts": count, "num_experts_per_tok": chosen}
    config = tiny.config("qwen3_moe", **shape, norm_topk_prob=normalise, experts_implementation="eager")
    block = tiny.randomise(Qwen3MoeSparseMoeBlock(config)).to(dtype).float()
    weights = block.gate.weight, block.experts.gate_up_proj, block.experts.down_proj
    router, gate_up, down = (Matrix(it.flatten(0, -2).to(dtype, copy=True)) for it in weights)
    return Experts(Router(router, chosen, normalise), gate_up, down, "silu"), block


def add_to(backend, ops, experts, x, *others):
    experts, *arguments = (
        convert(it, lambda t: t.to(backend.device)) for it in (experts, backend.activation(x), *others)
    )
    with no_gpu.as_on_cuda() if backend.interpreted else nullcontext():
        return [it.cpu() for it in experts.add_to(ops, *arguments)]


def output(backend, experts, x, positions=None, ops=None):
    return add_to(
        backend, ops or backend.ops, experts, x, None, torch.zeros(x.shape), norm(HIDDEN, x.dtype), positions
    )[1]


def pulled_back(backend, experts, x, gradient, positions=None, ops=None):
    ops = ops or gradient_ops_for(backend.ops)
    ops.kept = []
    output(backend, experts, x, positions, ops)
    on_device = convert(experts, lambda t: t.to(backend.device))
    return on_device.backward(ops, gradient.to(backend.device), ops.kept[:-1]).cpu()  # the last is the stream


@pytest.mark.parametrize(
    ("rows", "count", "chosen", "normalise"), [(1, 9, 3, True), (3, 5, 1, False), (19, 9, 2, False), (300, 2, 2, True)]
)
def test_equals_transformers(backend, dtype, rows, count, chosen, normalise):
    if rows > 19 and backend.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    experts, block = twins(dtype, count, chosen, normalise)
    # Every row leans to the last expert, whose pairs then fill more than one tile.
    x, residual = (torch.randn(rows, HIDDEN) + 2 * block.gate.weight[-1]).to(dtype), torch.randn(rows, HIDDEN)
    before, after = norm(HIDDEN, dtype, 1.0) if rows == 19 else None, norm(HIDDEN, dtype)
    delta = block(x.float()[None])[0]
    stream = residual + (REFERENCE.norm(delta, before) if before else delta)
    found = add_to(backend, backend.ops, experts, x, before, residual, after)
    assert max(error(found[0], REFERENCE.norm(stream, after)), error(found[1], stream)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("rows", "chosen", "normalise"), [(2, 1, False), (4, 3, True), (300, 5, False)])
def test_the_gradient_is_autograds_at_any_scale(backend, dtype, rows, chosen, normalise):
    if rows > 4 and backend.interpreted:
        pytest.skip("too slow in Triton's interpreter")
    (experts, block), x = twins(dtype, 5, chosen, normalise), torch.randn(rows, HIDDEN).to(dtype)
    scales, gradient = torch.logspace(-20, 20, rows)[:, None], torch.randn(rows, HIDDEN)
    expected = torch.autograd.functional.vjp(block, x.float()[None], gradient[None])[1][0]
    positions = torch.arange(rows, dtype=torch.int32) - 1
    for ops in (None, GradientOps()):
        found = pulled_back(backend, experts, x, gradient * scales, positions, ops) / scales
        assert error(found[1:], expected[1:]) < 2 * TOLERANCE[dtype] and not found[0].any()


def test_routes_equal_the_references_and_ties_go_to_the_lowest_expert(backend):
    router = twins(torch.float32, 70, 65)[0].router
    x, positions = torch.randn(17, HIDDEN), torch.arange(17, dtype=torch.int32) % 7 - 1
    x[1] = 0
    ours, theirs = backend("route", x, router, positions), REFERENCE.route(x, router, positions)
    assert ours.experts[:2].tolist() == [[-1] * 65, [*range(65)]]
    assert torch.equal(ours.experts.cpu(), theirs.experts) and torch.equal(ours.starts.cpu(), theirs.starts)
    assert torch.equal(ours.order[: ours.starts[-1]].cpu(), theirs.order[: theirs.starts[-1]])
    assert max(error(ours.shares, theirs.shares), error(ours.chances, theirs.chances)) < 1e-5


def test_padding_and_unchosen_experts_are_left_alone(backend, dtype):
    experts, block = twins(dtype, 9)
    x, positions = torch.randn(4, HIDDEN).to(dtype), torch.tensor([5, -1, -1, -1], dtype=torch.int32)
    unchosen = torch.ones(9, dtype=torch.bool).index_fill(0, block.gate(x[:1].float())[2][0], False)
    for matrix in (experts.gate_up, experts.down):
        matrix.data.unflatten(0, (9, -1))[unchosen] = torch.nan
    found = output(backend, experts, x, positions)
    assert error(found[0], block(x[None, :1].float())[0, 0]) < TOLERANCE[dtype] and not found[1:].any()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")  # numpy's, under Triton's interpreter
@pytest.mark.parametrize("poison", [torch.nan, -torch.nan, torch.inf])
def test_a_row_that_is_not_finite_spoils_only_itself(backend, poison):
    experts, x = twins(torch.float32)[0], torch.randn(3, HIDDEN)
    clean = output(backend, experts, x)
    x[1, 3] = poison
    found, chosen = output(backend, experts, x), backend("route", x, experts.router).experts[1].tolist()
    assert found[1].isnan().all() and len(set(chosen) & set(range(5))) == 2
    assert torch.equal(found[::2], clean[::2])


def test_a_rows_bits_are_its_own(backend, dtype):
    if backend.interpreted:
        pytest.skip("the interpreter's products are numpy's, whose rounding depends on the tile")
    experts, x = twins(dtype, 3)[0], torch.randn(backend.ops.invariant_rows or 700, HIDDEN).to(dtype)
    gradient = torch.randn(x.shape)
    whole, back = output(backend, experts, x), pulled_back(backend, experts, x, gradient)
    for threads, rows in enumerate([slice(0, 1), slice(5, 7), slice(9, 14), slice(20, 49), slice(1, None)], 1):
        torch.set_num_threads(threads)
        assert torch.equal(output(backend, experts, x[rows]), whole[rows])
        assert torch.equal(pulled_back(backend, experts, x[rows], gradient[rows]), back[rows])


def test_a_captured_program_routes_anew_each_time():
    ops, (experts, block), x = CpuOps(), twins(torch.float32), torch.empty(3, HIDDEN)
    residual = torch.empty_like(x)
    replay = ops.capture(lambda: experts.add_to(ops, x, None, residual, norm(HIDDEN, torch.float32)))
    for _ in range(3):
        x.normal_(), residual.zero_()
        assert error(replay()[1], block(x[None])[0]) < 1e-5


def test_the_cpu_refuses_arguments_that_do_not_fit():
    ops, experts, x = CpuOps(), twins(torch.float32)[0], torch.randn(3, HIDDEN)
    routes = ops.route(x, experts.router)
    with pytest.raises(ValueError, match="chosen=6 must be from 1 to the router's 5"):
        ops.route(x, replace(experts.router, chosen=6))
    with pytest.raises(ValueError, match="x has 2 rows"):
        ops.routed(x[:2], experts.gate_up, routes)
    with pytest.raises(ValueError, match="weight must be"):
        ops.routed(x, Matrix(experts.gate_up.data[1:]), routes, "silu")
