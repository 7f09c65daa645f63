"""Gradients over a cached prompt, against transformers' autograd over the whole sequence."""

import pytest
import tiny
import torch

from latentfuse.runtime.execute import linear
from latentfuse.runtime.execute.gradient import GradientRunner
from latentfuse_kernels.backward import GradientOps


def confidence(logits, hidden):
    return -logits.log_softmax(-1).topk(10).values.mean()


def autograd(reference, prompt, candidate, objective=confidence):
    candidate = candidate.clone().requires_grad_()
    inputs = torch.cat([tiny.embed(reference, prompt), candidate.to(reference.device, reference.dtype)])
    logits, hidden = tiny.forward(reference, inputs)
    value = objective(logits[len(prompt) :].float(), hidden[len(prompt) :].float())
    return value.detach(), torch.autograd.grad(value, candidate)[0]


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("length", [0, 13])
def test_the_gradient_is_transformers(family, length):
    reference, prompt = tiny.model(family), tiny.ids(length)
    engine, candidates = tiny.engine(tiny.model(family)), tiny.vectors(3, 9, reference.config.hidden_size)
    values, gradients = engine.gradient(prompt, candidates)
    assert tiny.error(values, engine.score(prompt, candidates).confidence) < 1e-5
    for candidate, value, gradient in zip(candidates, values, gradients, strict=True):
        expected_value, expected = autograd(reference, prompt, candidate)
        assert tiny.error(value, expected_value) < 1e-5
        assert tiny.error(gradient, expected) < 1e-4


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("rows", [9, 20])
def test_a_16_bit_gradient_is_as_close_to_fp32_as_transformers_own(dtype, rows):
    def objective(logits, hidden):
        return logits.log_softmax(-1)[..., 7].mean(-1)

    half, prompt, candidate = tiny.model().to(dtype), tiny.ids(13), tiny.vectors(rows, 64).to(dtype).float()
    exact = autograd(tiny.model().to(dtype).float(), prompt, candidate, objective)[1]
    theirs = autograd(half, prompt, candidate, objective)[1]
    _, [ours] = tiny.engine(half).gradient(prompt, candidate[None], lambda scores: objective(scores.logits, None))
    assert ours.dtype == torch.float32
    assert tiny.error(ours, exact) < 2 * tiny.error(theirs, exact)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("tracked", [False, True])
def test_a_wide_product_loses_nothing_to_the_weights_dtype(dtype, tracked, monkeypatch):
    monkeypatch.setattr("latentfuse_kernels.reference.WIDENED", 1000)
    a, b = 1e-8 * tiny.vectors(3, 90).to(tiny.DEVICE), tiny.vectors(90, 64).to(tiny.DEVICE, dtype)
    product = linear.wide_product(a.requires_grad_(tracked), b)
    assert product.requires_grad == tracked and tiny.error(product, a.double() @ b.double()) < 1e-6


def test_a_score_is_differentiable_when_its_candidates_require_it():
    def objective(logits, hidden):
        return logits[..., 5].sum() + hidden.square().mean()

    live, prompt = tiny.model("qwen2").requires_grad_(), tiny.ids(11)
    engine, latents = tiny.engine(live), tiny.vectors(4, 96).requires_grad_()
    scores = engine.score(prompt, 2 * latents[None])
    engine.generate([tiny.ids(30, seed=1)], 4)  # takes the prompt's slots before backward runs
    objective(scores.logits, scores.hidden_states).backward()
    expected = autograd(tiny.model("qwen2"), prompt, 2 * latents.detach(), objective)[1]
    assert tiny.error(latents.grad, 2 * expected) < 1e-4
    assert all(parameter.grad is None for parameter in live.parameters())
    with torch.no_grad():
        assert not engine.score(prompt, latents[None]).confidence.requires_grad


@pytest.mark.parametrize("kv_tokens, pass_rows, passes", [(4096, 256, [21]), (4096, 10, [10, 6, 5]), (48, 256, None)])
def test_questions_share_a_pass_and_get_their_own_gradients(kv_tokens, pass_rows, passes, monkeypatch):
    reference = tiny.model("gemma3_text")
    engine = tiny.engine(tiny.model("gemma3_text"), kv_tokens=kv_tokens, batch_invariant=True)
    jobs = [(tiny.ids(n, n), tiny.vectors(rows, 64, seed=n)) for n, rows in [(2, 5), (31, 5), (17, 6), (9, 5)]]
    sizes, real = [], GradientRunner.run
    monkeypatch.setattr(GradientOps, "graph_rows", pass_rows)
    monkeypatch.setattr(GradientRunner, "run", lambda *it: sizes.append(len(it[1])) or real(*it))
    results = engine.run(lambda model: model.gather(model.gradient(prompt, rows[None]) for prompt, rows in jobs))
    for (prompt, rows), (_, gradients) in zip(jobs, results, strict=True):
        assert tiny.error(gradients[0], autograd(reference, prompt, rows)[1]) < 1e-4
    assert passes is None or sizes == passes
    assert engine.kv_tokens_used == 0


