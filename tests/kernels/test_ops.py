"""Every backend's ops against the reference, computed in fp32 from the same values, at odd shapes."""

from dataclasses import fields, is_dataclass, replace

import numpy as np
import pytest
import torch
from tiny import DEVICE, error

from latentfuse.runtime.batch import Batch
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Draws, Layout, Norm
from latentfuse_kernels.cpu import CpuOps, instruction_sets

REFERENCE = Ops()
# A few roundings to the dtype; fp32's allows for another order of summation.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}


class Backend:
    """Calls an op with its arguments on the backend's device, and its activations in the dtype that it uses."""

    def __init__(self, name):
        self.name, self.device = name, DEVICE if name == "triton" else "cpu"
        if name == "triton":
            gpu = pytest.importorskip("latentfuse_kernels.gpu")
            self.ops = gpu.GpuOps(torch.device(DEVICE), True, None if DEVICE == "cuda" else gpu.Target(80, 4, 1 << 17))
        else:
            self.ops = CpuOps(name)

    def activation(self, x):
        return x if self.name == "triton" else x.float()

    def __call__(self, op, *arguments):
        return getattr(self.ops, op)(*(convert(it, lambda t: t.to(self.device)) for it in arguments))


def convert(value, change):
    if is_dataclass(value):
        return replace(value, **{f.name: convert(getattr(value, f.name), change) for f in fields(value)})
    return change(value) if isinstance(value, torch.Tensor) else value


def reference(op, *arguments):
    return getattr(REFERENCE, op)(
        *(convert(it, lambda t: t.float() if t.is_floating_point() else t) for it in arguments)
    )


@pytest.fixture(params=[*instruction_sets(), "triton"])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request, backend):
    if request.param == torch.bfloat16 and (backend.name, DEVICE) == ("triton", "cpu"):
        pytest.skip("Triton's interpreter computes bf16 wrongly")
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """In deterministic mode torch fills new memory with NaN, so an element that a kernel skips shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def matrix(rows, columns, dtype):
    return (torch.randn(rows, columns) * columns**-0.5).to(dtype)


def norm(size, dtype, offset=0.0):
    return Norm((1 - offset + 0.3 * torch.randn(size)).to(dtype), 1e-5, offset)


def test_embed(backend, dtype):
    arguments = torch.tensor([4, -2, 0, -1, 10], dtype=torch.int32), matrix(11, 1030, dtype), 3.5, torch.randn(2, 1030)
    assert torch.equal(backend("embed", *arguments).cpu(), REFERENCE.embed(*arguments))


def test_norm(backend, dtype):
    arguments = torch.randn(3, 70), norm(70, dtype, 1.0)
    assert error(backend("norm", *arguments), reference("norm", *arguments)) < TOLERANCE[dtype]


@pytest.mark.parametrize(("rows", "inner", "before"), [(1, 1024, False), (19, 70, True), (270, 1024, True)])
def test_add_norm(backend, dtype, rows, inner, before):
    x, residual = backend.activation(torch.randn(rows, inner).to(dtype)), torch.randn(rows, 90)
    weights = matrix(90, inner, dtype), norm(90, dtype, 1.0) if before else None
    final = norm(90, dtype)
    expected = reference("add_norm", x, *weights, residual, final)
    for actual, wanted in zip(backend("add_norm", x, *weights, residual, final), expected, strict=True):
        assert error(actual, wanted) < TOLERANCE[dtype]


@pytest.mark.parametrize(("rows", "activation"), [(1, "silu"), (37, "gelu_tanh"), (130, "silu")])
def test_gated(backend, dtype, rows, activation):
    arguments = backend.activation(torch.randn(rows, 200).to(dtype)), 2 * matrix(2 * 75, 200, dtype), activation
    assert error(backend("gated", *arguments), reference("gated", *arguments)) < TOLERANCE[dtype]


def test_logits(backend, dtype):
    x, weight = backend.activation(torch.randn(9, 72).to(dtype)), matrix(301, 72, dtype)
    rows = torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    assert error(backend("logits", x, rows, weight), reference("logits", x, rows, weight)) < 1e-5
    assert backend("logits", x, rows[:0], weight).shape == (0, 301)


def forked_layout(backend, layer):
    """A prompt's rows, candidates and draft branches on it, a stranger and a first token, then two padding rows."""
    slots = np.random.default_rng(0).permutation(400).astype(np.int32)
    batch, prompt = Batch(99, 99), slots[:125]
    batch.add([0] * 3, prompt)
    batch.add([0] * 6, np.concatenate([prompt, slots[130:136]]))
    batch.add([0] * 6, np.concatenate([prompt, slots[140:146]]))
    batch.add([0] * 2, np.concatenate([prompt, slots[140:144], slots[150:152]]))
    batch.add([0], slots[200:329])
    batch.add([0], slots[399:])
    return lay_out(backend, layer, batch, len(batch) + 2)


