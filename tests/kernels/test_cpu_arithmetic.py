"""The CPU kernels at the edges of their tiles, and their promise that a row's bits depend on that row alone."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from latentfuse_kernels.arguments import Attention, Draws, Layout
from latentfuse_kernels.cpu import CpuOps, instruction_sets
from latentfuse_kernels.matrix import Matrix
from latentfuse_kernels.reference import Ops

every_dtype = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)


@pytest.fixture(params=instruction_sets())
def ops(request):
    torch.manual_seed(0)
    return CpuOps(request.param)


def ints(values):
    return torch.as_tensor(values, dtype=torch.int32)


def product(ops, x, weight):
    return ops.project(x, Matrix(weight))


def guarded(tensor):
    """The same values with NaN on both sides, which shows any read past the ends."""
    memory = torch.full([tensor.numel() + 130], torch.nan, dtype=tensor.dtype)
    return memory[65:-65].view(tensor.shape).copy_(tensor)


@every_dtype
@pytest.mark.parametrize("inputs", [1, 7, 32, 33, 1024, 1061, 4130])
def test_products_of_small_integers_are_exact(ops, dtype, inputs):
    torch.set_num_threads(2)
    for rows, outputs in [
        *((rows, 29) for rows in range(1, 15)),
        (1, 1),
        (2, 3),
        (7, 48),
        (33, 101),
        (253, 5),
        (600, 2),
    ]:
        x, weight = torch.randint(-4, 5, [rows, inputs]).float(), torch.randint(-4, 5, [outputs, inputs]).float()
        assert torch.equal(product(ops, guarded(x), guarded(weight.to(dtype))), x @ weight.T), (rows, outputs)


@every_dtype
def test_back_projection_adds_the_weights_rows_in_order(ops, dtype):
    """Products of bf16 numbers are exact in fp32, so a plain loop gives the same bits."""
    shapes = [*((rows, 19, 37) for rows in range(8)), (1, 1, 1), (2, 101, 1600), (260, 9, 128), (13, 50, 811)]
    shapes += [(9, 27, 2048), (7, 35, 1024), (125, 3, 1100), (256, 2, 523)]  # rows that share a set of L1; full slabs
    for index, (rows, inputs, outputs) in enumerate(shapes):
        torch.set_num_threads(1 + index % 3)
        x, weight = torch.randn(rows, inputs).bfloat16().float(), torch.randn(inputs, outputs).bfloat16().to(dtype)
        expected = sum(column[:, None] * row.float() for column, row in zip(x.T, weight, strict=True))
        assert torch.equal(ops.back_project(guarded(x), Matrix(guarded(weight))), expected), (rows, inputs, outputs)


@pytest.mark.parametrize("threads", [1, 3])
def test_every_remainder_of_rows_and_outputs(ops, threads):
    torch.set_num_threads(threads)
    x, weight = torch.randint(-2, 3, [17, 70]).float(), torch.randint(-2, 3, [200, 70]).bfloat16()
    exact = x @ weight.float().T
    for outputs in range(1, 101):
        gated = F.silu(exact[:, :outputs]) * exact[:, outputs : 2 * outputs]
        for rows in [*range(1, 10), 17]:
            assert torch.equal(product(ops, x[:rows], weight[:outputs]), exact[:rows, :outputs]), (rows, outputs)
            found = ops.gated(x[:rows], Matrix(weight[: 2 * outputs]), "silu")
            assert torch.allclose(found, gated[:rows], rtol=1e-5, atol=0), (rows, outputs)


@every_dtype
def test_a_rows_products_ignore_its_neighbours_and_the_threads(ops, dtype):
    x, weight = torch.randn(260, 2150), (torch.randn(2 * 53, 2150) / 40).to(dtype)
    x[100] = torch.nan
    torch.set_num_threads(1)
    whole = product(ops, x, weight), ops.gated(x, Matrix(weight), "silu")
    for count in [*range(1, 15), 33, 70]:
        torch.set_num_threads(1 + count % 3)
        part = slice(count, 2 * count) if count < 50 else slice(101, 101 + count)
        assert torch.equal(product(ops, x[part], weight), whole[0][part])
        assert torch.equal(ops.gated(x[part], Matrix(weight), "silu"), whole[1][part])


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_every_16_bit_number_is_read_and_rounded_as_torch_does(ops, dtype):
    table = torch.arange(-(2**15), 2**15).short().view(dtype).view(256, 256)
    tokens, vectors = ints(range(256)), torch.zeros(0, 256)
    for scale in [1.0, 1.5, 0.37]:
        expected = Ops().embed(tokens, Matrix(table, scale), vectors)
        torch.testing.assert_close(
            ops.embed(tokens, Matrix(table, scale), vectors), expected, rtol=0, atol=0, equal_nan=True
        )


def sequence(dtype, group, head_dim, window, length):
    """Queries for one sequence whose keys lie scattered in a cache that is otherwise NaN."""
    weight = Matrix(torch.zeros(0, dtype=dtype))
    layer = Attention(weight, None, None, None, torch.zeros(0), 2 * group, 2, head_dim, head_dim**-0.5, window, dtype)
    table = torch.randperm(length + 50)[:length].int()
    cache = torch.full([2, 2, length + 50, head_dim], torch.nan, dtype=dtype)
    cache[:, :, table.long()] = torch.randn(2, 2, length, head_dim).to(dtype)
    q = torch.randn(length, layer.heads, head_dim).to(dtype).float()
    return q, layer, cache, table


def layout_of(positions, table, shared):
    positions = ints(positions)
    zeros = torch.zeros_like(positions)
    return Layout(positions, zeros, zeros, torch.minimum(positions, positions.roll(1)) if shared else zeros, table)


@every_dtype
@pytest.mark.parametrize(
    ("group", "head_dim", "window"),
    [(1, 64, None), (3, 64, 130), (2, 10, None), (4, 96, 5), (7, 128, None), (8, 8, 128)],
)
def test_attention_is_right_and_the_same_however_a_sequence_is_cut(ops, dtype, group, head_dim, window):
    q, layer, cache, table = sequence(dtype, group, head_dim, window, 270)
    layout = layout_of(range(270), table, shared=True)
    torch.set_num_threads(1)
    whole = ops.attention(q, layer, cache, layout)
    torch.testing.assert_close(whole, Ops().attention(q, layer, cache.float(), layout), rtol=1e-5, atol=1e-5)
    steps = [[0], [127], [128], [269], range(120, 136), range(240, 270), [260, -1, 3, 129]]
    for index, positions in enumerate(steps):
        torch.set_num_threads(1 + index % 3)
        live = ints(positions) >= 0
        part = ops.attention(q[list(positions)], layer, cache, layout_of(positions, table, shared=index % 2))
        assert torch.equal(part[live], whole[list(positions)][live])


@every_dtype
@pytest.mark.parametrize(("group", "head_dim", "window"), [(1, 64, None), (1, 32, 290), (3, 64, None), (5, 256, 200)])
def test_rows_that_share_some_blocks_get_the_bits_that_they_get_alone(ops, dtype, group, head_dim, window):
    """Two sequences part in their second block. `shared` claims more than that, and must not be believed."""
    q, layer, cache, table = sequence(dtype, group, head_dim, window, 400)
    tables = torch.cat([table, table[:200], table[200:].flip(0)])
    for rows in [2, 4, 5, 7, 11, 60]:
        torch.set_num_threads(1 + rows % 2)
        positions, starts = ints(range(387 - rows, 387)), ints([400 * (row % 9 > 5) for row in range(rows)])
        together = ops.attention(q[:rows], layer, cache, Layout(positions, positions, starts, positions, tables))
        for row in range(0, rows, 1 + rows // 12):
            one = slice(row, row + 1)
            layout = Layout(positions[one], positions[one], starts[one], ints([0]), tables)
            assert torch.equal(ops.attention(q[one], layer, cache, layout), together[one]), (rows, row)


def test_a_broken_key_harms_only_the_rows_that_see_it(ops):
    q, layer, cache, table = sequence(torch.bfloat16, 3, 64, 20, 60)
    layout = layout_of(range(60), table, shared=True)
    sound = ops.attention(q, layer, cache, layout)
    cache[:, :, table[30]] = torch.nan
    broken = ops.attention(q, layer, cache, layout)
    assert broken[30:50].isnan().all()
    assert torch.equal(broken[:30], sound[:30]) and torch.equal(broken[50:], sound[50:])


@pytest.mark.parametrize("vocabulary", [1, 15, 64, 3001])
def test_pruned_sampling_and_selection_match_the_sorting_reference(ops, vocabulary):
    rows = 96
    logits = (torch.randn(rows, vocabulary) * torch.logspace(-1, 1.2, rows)[:, None]).bfloat16().float()  # with ties
    logits[::5, 1::2] = -torch.inf
    draws = Draws(
        keys=torch.randint(2**62, [rows]),
        counters=ints(range(rows)),
        temperature=torch.tensor([1.0, 0.6, 1e-9, 30.0]).repeat(rows // 4),
        top_k=ints([0, 1, 50]).repeat(rows // 3),
        top_p=torch.ones(rows),
    )
    for top_p in [1.0, 0.9, 0.05]:
        draws = replace(draws, top_p=torch.full([rows], top_p))
        assert torch.equal(ops.sample(logits, draws), Ops().sample(logits, draws))
    for k in [1, 8, vocabulary + 1]:
        torch.testing.assert_close(ops.top_k(logits, k), Ops().top_k(logits, k), rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("fault", [torch.nan, torch.inf])
def test_a_broken_row_leaves_the_rows_before_it_alone(ops, fault):
    q, layer, cache, table = sequence(torch.bfloat16, 1, 64, None, 40)
    positions = torch.arange(40, dtype=torch.int32)
    layout = Layout(positions, table, 0 * positions, positions, table)
    sound = ops.attention(q, layer, cache, layout)
    cache[:, :, table[23]] = fault
    found = ops.attention(q, layer, cache, layout)
    assert torch.equal(found[:23], sound[:23]) and not found[23:].isfinite().any()
