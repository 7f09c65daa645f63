"""Every backend's ops against the reference, computed in fp32 from the same values, at odd shapes."""

import sys
from contextlib import nullcontext
from dataclasses import fields, is_dataclass, replace
from types import SimpleNamespace
from unittest.mock import Mock

import no_gpu
import numpy as np
import pytest
import torch
from tiny import DEVICE, error

from latentfuse.runtime.execute.batch import Batch
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Draws, Layout, Norm
from latentfuse_kernels.cpu import CpuOps, instruction_sets
from latentfuse_kernels.matrix import Matrix

REFERENCE = Ops()
# A few roundings to the dtype; fp32's allows for another order of summation.
TOLERANCE = {torch.float32: 1e-5, torch.float16: 1.5e-3, torch.bfloat16: 1e-2}
# The GPU's default mode and its batch-invariant one, and the card whose tiles each takes where there is no GPU.
GPU_MODES = {"triton": 90, "triton-invariant": 86}


class Backend:
    """Calls an op with its arguments on the backend's device, and its activations in the dtype that it uses."""

    def __init__(self, name):
        self.is_gpu, self.device = name in GPU_MODES, DEVICE if name in GPU_MODES else "cpu"
        self.interpreted = self.is_gpu and DEVICE == "cpu"
        if self.is_gpu:
            gpu = pytest.importorskip("latentfuse_kernels.gpu")
            target = no_gpu.interpreted_target(GPU_MODES[name]) if self.interpreted else None
            self.ops = gpu.GpuOps(torch.device(DEVICE), name == "triton-invariant", target)
        else:
            self.ops = CpuOps(name)

    def activation(self, x):
        return x if self.is_gpu else x.float()

    def __call__(self, op, *arguments):
        arguments = [convert(it, lambda t: t.to(self.device)) for it in arguments]
        with no_gpu.as_on_cuda() if self.interpreted else nullcontext():
            return getattr(self.ops, op)(*arguments)


def convert(value, change):
    if is_dataclass(value):
        return replace(value, **{f.name: convert(getattr(value, f.name), change) for f in fields(value)})
    if isinstance(value, torch.dtype):
        return change(torch.empty(0, dtype=value)).dtype
    return change(value) if isinstance(value, torch.Tensor) else value


def reference(op, *arguments):
    return getattr(REFERENCE, op)(
        *(convert(it, lambda t: t.float() if t.is_floating_point() else t) for it in arguments)
    )


@pytest.fixture(params=[*instruction_sets(), *GPU_MODES])
def backend(request):
    return Backend(request.param)


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request, backend):
    if request.param == torch.bfloat16 and backend.interpreted:
        pytest.skip("Triton's interpreter computes bf16 wrongly")
    return request.param


