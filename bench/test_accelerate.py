"""Scripts written for transformers, unchanged, on the plain model and on `accelerate(model)`; and exact gradients.

On a CPU the plain model would take minutes, so a stated sample of its forward calls is timed and scaled up.
"""

import copy
from functools import partial

import pytest
import torch
from measure import SMOL, race, random_ids, random_model, seconds
from transformers import AutoModelForCausalLM, AutoTokenizer, DynamicCache

from latentfuse import Engine, Question, accelerate
from latentfuse.compat import CACHE_NAME
from latentfuse.text.chat import Chat

PROBLEMS = [
    "A train covers 180 km in 3 hours. How far does it go in 5 hours at the same speed?",
    "A bakery sells 48 rolls in the morning and half as many in the afternoon. Each roll costs 3 dollars, and the "
    "flour for the whole day costs 55 dollars. The baker shares what is left equally with her assistant. How many "
    "dollars does each of them take home that evening?",
]
LATENTS, STEPS, ANSWER, DECODED = 8, 10, 128, 200


class OwnCache(DynamicCache):
    pass


def ltpo_loop(model, ids, steps):
    """Latent rows near the prompt's end are edited in place, and the whole prompt is run again."""
    x, mask = model.get_input_embeddings()(ids).detach(), torch.ones_like(ids)
    span = slice(-LATENTS - 5, -5)
    latents = x[0, span].clone()
    for _ in range(steps):
        noise = 0.05 * torch.randn_like(latents)
        x[0, span] = latents + noise
        with torch.no_grad():
            logits = model(inputs_embeds=x, attention_mask=mask, return_dict=True)["logits"]
        reward = -logits[0, span.start : span.stop + 1].float().log_softmax(-1).topk(10).values.mean().item()
        latents += 0.04 * reward * noise
    x[0, span] = latents
    return {"inputs_embeds": x, "attention_mask": mask}


def answer(model, inputs, count):
    return model.generate(**inputs, max_new_tokens=count, min_new_tokens=count, do_sample=False)


def uncached_decode(model, ids, count):
    for _ in range(count):
        with torch.no_grad():
            state = model.model(ids, output_hidden_states=True)[0][:, -1]
        logits = model.lm_head(state.clone().requires_grad_())
        ids = torch.cat([ids, logits.argmax(-1, keepdim=True)], 1)
    return ids


def pair(plain):
    """The model, and an accelerated one on the same parameters."""
    return plain, accelerate(copy.deepcopy(plain, {id(it): it for it in plain.parameters()}))


@pytest.fixture(scope="module", params=["float32", "bfloat16"])
def smol(request):
    plain, chat = (
        AutoModelForCausalLM.from_pretrained(SMOL["360M"], dtype=request.param),
        Chat(AutoTokenizer.from_pretrained(SMOL["360M"])),
    )
    return *pair(plain), *(torch.tensor([chat.ask(Question(text + " ..." * LATENTS))]) for text in PROBLEMS)


@pytest.fixture(scope="module", params=["Qwen3-8B", "Qwen2.5-1.5B-Instruct"])
def large(request):
    yield *pair(random_model(request.param)), *(torch.tensor([random_ids(128, seed)]).cuda() for seed in (0, 1))
    torch.cuda.empty_cache()


def ltpo_figures(models, sampled_steps):
    plain, fast, other, ids = models
    answer(fast, ltpo_loop(fast, other, 2), 16)
    answer(plain, {"input_ids": other[:, :4]}, 2)
    times, inputs = {}, {}
    for name, model, steps in (("accelerated", fast, STEPS), ("plain", plain, sampled_steps)):
        loop = seconds(lambda model=model, steps=steps: inputs.update(ltpo_loop(model, ids, steps)))
        times[f"{name} loop, s"] = loop * STEPS / steps
        times[f"{name} generate, s"] = seconds(partial(answer, model, inputs, ANSWER))
    ours, theirs = (times[f"{name} loop, s"] + times[f"{name} generate, s"] for name in ("accelerated", "plain"))
    assert not fast.acceleration.fallbacks
    return {
        "prompt": ids.shape[1],
        "plain steps timed": f"{sampled_steps} of {STEPS}",
        **times,
        "speed-up": theirs / ours,
    }


