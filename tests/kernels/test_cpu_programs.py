"""Capture and replay on the CPU, and the checks that stand between Python and raw pointers."""

import gc
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import psutil
import pytest
import torch

from latentfuse_kernels.arguments import Attention, Draws, Layout, Norm
from latentfuse_kernels.cpu import CpuOps, instruction_sets
from latentfuse_kernels.matrix import Matrix

HIDDEN, VOCABULARY, SLOTS, POSITIONS = 40, 90, 64, 32


class Step:
    """A small decoder step over static buffers."""

    def __init__(self, ops, rows, layers=3):
        random = torch.Generator().manual_seed(0)

        def weight(*shape):
            return (torch.randn(shape, generator=random) / 4).bfloat16()

        self.ops, self.norm = ops, Norm(weight(HIDDEN), 1e-5, 1.0)
        self.table, self.vectors = weight(VOCABULARY, HIDDEN), torch.ones(2, HIDDEN)
        self.output, self.gate_up, self.down = weight(HIDDEN, 32), weight(100, HIDDEN), weight(HIDDEN, 50)
        self.layer = Attention(
            Matrix(weight(64, HIDDEN)),
            None,
            None,
            None,
            weight(POSITIONS, 8).float(),
            4,
            2,
            8,
            0.3,
            None,
            torch.bfloat16,
        )
        self.cache = torch.zeros(layers, 2, 2, SLOTS, 8).bfloat16()
        self.tokens, self.picks, positions, slots = torch.arange(rows).int().repeat(4, 1)
        self.layout = Layout(positions, slots, *torch.zeros(2, rows).int(), torch.arange(SLOTS).int())

    def __call__(self):
        ops, layer, layout, norm = self.ops, self.layer, self.layout, self.norm
        residual = ops.embed(self.tokens, Matrix(self.table), self.vectors)
        x = ops.norm(residual, norm)
        for cache in self.cache:
            mixed = ops.attention(ops.qkv(x, layer, cache, layout), layer, cache, layout)
            x, residual = ops.add_norm(mixed, Matrix(self.output), None, residual, norm)
            x, residual = ops.add_norm(
                ops.gated(x, Matrix(self.gate_up), "silu"), Matrix(self.down), norm, residual, norm
            )
        return ops.logits(x, self.picks, Matrix(self.table)), x

    def advance(self):
        self.tokens.mul_(7).add_(3).remainder_(VOCABULARY).sub_(2)
        self.layout.positions.add_(len(self.tokens))
        self.layout.slots.add_(len(self.tokens))


def without_memory(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def same(first, second):
    return all(torch.equal(a, b) for a, b in zip(first, second, strict=True))


@pytest.mark.parametrize("isa", instruction_sets())
def test_interleaved_replays_follow_their_buffers_and_equal_eager_steps(isa):
    ops = CpuOps(isa)
    steps = [(Step(ops, rows), Step(ops, rows)) for rows in (1, 9, 4)]
    replays = [ops.capture(captured) for captured, _ in steps]
    assert not any(captured.cache.any() for captured, _ in steps), "capturing runs nothing"
    for _ in range(3):
        for (captured, eager), replay in zip(steps, replays, strict=True):
            assert same(replay(), eager()) and torch.equal(captured.cache, eager.cache)
            captured.advance()
            eager.advance()


def test_captured_steps_share_their_memory_whatever_their_depth():
    ops = CpuOps()
    ops.capture(Step(ops, 16, layers=2))
    before = sum(len(buffer) for _, buffer in ops._pool)
    replays = [ops.capture(Step(ops, rows, layers=12)) for rows in range(1, 17)]
    assert sum(len(buffer) for _, buffer in ops._pool) <= 1.01 * before
    assert len({replay()[0].data_ptr() for replay in replays}) <= len(ops._pool) < len(replays)


def test_a_replay_outlives_the_tensors_and_ops_it_was_captured_from():
    step = Step(CpuOps(), 5)
    expected, replay = step(), step.ops.capture(step)
    step.down.data = torch.zeros(1)
    del step
    gc.collect()
    _overwritten = [torch.full([size], torch.nan) for size in range(10, 4000, 10)]
    assert same(replay(), expected)


def test_more_threads_than_cores_and_concurrent_callers_give_the_same_bits():
    ops, threads = CpuOps(), torch.get_num_threads()
    expected = Step(ops, 9)()

    def crowded(count):
        torch.set_num_threads(count)
        return Step(ops, 9)()

    try:
        with ThreadPoolExecutor(3) as callers:
            assert all(same(result, expected) for result in callers.map(crowded, [1, 5, 17]))
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize(
    ("buffer", "value", "message"),
    [
        ("tokens", VOCABULARY, r"tokens\[2\] is 90, but must be at least -2 and below 90"),
        ("tokens", -3, r"tokens\[2\] is -3"),
        ("picks", 4, r"rows\[2\] is 4"),
        ("positions", POSITIONS, r"positions\[2\] is 32"),
        ("slots", SLOTS, r"slots\[2\] is 64"),
        ("slots", -2, r"slots\[2\] is -2"),
        ("starts", SLOTS - 2, r"table has 64 entries, but row 2 reads \[62:65\]"),
        ("starts", -1, r"row 2 reads \[-1:2\]"),
        ("table", SLOTS, r"table\[2\] is 64"),
    ],
)
def test_a_bad_index_stops_a_replay_before_it_writes(buffer, value, message):
    step = Step(CpuOps(), 4)
    replay = step.ops.capture(step)
    step.layout.table[10:] = -1  # the unused part may hold anything
    indices = getattr(step.layout, buffer) if hasattr(step.layout, buffer) else getattr(step, buffer)
    good, indices[2] = int(indices[2]), value
    with pytest.raises(IndexError, match=message):
        replay()
    assert not step.cache.any()
    with pytest.raises(IndexError, match=message):
        step()
    indices[2] = good
    assert same(replay(), step())


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("tokens", torch.Tensor.long, r"tokens must be torch.int32 \[4\]"),
        ("down", lambda down: down[:, 1:], r"weight must be torch.bfloat16 \[40, 50\]"),
        ("down", lambda down: down.T.contiguous().T, "must be contiguous"),
        ("down", torch.Tensor.double, "weight is torch.float64"),
        ("down", lambda down: down.to("meta"), "on meta"),
        ("down", without_memory, "its storage was resized to 0 bytes"),
        ("gate_up", lambda weight: weight[1:], r"weight must be torch.bfloat16 \[98, 40\]"),
        ("cache", torch.Tensor.half, "cache must be torch.bfloat16"),
        ("vectors", lambda vectors: vectors[:, 1:], "vectors must be"),
        ("norm", lambda norm: replace(norm, weight=norm.weight[1:]), "norm.weight must be"),
        ("layer", lambda layer: replace(layer, kv_heads=3), "multiple of kv_heads=3"),
        ("layer", lambda layer: replace(layer, window=0), "window is 0"),
        ("layout", lambda layout: replace(layout, starts=layout.starts[1:]), "starts must be"),
    ],
)
def test_a_bad_tensor_is_named_and_leaves_no_capture_open(name, spoil, message):
    step = Step(CpuOps(), 4)
    setattr(step, name, spoil(getattr(step, name)))
    with pytest.raises(ValueError, match=message):
        step.ops.capture(step)
    assert same(Step(step.ops, 4)(), Step(CpuOps(), 4)())


