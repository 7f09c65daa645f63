"""Gradients beyond float16's range, through float16 weights, on the CPU's code path and on the GPU's, against fp64."""

from contextlib import nullcontext

import no_gpu
import pytest
import tiny
import torch

from latentfuse.methods.shared.lm_head import LatentHead
from latentfuse.runtime.execute.linear import Linear

ROUNDINGS = 1e-2  # about ten of float16's


@pytest.fixture(params=["cpu", "gpu"])
def device(request, monkeypatch):
    """Without a GPU, its path runs on CPU tensors, with the Triton kernels in the interpreter."""
    imagined = request.param == "gpu" and tiny.DEVICE == "cpu"
    if imagined:
        pytest.importorskip("triton")
        ops = no_gpu.gpu_ops(80, "cpu", False)
        ops.graph_rows = 0
        monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_, **__: ops)
    with no_gpu.as_on_cuda() if imagined else nullcontext():
        yield "cpu" if request.param == "cpu" else tiny.DEVICE


def objective(logits, hidden):
    return logits.log_softmax(-1)[..., 7].mean(-1) + hidden[..., 3].mean(-1)


def exact_gradient(half, prompt, candidate):
    reference, candidate = half.cpu().double(), candidate.double().requires_grad_()
    logits, hidden = tiny.forward(reference, torch.cat([tiny.embed(reference, prompt), candidate]))
    return torch.autograd.grad(objective(logits[len(prompt) :], hidden[len(prompt) :]), candidate)[0]


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_a_gradient_is_right_at_any_scale(device, family):
    model, prompt = tiny.model(family).half(), tiny.ids(5)
    engine, candidate = tiny.engine(model, device=device), tiny.vectors(4, model.config.hidden_size).half().float()
    scales = torch.tensor([1e-12, 1e-6, 1.0, 1e8], device=device)
    _, gradients = engine.gradient(
        prompt, candidate.expand(4, -1, -1), lambda scores: scales * objective(scores.logits, scores.hidden_states)
    )
    expected = exact_gradient(tiny.model(family).half(), prompt, candidate)
    assert all(tiny.error(it / scale, expected) < ROUNDINGS for it, scale in zip(gradients, scales, strict=True))


def test_a_gradient_survives_a_projection_beyond_float16(device):
    """Gemma norms its MLP's output, which can be far above 65,504."""

    def loud():
        model = tiny.model("gemma3_text")
        model.model.layers[0].mlp.down_proj.weight *= 5e4
        return model.half()

    prompt, candidate = tiny.ids(5), tiny.vectors(1, 4, 64).half().float()
    engine = tiny.engine(loud(), device=device)
    _, [gradient] = engine.gradient(prompt, candidate, lambda scores: objective(scores.logits, scores.hidden_states))
    assert tiny.error(gradient, exact_gradient(loud(), prompt, candidate[0])) < ROUNDINGS


@pytest.mark.parametrize("create_graph", [False, True])
def test_each_row_of_a_products_gradient_keeps_its_own_scale(device, create_graph):
    x, weight = tiny.vectors(4, 64).to(device).requires_grad_(), tiny.vectors(90, 64, seed=1).to(device).half()
    upstream = (tiny.vectors(4, 90, seed=2) * torch.tensor([[1e-25], [1e-9], [1e9], [0]])).to(device).requires_grad_()
    product = Linear.apply(lambda x, weight: x @ weight.float().T, x, weight)
    [gradient] = torch.autograd.grad(product, x, upstream, create_graph=create_graph)
    expected = upstream.double() @ weight.double()
    assert all(tiny.error(gradient[row], expected[row]) < 1e-3 for row in range(3))
    assert not gradient[3].any() and gradient.requires_grad == create_graph


def test_the_heads_policy_gradient_keeps_a_tiny_reward(device):
    head = LatentHead(tiny.engine(tiny.model().half(), device=device).checkpoint)
    latents, tokens = tiny.vectors(3, 64).to(device), torch.tensor([[5, 9, 200]], device=device)
    tracked = latents.double().requires_grad_()
    logprobs = (tracked @ head.weight.data.double().T).log_softmax(-1).gather(1, tokens.T)
    [expected] = torch.autograd.grad(1e-9 * logprobs.sum(), tracked)
    assert tiny.error(head.gradient(tokens, [1e-9], head.logits(latents)), expected) < 1e-3