def lay_out(backend, layer, batch, rows):
    table, words = batch.pack(rows)
    plan = backend.ops.plan(words[1], words[3], words[4], layer, False)
    return Layout(*torch.from_numpy(words[1:5]), torch.from_numpy(table), plan, torch.from_numpy(plan.words))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "window", "extras"),
    [(4, 2, 16, None, False), (7, 1, 24, 40, True), (2, 2, 256, 3, True)],
)
def test_qkv_and_attention(backend, dtype, heads, kv_heads, dim, window, extras):
    width, angles = (heads + 2 * kv_heads) * dim, 6 * torch.rand(140, dim // 2)
    bias, *norms = (
        (torch.randn(width).to(dtype), norm(dim, dtype, 1.0), norm(dim, dtype, 1.0)) if extras else [None] * 3
    )
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = Attention(matrix(width, 40, dtype), bias, *norms, rotation, heads, kv_heads, dim, dim**-0.5, window)
    layout = forked_layout(backend, layer)
    live = layout.slots >= 0
    cache = torch.full((2, kv_heads, 400, dim), torch.nan, dtype=dtype)
    earlier = [slot for slot in layout.table.unique().tolist() if slot not in layout.slots.tolist()]
    cache[:, :, earlier] = torch.randn(2, kv_heads, len(earlier), dim).to(dtype)
    x = backend.activation(torch.randn(len(live), 40).to(dtype))

    expected_cache, cache = cache.to(torch.float32, copy=True), cache.to(backend.device)
    expected_q = reference("qkv", x, layer, expected_cache, layout)
    q = backend("qkv", x, layer, cache, layout).cpu()
    assert error(q[live], expected_q[live]) < TOLERANCE[dtype]
    assert torch.equal(cache.isnan().cpu(), expected_cache.isnan())
    assert error(cache.nan_to_num(), expected_cache.nan_to_num()) < TOLERANCE[dtype]
    expected = reference("attention", q, layer, cache.cpu(), layout)
    assert error(backend("attention", q, layer, cache, layout).cpu()[live], expected[live]) < TOLERANCE[dtype]


@pytest.mark.parametrize(("heads", "kv_heads", "dim", "window"), [(4, 2, 24, None), (2, 1, 256, 70)])
def test_a_long_run_attends_as_its_rows_do_in_short_steps(heads, kv_heads, dim, window):
    backend, rows = Backend("triton"), 260
    layer = Attention(
        torch.zeros(1).half(), None, None, None, torch.zeros(400, dim), heads, kv_heads, dim, dim**-0.5, window
    )
    q, cache = torch.randn(rows, heads, dim).half(), torch.randn(2, kv_heads, 400, dim).half()
    slots = np.random.default_rng(0).permutation(400).astype(np.int32)[:330]

    def layout(count):
        batch = Batch(rows, rows)
        batch.add([0] * count, slots)
        return lay_out(backend, layer, batch, count)

    assert layout(rows).plan.long_runs and not layout(9).plan.long_runs
    mixed = backend("attention", q, layer, cache, layout(rows))
    assert error(mixed, reference("attention", q, layer, cache, layout(rows))) < TOLERANCE[torch.float16]
    if DEVICE == "cuda":  # the interpreter's matrix products round by their shape
        assert torch.equal(mixed[-9:], backend("attention", q[-9:], layer, cache, layout(9)))


def awkward_logits(vocabulary):
    logits = 3 * torch.randn(7, vocabulary)
    logits[1] = logits[1].round()  # ties
    logits[2, 30:] = -torch.inf
    logits[3, 17], logits[4, -1], logits[5] = torch.nan, torch.inf, -torch.inf
    return logits


@pytest.mark.parametrize(("vocabulary", "k"), [(37, 37), (2500, 1), (2500, 12)])
def test_top_k(backend, vocabulary, k):
    logits = awkward_logits(vocabulary)
    (logprobs, ids), (expected, expected_ids) = backend("top_k", logits, k), reference("top_k", logits, k)
    assert torch.equal(ids.cpu(), expected_ids)
    torch.testing.assert_close(logprobs.cpu(), expected, equal_nan=True)


def draws(rows, temperature, top_k, top_p):
    keys, counters = torch.randint(2**62, (rows,)), torch.randint(1000, (rows,), dtype=torch.int32)
    top_ks = torch.full((rows,), top_k, dtype=torch.int32)
    return Draws(keys, counters, torch.full((rows,), temperature), top_ks, torch.full((rows,), top_p))


@pytest.mark.parametrize("settings", [(1.0, 0, 1.0), (2.5, 5, 1.0), (2.0, 0, 0.3), (3.0, 40, 0.5), (0.7, 2500, 0.9)])
def test_sample(backend, settings):
    logits, how = torch.cat([awkward_logits(2500), 3 * torch.randn(5, 2500)]), draws(12, *settings)
    assert torch.equal(backend("sample", logits, how).cpu(), reference("sample", logits, how))


def test_samples_follow_the_filtered_distribution():
    logits = torch.tensor([0.4, 0.3, 0.15, 0.1, 0.05]).log().expand(20_000, -1).contiguous()
    # Top 4 hold 0.95; the first two hold under 0.8 of that, and the first three do not.
    counts = CpuOps().sample(logits, draws(20_000, 1.0, 4, 0.8)).bincount(minlength=5) / 20_000
    torch.testing.assert_close(counts, torch.tensor([0.4, 0.3, 0.15, 0, 0]) / 0.85, atol=0.012, rtol=0)


def test_perturb_and_update(backend):
    latents, weights, key = torch.randn(3, 101), torch.randn(4), 2**62 + 12345
    assert error(backend("perturb", latents, 0.7, key, 5, 4), reference("perturb", latents, 0.7, key, 5, 4)) < 1e-5
    assert error(backend("update", latents, weights, key, 5), reference("update", latents, weights, key, 5)) < 1e-5


def test_noise_is_unit_normal_and_independent():
    noise = torch.cat(
        [REFERENCE.perturb(torch.zeros(50_000), 1.0, key, step, 2) for key, step in [(1, 0), (1, 1), (2, 0)]]
    )
    torch.testing.assert_close(noise @ noise.T / 50_000, torch.eye(6), atol=0.025, rtol=0)
    assert abs((noise**4).mean() - 3) < 0.1