@pytest.fixture(autouse=True)
def poisoned_buffers():
    """In deterministic mode torch fills new memory with NaN, so an element that a kernel skips shows."""
    torch.manual_seed(0)
    torch.use_deterministic_algorithms(True, warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def matrix(rows, columns, dtype, size=1, scale=1.0):
    return Matrix((size * torch.randn(rows, columns) * columns**-0.5).to(dtype), scale)


def norm(size, dtype, offset=0.0):
    return Norm((1 - offset + 0.3 * torch.randn(size)).to(dtype), 1e-5, offset)


@pytest.mark.parametrize("scale", [1.0, 12.0])
def test_embed(backend, dtype, scale):
    tokens = torch.tensor([4, -2, 0, -1, 10], dtype=torch.int32)
    arguments = tokens, matrix(11, 1030, dtype, scale=3.5), torch.randn(2, 1030), scale
    assert torch.equal(backend("embed", *arguments).cpu(), REFERENCE.embed(*arguments))


@pytest.mark.parametrize("eps", [1e-5, None])
def test_norm(backend, dtype, eps):
    arguments = 3 * torch.randn(3, 70), replace(norm(70, dtype, 1.0), eps=eps)
    assert error(backend("norm", *arguments), reference("norm", *arguments)) < TOLERANCE[dtype]


@pytest.mark.parametrize("final", [False, True])
def test_tap(backend, dtype, final):
    x, codes, vectors = (
        backend.activation(torch.randn(4, 70).to(dtype)),
        torch.tensor([0, 2, -1, 0]).int(),
        torch.randn(2, 70),
    )
    stream, scaling = (x, None) if final else (torch.randn(4, 70), norm(70, dtype, 1.0))
    edited = torch.stack([stream[0].float(), stream[1] + vectors[1], vectors[0], stream[3].float()])
    normed = edited if final else torch.cat([x[:1], reference("norm", edited[1:3], scaling), x[3:]])
    for ops, device in ((REFERENCE, "cpu"), (backend.ops, backend.device)):
        own_x = x.to(device, copy=True)
        own = own_x if final else stream.to(device, copy=True)
        copy = ops.tap(own, codes.to(device), vectors.to(device), True, convert(scaling, lambda t: t.to(device)), own_x)  # noqa: B023
        assert max(error(copy, edited), error(own, edited), error(own_x, normed)) < TOLERANCE[dtype]
        assert torch.equal(own_x[::3].cpu(), x[::3])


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
    arguments = backend.activation(torch.randn(rows, 200).to(dtype)), matrix(2 * 75, 200, dtype, 2), activation
    assert error(backend("gated", *arguments), reference("gated", *arguments)) < TOLERANCE[dtype]


@pytest.mark.parametrize("scale", [1.0, 0.3])
def test_logits(backend, dtype, scale):
    x, weight = backend.activation(torch.randn(9, 72).to(dtype)), matrix(301, 72, dtype, scale=scale)
    rows = torch.tensor([8, 0, 3, 3], dtype=torch.int32)
    assert error(backend("logits", x, rows, weight), reference("logits", x, rows, weight)) < 1e-5
    assert error(backend("project", x.float(), weight), scale * x.float() @ weight.data.float().T) < 1e-5
    back = torch.randn(3, 301)
    assert error(backend("back_project", back, weight), scale * back @ weight.data.float()) < TOLERANCE[dtype]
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
    ("heads", "kv_heads", "dim", "rotated", "window", "normed"),
    [
        (4, 2, 16, 16, None, None),
        (7, 1, 24, 24, 40, "heads"),
        (2, 2, 256, 256, 3, "heads"),
        (3, 1, 24, 18, None, "heads"),
        (9, 3, 128, 2, 5, "whole"),
    ],
)
def test_qkv_and_attention(backend, dtype, heads, kv_heads, dim, rotated, window, normed):
    width, angles = (heads + 2 * kv_heads) * dim, 6 * torch.rand(140, rotated // 2)
    bias = torch.randn(width).to(dtype) if normed else None
    norms = [normed and norm(dim * (count if normed == "whole" else 1), dtype, 1.0) for count in (heads, kv_heads)]
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = Attention(matrix(width, 40, dtype), bias, *norms, rotation, heads, kv_heads, dim, dim**-0.5, window, dtype)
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


@pytest.mark.parametrize("backend", GPU_MODES, indirect=True)
def test_many_rows_go_to_cublas_unless_results_must_be_batch_invariant(backend, dtype, monkeypatch):
    rows, angles = 130, 6 * torch.rand(130, 8)
    rotation = torch.cat([angles.cos(), angles.sin()], dim=1)
    layer = Attention(
        matrix(64, 40, dtype), torch.randn(64).to(dtype), None, None, rotation, 2, 1, 16, 0.25, None, dtype
    )
    x, layout = torch.randn(rows, 40).to(dtype), runs_layout(backend, layer, [(rows, np.arange(rows, dtype=np.int32))])
    expected_cache, cache = torch.zeros(2, 1, rows, 16), torch.zeros(2, 1, rows, 16, dtype=dtype, device=backend.device)
    expected_q = reference("qkv", x, layer, expected_cache, layout)
    monkeypatch.setattr(torch, "mm", cublas := Mock(wraps=torch.mm))
    assert error(backend("qkv", x, layer, cache, layout), expected_q) < TOLERANCE[dtype]
    assert error(cache, expected_cache) < TOLERANCE[dtype]
    assert cublas.called != backend.ops.batch_invariant


def test_a_projection_may_pass_the_range_of_float16(backend):
    """Gemma norms it before it joins the residual stream, which may be beyond that range too."""
    x, residual = backend.activation(300 * torch.randn(130, 64).half()), 1e5 * torch.randn(130, 48)
    arguments = x, matrix(48, 64, torch.float16, 300), norm(48, torch.float16), residual, norm(48, torch.float16)
    for wanted, actual in zip(reference("add_norm", *arguments), backend("add_norm", *arguments), strict=True):
        assert error(actual, wanted) < TOLERANCE[torch.float16]


def runs_layout(backend, layer, runs):
    """For each run, its count of rows and its sequence's slots."""
    batch = Batch(999, 999)
    for rows, slots in runs:
        batch.add([0] * rows, slots)
    return lay_out(backend, layer, batch, len(batch))


def attention_inputs(rows, heads, kv_heads, dim, window, dtype=torch.float16):
    """q, a layer, a pool of 700 slots, and those slots shuffled."""
    weight, rotation = Matrix(torch.zeros(1, dtype=dtype)), torch.zeros(400, dim)
    layer = Attention(weight, None, None, None, rotation, heads, kv_heads, dim, 0.8 * dim**-0.5, window, dtype)
    q, cache = torch.randn(rows, heads, dim).to(dtype), torch.randn(2, kv_heads, 700, dim).to(dtype)
    return q, layer, cache, np.random.default_rng(0).permutation(700).astype(np.int32)


@pytest.mark.parametrize("mode", GPU_MODES)
@pytest.mark.parametrize("shape", [(4, 2, 24, None), (2, 1, 256, 70), (1, 1, 20, 9)], ids=str)
def test_a_long_run_attends_as_its_rows_do_in_short_steps(mode, shape, monkeypatch):
    backend, (q, layer, cache, slots) = Backend(mode), attention_inputs(260, *shape)
    whole, end = (runs_layout(backend, layer, [(rows, slots[:330])]) for rows in (260, 9))
    gpu = sys.modules["latentfuse_kernels.gpu"]
    monkeypatch.setattr(gpu, "flash_attention", flash := Mock(wraps=gpu.flash_attention))
    assert whole.plan.long_runs and not end.plan.long_runs
    mixed = backend("attention", q, layer, cache, whole)
    assert error(mixed, reference("attention", q, layer, cache, whole)) < TOLERANCE[torch.float16]
    assert flash.called == (mode == "triton" and layer.head_dim != 20)  # it takes only multiples of 8
    if DEVICE == "cuda" and not flash.called:  # the interpreter's matrix products round by their shape
        assert torch.equal(mixed[-9:], backend("attention", q[-9:], layer, cache, end))


@pytest.mark.parametrize("backend", GPU_MODES, indirect=True)
def test_long_runs_share_a_step_with_short_ones(backend, dtype, monkeypatch):
    monkeypatch.setattr("latentfuse_kernels.gpu.tiling.LONG_RUN", 16)
    q, layer, cache, slots = attention_inputs(41, 2, 1, 16, 30, dtype)
    layout = runs_layout(backend, layer, [(2, slots[:40]), (16, slots[40:56]), (1, slots[60:70]), (22, slots[99:300])])
    assert len(layout.plan.long_runs) == (0 if dtype == torch.float32 else 2)
    arguments = q, layer, cache, layout
    assert error(backend("attention", *arguments), reference("attention", *arguments)) < TOLERANCE[dtype]


@pytest.mark.skipif(DEVICE == "cuda", reason="it watches the interpreter's loads")
def test_a_sliding_layer_reads_only_the_chunks_in_its_window(monkeypatch):
    from triton.runtime.interpreter import interpreter_builder as builder

    backend, (q, sliding, cache, slots) = Backend("triton"), attention_inputs(3, 2, 1, 16, 40)
    layout, load, reads = (
        runs_layout(backend, sliding, [(2, slots[:390]), (1, slots[400:])]),
        builder.create_masked_load,
        [],
    )

    def watched(pointers, mask, *rest):
        offsets = pointers.data[mask.data].astype(np.int64) - cache.data_ptr()
        reads[-1] += int(((offsets >= 0) & (offsets < cache[0].nbytes)).sum()) // 16
        return load(pointers, mask, *rest)

    monkeypatch.setattr(builder, "create_masked_load", watched)
    for layer in sliding, replace(sliding, window=None):  # as in Gemma 3, one plan serves both kinds
        reads.append(0)
        arguments = q, layer, cache, layout
        assert error(backend("attention", *arguments), reference("attention", *arguments)) < TOLERANCE[torch.float16]
    assert reads == [(390 - 256) + (300 - 256), 390 + 300]


@pytest.mark.parametrize("backend", GPU_MODES, indirect=True)
def test_a_large_group_of_large_heads(backend, dtype):
    """A card with little shared memory takes shorter chunks of keys for it."""
    q, layer, cache, slots = attention_inputs(1, 17, 1, 256, None, dtype)
    arguments = q, layer, cache, runs_layout(backend, layer, [(1, slots[:70])])
    assert error(backend("attention", *arguments), reference("attention", *arguments)) < TOLERANCE[dtype]


@pytest.mark.skipif(DEVICE == "cuda", reason="the other tests run the real package where it is installed")
@pytest.mark.parametrize("window", [None, 5])
def test_a_long_run_is_handed_to_the_flash_attn_package(window, monkeypatch):
    def flash_attn_func(q, k, v, softmax_scale, causal, window_size):
        [q], [k], [v], (left, right) = q, k, v, window_size
        return no_gpu.flash_attention(q, k, v, softmax_scale, (left, 0 if causal else right))[None]

    backend, (q, layer, cache, slots) = Backend("triton"), attention_inputs(20, 2, 1, 16, window)
    monkeypatch.setitem(sys.modules, "flash_attn", SimpleNamespace(flash_attn_func=Mock(wraps=flash_attn_func)))
    monkeypatch.setattr("latentfuse_kernels.gpu.flash.PACKAGE", True)
    monkeypatch.setattr("latentfuse_kernels.gpu.tiling.LONG_RUN", 16)
    arguments = q, layer, cache, runs_layout(backend, layer, [(20, slots[:50])])
    assert error(backend("attention", *arguments), reference("attention", *arguments)) < TOLERANCE[torch.float16]
    assert sys.modules["flash_attn"].flash_attn_func.called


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


@pytest.mark.parametrize(("vocabulary", "temperature"), [(37, 1.0), (2500, 1.0), (2500, 0.125)])
def test_softmax(backend, vocabulary, temperature):
    logits = awkward_logits(vocabulary)
    shares, entropy = backend("softmax", logits, temperature)
    expected = (logits.double() / temperature).softmax(1)
    for found in ((shares, entropy), reference("softmax", logits, temperature)):
        torch.testing.assert_close(found[0].cpu(), expected.float(), rtol=1e-5, atol=1e-20, equal_nan=True)
        torch.testing.assert_close(found[1].cpu(), -expected.xlogy(expected).sum(1).float(), equal_nan=True)
    assert torch.equal(backend("softmax", logits[2:3], temperature)[1], entropy[2:3])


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