def test_a_batch_invariant_gradient_has_the_same_bits_among_others():
    engine = tiny.engine(tiny.model().bfloat16(), batch_invariant=True)
    jobs = [(tiny.ids(n, n), tiny.vectors(1, 9, 64, seed=n)) for n in (3, 40, 17)]
    together = engine.run(lambda model: model.gather(model.gradient(*job) for job in jobs))
    assert all(torch.equal(engine.gradient(*job)[1], it[1]) for job, it in zip(jobs, together, strict=True))


@pytest.mark.parametrize("family", ["qwen2", "gemma3_text"])
def test_many_candidates_on_a_long_prompt_keep_one_copy_of_its_kv(family):
    engine, prompt = tiny.engine(tiny.model(family)), tiny.ids(600)
    rows, kept = tiny.vectors(16, 2, engine.checkpoint.decoder.spec.hidden).requires_grad_(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda it: kept.append(it.numel()) or it, lambda it: it):
        scores = engine.score(prompt, rows)
    assert sum(kept) < 4 * 600 * engine.checkpoint.decoder.spec.kv_values
    engine.generate([tiny.ids(600, seed=1)], 1)  # takes the prompt's slots before backward runs
    scores.confidence.sum().backward()
    expected = autograd(tiny.model(family), prompt, rows[-1].detach())[1]
    assert tiny.error(rows.grad[-1], expected) < 1e-4
    assert tiny.error(engine.gradient(prompt, rows)[1][-1], expected) < 1e-4


def test_a_pass_that_runs_out_of_memory_is_halved(monkeypatch):
    def at_most_two(runner, batch, *others):
        if len(batch.tables) > 2:
            raise torch.OutOfMemoryError
        return real(runner, batch, *others)

    async def too_large(model):
        with pytest.raises(torch.OutOfMemoryError):
            await model.gradient(tiny.ids(4), tiny.vectors(3, 3, 64))

    engine, real = tiny.engine(), GradientRunner.run
    jobs = [(tiny.ids(n, n), tiny.vectors(n % 2 + 1, 3, 64, seed=n)) for n in range(2, 7)]
    monkeypatch.setattr(GradientRunner, "run", at_most_two)
    _, *results = engine.run(lambda model: model.gather([too_large(model), *(model.gradient(*job) for job in jobs)]))
    for (prompt, rows), (_, gradients) in zip(jobs, results, strict=True):
        assert tiny.error(gradients[-1], autograd(tiny.model(), prompt, rows[-1])[1]) < 1e-4


def test_a_model_made_in_inference_mode_has_gradients_too():
    with torch.inference_mode():
        model, prompt = tiny.model().to(tiny.DEVICE), tiny.ids(8)
    _, [gradient] = tiny.engine(model).gradient(prompt, tiny.vectors(1, 3, 64))
    assert tiny.error(gradient, autograd(tiny.model(), prompt, tiny.vectors(3, 64))[1]) < 1e-4


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_gradient_ignores_the_callers_grad_mode(mode):
    engine, prompt, rows = tiny.engine(), tiny.ids(8), tiny.vectors(3, 64)
    with mode():
        _, [gradient] = engine.gradient(prompt, rows[None])
    assert tiny.error(gradient, autograd(tiny.model(), prompt, rows)[1]) < 1e-4


@pytest.mark.parametrize(
    "objective, message",
    [(lambda it: it.confidence.item(), "has no gradient"), (lambda it: it.top_logprobs, r"1 value,.*\[1, 3, 10\]")],
)
def test_a_bad_objective_fails_alone(objective, message):
    engine, prompt, rows = tiny.engine(), tiny.ids(8), tiny.vectors(1, 3, 64)

    async def refused(model):
        with pytest.raises(ValueError, match=message):
            await model.gradient(prompt, rows, objective)

    _, (_, [gradient]) = engine.run(lambda model: model.gather([refused(model), model.gradient(prompt, rows)]))
    assert tiny.error(gradient, autograd(tiny.model(), prompt, rows[0])[1]) < 1e-4


def test_a_cpus_gradient_has_the_same_bits_on_any_count_of_threads():
    model = tiny.model(hidden_size=512, num_attention_heads=32, num_key_value_heads=32)
    engine, candidates = tiny.engine(model, device="cpu"), tiny.vectors(1, 9, 512)
    for length in (97, 120, 151):
        gradients = []
        for threads in (1, 2, 3):
            torch.set_num_threads(threads)
            gradients.append(engine.gradient(tiny.ids(length), candidates)[1])
        assert all(torch.equal(gradient, gradients[0]) for gradient in gradients[1:])