@pytest.mark.parametrize("move", [torch.Tensor.share_memory_, without_memory, lambda weight: weight.resize_(9999)])
def test_a_replay_refuses_memory_that_has_moved(move):
    step = Step(CpuOps(), 4)
    replay = step.ops.capture(step)
    move(step.down)
    with pytest.raises(RuntimeError, match="memory has moved"):
        replay()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda ops, x, draws: ops.back_project(x, Matrix(x)), r"weight must be torch.float32 \[7, 7\]"),
        (lambda ops, x, draws: ops.back_project(x[0], Matrix(x)), "x must be a matrix"),
        (lambda ops, x, draws: ops.top_k(x, -1), "k is -1"),
        (lambda ops, x, draws: ops.top_k(x[:, :0], 1), "at least one column"),
        (lambda ops, x, draws: ops.sample(x[1:], draws), r"keys must be torch.int64 \[2\]"),
        (lambda ops, x, draws: ops.sample(x, replace(draws, top_k=draws.keys)), "top_k must be torch.int32"),
        (lambda ops, x, draws: ops.perturb(x, 1.0, -1, 0, 1), "key=-1"),
        (lambda ops, x, draws: ops.update(x, x, 0, 0), r"weights must be torch.float32 \[3\]"),
    ],
)
def test_the_ops_around_a_step_name_a_bad_argument(call, message):
    ones = torch.ones(3)
    with pytest.raises(ValueError, match=message):
        call(CpuOps(), torch.ones(3, 7), Draws(ones.long(), ones.int(), ones, ones.int(), ones))


def test_a_captured_result_cannot_be_an_index():
    step = Step(ops := CpuOps(), 4)
    with pytest.raises(ValueError, match="cannot be checked"):
        ops.capture(lambda: ops.embed(ops.top_k(step()[0], 1)[1].flatten(), Matrix(step.table), step.vectors))


def test_the_environment_chooses_the_instruction_set(monkeypatch):
    monkeypatch.setenv("LATENTFUSE_ISA", "portable")
    assert CpuOps().name == "cpu-portable"
    monkeypatch.setenv("LATENTFUSE_ISA", "sse9")
    with pytest.raises(ValueError, match=r"'sse9'.*portable"):
        CpuOps()


def test_a_kv_pool_takes_memory_only_where_it_is_written():
    before = psutil.Process().memory_info().rss
    pool = CpuOps().allocate([8, 2, 8, 1 << 16, 64], torch.bfloat16, torch.device("cpu"))  # 1 GiB
    pool[:, :, :, :10] = 1
    assert pool[:, :, :, :10].eq(1).all()
    assert psutil.Process().memory_info().rss - before < pool.nbytes / 2