def decode_figures(models, sampled_calls):
    plain, fast, other, ids = models
    uncached_decode(fast, uncached_decode(fast, other, 3)[:, 1:], 1)
    uncached_decode(plain, other[:, :4], 1)
    texts = []
    ours = seconds(lambda: texts.append(uncached_decode(fast, ids, DECODED)))
    lengths = [ids.shape[1] + int((call + 0.5) * DECODED / sampled_calls) for call in range(sampled_calls)]
    theirs = sum(seconds(partial(uncached_decode, plain, texts[0][:, :n], 1)) for n in lengths) * DECODED / len(lengths)
    assert not fast.acceleration.fallbacks
    sample = f"{sampled_calls} of {DECODED}, evenly spaced"
    return {"plain calls timed": sample, "plain, s": theirs, "accelerated, s": ours, "speed-up": theirs / ours}


@torch.no_grad()
def fallback_figures(models, rounds):
    """One token is the shortest call there is. A hook in the last layer is the reason that takes longest to find."""
    plain, fast, ids, _ = models
    contenders, found = {"plain": plain, "accelerated": fast}, {}
    for reason, options in (("cache of another class", lambda: {CACHE_NAME: OwnCache()}), ("hook", dict)):
        hooks = [it.model.layers[-1].mlp.down_proj.register_forward_hook(lambda *_: None) for it in (plain, fast)]
        calls = {name: lambda it=it, more=options: it(ids[:, :1], **more()) for name, it in contenders.items()}
        times = race(calls, rounds)
        found[f"{reason}: plain, ms"] = 1e3 * times["plain"]
        found[f"{reason}: slower by, %"] = 100 * (times["accelerated"] / times["plain"] - 1)
        for hook in hooks:
            hook.remove()
    fast.acceleration.fallbacks.clear()
    return found


def gradient_figures(models, rounds):
    """The confidence's gradient for 9 rows. transformers differentiates the whole sequence, with frozen weights."""
    plain, _, _, ids = models
    engine, embed = Engine(plain.requires_grad_(False), kv_tokens=4096), plain.get_input_embeddings()
    rows, context = embed(ids[:, -9:]), engine.prefill(ids[0, :-9])

    def autograd():
        latents = rows.clone().requires_grad_()
        logits = plain(inputs_embeds=torch.cat([embed(ids[:, :-9]), latents], 1), logits_to_keep=9).logits
        logits.float().log_softmax(-1).topk(10).values.mean().backward()

    def together(model):
        return model.gather(model.gradient(context, rows) for _ in range(28))

    times = race({"transformers, ms": autograd}, rounds, warm_up=ids.is_cuda)
    times |= race({"engine, ms": partial(engine.gradient, context, rows)}, 3)
    if ids.is_cuda:
        times["engine, each of 28 questions, ms"] = race({"": partial(engine.run, together)}, 3)[""] / 28
    return {name: 1e3 * time for name, time in times.items()}


def test_cpu_ltpo_loop_then_generate(smol, figures):
    figures(partial(ltpo_figures, smol, 2))


def test_cpu_uncached_decode(smol, figures):
    figures(partial(decode_figures, smol, 2))


def test_cpu_fallback(smol, figures):
    figures(partial(fallback_figures, smol, 25))


def test_cpu_gradient(smol, figures):
    figures(partial(gradient_figures, smol, 1))


@pytest.mark.gpu
def test_gpu_ltpo_loop_then_generate(large, figures):
    large[1](large[2][:, :2])
    # Random weights repeat themselves, and would accept every draft.
    large[1].acceleration._session.engine.scheduler.speculator = None
    figures(partial(ltpo_figures, large, STEPS))


@pytest.mark.gpu
def test_gpu_uncached_decode(large, figures):
    figures(partial(decode_figures, large, 20))


@pytest.mark.gpu
def test_gpu_fallback(large, figures):
    figures(partial(fallback_figures, large, 15))


@pytest.mark.gpu
@torch.no_grad()
def test_gpu_prompt_never_seen(large, figures):
    """Nothing can be reused, so this is the worst case for an accelerated call."""
    prompts = (torch.tensor([random_ids(2000, seed)]).cuda() for seed in range(2, 99))
    calls = {name: lambda it=it: it(next(prompts)) for name, it in zip(("plain", "accelerated"), large, strict=False)}
    figures(lambda: {f"{name}, 2,000 tokens, ms": 1e3 * time for name, time in race(calls, 3).items()})


@pytest.mark.gpu
def test_gpu_gradient(large, figures):
    figures(partial(gradient_figures, large, 3))
