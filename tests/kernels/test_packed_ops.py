"""Products with packed and int8 matrices, on every backend, against dense arithmetic in fp64."""

# ruff: noqa: F811

from dataclasses import replace

import numpy as np
import pytest
import torch
from test_expert_ops import HIDDEN, output, pulled_back, twins
from test_ops import REFERENCE, backend, norm, poisoned_buffers  # noqa: F401
from tiny import error

from latentfuse_kernels.backward import gradient_ops_for
from latentfuse_kernels.cpu import CpuOps, instruction_sets
from latentfuse_kernels.matrix import Matrix, PackedMatrix

# Sylvester's matrix in closed form: the sign is the parity of the bits that a row's and a column's numbers share.
HADAMARD = torch.tensor([[(-1.0) ** (row & column).bit_count() for column in range(64)] for row in range(64)]).double()
INT8 = 0.015  # two roundings to 8 bits, of numbers whose largest is about four times their RMS
FEW = 3  # rows


@pytest.fixture(autouse=True)
def few_rows_count_as_many(monkeypatch):
    """A GPU changes its runs above this many rows. The true count would take the interpreter minutes."""
    monkeypatch.setattr(pytest.importorskip("latentfuse_kernels.gpu"), "CUBLAS_ROWS", FEW)


def in_int8(x, run):
    """The values that int8 keeps of rotated rows."""
    x = torch.nn.functional.pad(x.double(), (0, -x.shape[1] % 64)).unflatten(1, (-1, 64)) @ HADAMARD / 8
    units = (part.abs().amax(1, keepdim=True) / 127 for part in x.flatten(1).split(run, 1))
    return torch.cat(
        [(part / unit).round() * unit for part, unit in zip(x.flatten(1).split(run, 1), units, strict=True)], 1
    )


def weights(rows, columns, dtype=torch.float32):
    return (torch.randn(rows, columns) * columns**-0.5).to(dtype)


def stored(backend, matrix, parts=1):
    return backend.ops.store(matrix.to(backend.device), parts, "int8")


def panels(matrix, parts=1):
    """bf16 as one instruction set packs it, laid out by torch. Every instruction set can read it."""
    data = matrix.unflatten(0, (-1, 16)).unflatten(2, (-1, 2)).transpose(1, 2).contiguous()
    return PackedMatrix.of(Matrix(matrix), data, None, parts)


@pytest.mark.parametrize(
    ("rows", "outputs", "inputs"), [(1, 5, 1), (2, 90, 1030), (7, 64, 256), (19, 150, 1024), (270, 33, 330)]
)
def test_an_int8_product_is_that_of_the_rounded_numbers(backend, rows, outputs, inputs):
    x, w = torch.randn(rows, inputs), weights(outputs, inputs)
    run = 64 if backend.is_gpu and (rows <= FEW or backend.ops.batch_invariant) else 256
    found = backend("project", x, replace(stored(backend, w), scale=0.5))
    # A number that lies on a tie can round either way in fp32, and each such moves one row by about 1e-3.
    errors = [error(*pair) for pair in zip(found, 0.5 * in_int8(x, run) @ in_int8(w, 2048).T, strict=True)]
    assert np.median(errors) < 2e-4 and max(errors) < 3e-3
    assert error(found, 0.5 * x @ w.T) < INT8


def test_an_outlier_does_not_cost_its_neighbours(backend):
    x, w = torch.randn(4, 512), weights(64, 512)
    x[:, 7], w[:, 7] = 300, 0  # without the rotation, the others in its run would round to 0 or 1
    assert error(backend("project", x, stored(backend, w)), x @ w.T) < 0.25


def test_zeros_stay_zeros_and_nan_stays_in_its_row(backend):
    x = torch.randn(5, 200)
    x[1], x[2, 150], x[3, 0] = 0, torch.nan, torch.inf
    found = backend("project", x, stored(backend, weights(20, 200))).cpu()
    assert found.isfinite().sum(1).tolist() == [20, 20, 0, 0, 20] and not found[1].any()


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
def test_every_instruction_set_gives_the_bits_of_the_reference(dtype):
    x, w = 30 * torch.randn(23, 700), weights(70, 700, dtype)
    x[0], w[0] = 0, 0
    x[1, ::64], w[1, ::64] = 1e6, -1e3  # all of whose rotated numbers are 127 or -127
    expected = REFERENCE.project(x, REFERENCE.store(w, 2, "int8"))
    for ops in map(CpuOps, instruction_sets()):
        matrix = ops.store(w, 2, "int8")
        assert torch.equal(ops.project(x, matrix), expected)
        assert torch.equal(torch.cat([ops.project(part, matrix) for part in x.split([1, 2, 5, 15])]), expected)


def test_a_rows_bits_are_its_own(backend):
    x, matrix = (
        torch.randn(FEW + 16 * (backend.ops.invariant_rows is None), 1024),
        stored(backend, weights(40, 1024)),
    )
    arguments = None, torch.zeros(len(x), 40), norm(40, torch.float32)
    together = backend("add_norm", x, matrix, *arguments)[1]
    assert torch.equal(backend("add_norm", x[1:2], matrix, None, torch.zeros(1, 40), arguments[2])[1], together[1:2])


@pytest.mark.parametrize("rows", [2, FEW + 1])
def test_quantising_in_the_kernel_before_changes_no_bit(backend, rows):
    """A copy of the activations is not the tensor that the kernel quantised, and so is quantised by itself."""
    gate_up, down, scaling = (
        stored(backend, weights(2 * 75, 70), 2),
        stored(backend, weights(70, 75)),
        norm(70, torch.float32),
    )
    residual = torch.randn(rows, 70)

    def mlp(passed):
        inner = backend("gated", passed(backend("norm", residual, scaling)), gate_up, "silu")
        return backend("project", passed(inner), down)

    gate, up = (REFERENCE.norm(residual, scaling) @ gate_up.rows(slice(None)).cpu().T).chunk(2, 1)
    assert torch.equal(found := mlp(lambda x: x), mlp(torch.clone))
    assert error(found, torch.nn.functional.silu(gate) * up @ down.rows(slice(None)).cpu().T) < INT8


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_int8_embeddings(backend, dtype):
    table, tokens, vectors = weights(21, 1030, dtype), torch.tensor([20, -1, 0, 17]).int(), torch.randn(1, 1030)
    matrix = replace(stored(backend, table), scale=3.5)
    found = backend("embed", tokens, matrix, vectors, 2.0).cpu()
    assert torch.equal(found[[0, 2, 3]], 2 * matrix.rows([20, 0, 17]).to(dtype).float().cpu())
    assert error(found[[0, 2, 3]], 7 * table[[20, 0, 17]]) < INT8 and torch.equal(
        found[1], 2 * vectors[0].to(dtype).float()
    )
    assert matrix.signs() == Matrix(table).signs()


@pytest.mark.parametrize(("rows", "outputs", "inputs", "parts"), [(1, 5, 3, 1), (9, 2 * 75, 330, 2), (270, 70, 130, 1)])
def test_a_gradient_goes_back_through_int8(backend, rows, outputs, inputs, parts):
    gradient, matrix = (
        1e-9 * torch.randn(rows, outputs),
        replace(stored(backend, weights(outputs, inputs), parts), scale=2.0),
    )
    for ops in (backend.ops, gradient_ops_for(backend.ops)):
        backend.ops = ops
        found = backend("back_project", gradient, matrix)
        assert error(found, gradient.double() @ matrix.rows(slice(None)).cpu().double()) < 4e-3  # a rounding to bf16
        if not backend.interpreted:  # numpy, unlike a GPU, rounds by the tile's shape
            assert torch.equal(backend("back_project", gradient[-1:], matrix), found[-1:])


@pytest.mark.parametrize("rows", [1, 4])
def test_int8_experts(backend, rows):
    (experts, block), x, gradient = twins(torch.float32), torch.randn(rows, HIDDEN), torch.randn(rows, HIDDEN)
    gate_up, down = stored(backend, experts.gate_up.data, 10), stored(backend, experts.down.data, 5)
    block.experts.gate_up_proj.copy_(gate_up.rows(slice(None)).unflatten(0, (5, -1)))
    block.experts.down_proj.copy_(down.rows(slice(None)).unflatten(0, (5, -1)))
    expected, pulled = torch.autograd.functional.vjp(lambda x: block(x[None])[0], x, gradient)
    experts = replace(experts, gate_up=gate_up, down=down)
    assert error(output(backend, experts, x), expected) < 2 * INT8  # two products, one after the other
    assert error(output(backend, experts, x, ops=REFERENCE), expected) < 2 * INT8
    assert error(pulled_back(backend, experts, x, gradient), pulled) < 2 * INT8


@pytest.mark.parametrize("isa", instruction_sets())
@pytest.mark.parametrize(("rows", "outputs", "inputs"), [(1, 32, 64), (5, 96, 320), (13, 160, 1024), (270, 224, 192)])
def test_bf16_in_panels(isa, rows, outputs, inputs):
    ops, w = CpuOps(isa), weights(outputs, inputs, torch.bfloat16)
    x, gradient, matrix = (
        torch.randn(rows, inputs).bfloat16().float(),
        torch.randn(rows, outputs).bfloat16().float(),
        panels(w, 2),
    )
    gate, up = (exact := x.double() @ w.double().T).chunk(2, 1)
    assert error(found := ops.project(x, matrix), exact) < 1e-6
    assert torch.equal(ops.project(x[-1:], matrix), found[-1:])
    assert error(ops.gated(x, matrix, "silu"), torch.nn.functional.silu(gate) * up) < 1e-6
    assert error(ops.back_project(gradient, matrix), gradient.double() @ w.double()) < 1e-6
    assert torch.equal(ops.embed(torch.tensor([17, 0]).int(), panels(w), x[:0]), w[[17, 0]].float())
    assert torch.equal(matrix.rows(slice(None)), w.float())
    own = ops.store(w.clone(), 2)
    assert torch.equal(own.data, matrix.data if isa == "avx512-bf16" else w) and own.signs() == Matrix(w).signs()


def test_a_matrix_in_other_parts_is_refused():
    ops = CpuOps()
    with pytest.raises(ValueError, match="in parts of 20 rows"):
        ops.gated(torch.randn(1, 64), ops.store(weights(40, 64), 1, "int8"), "silu")
