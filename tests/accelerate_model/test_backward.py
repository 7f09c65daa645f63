"""On frozen weights backward runs on the engine, over only those rows whose gradient anything can see."""

import pytest
import tiny
import torch
from twins import assert_agree, embeddings, ids, twins

from latentfuse.acceleration.replay import Replay
from latentfuse.compat import CACHE_NAME, layer_stream
from latentfuse.runtime.given_kv import GivenKv


@pytest.fixture
def pair():
    return [each.requires_grad_(False) for each in twins()]


@pytest.fixture
def rows(monkeypatch):
    """How many rows each backward pass on the engine had. A replay counts as None."""
    counts, backward, replay = [], GivenKv.backward, Replay.__call__
    monkeypatch.setattr(GivenKv, "backward", lambda *given: counts.append(given[1].shape[1]) or backward(*given))
    monkeypatch.setattr(Replay, "__call__", lambda *given: counts.append(None) or replay(*given))
    return counts


def parts(model):
    return embeddings(model, 12), embeddings(model, 3, seed=1)[0].clone().requires_grad_()


def written(prompt, latents, index=slice(7, 10)):
    prompt[0, index] = latents
    return prompt


def joined(prompt, latents):
    return torch.cat([prompt[0, :7], latents, prompt[0, 10:]])[None]


def loss(model, x, **options):
    return model(inputs_embeds=x, **options).logits[:, -4:].square().mean()


# How the input is made, and the rows that its gradient needs.
INPUTS = {
    "written": (written, 5),
    "joined": (joined, 5),
    "by indices": (lambda prompt, latents: written(prompt, latents, [4, 6, 9]), 8),
    "added": (lambda prompt, latents: prompt + latents.sum(0), 12),
}


@pytest.mark.parametrize("name", INPUTS)
@pytest.mark.parametrize("by_grad", [False, True])
def test_rows_among_constants(name, by_grad, pair, rows):
    def script(model):
        prompt, latents = parts(model)
        value = loss(model, INPUTS[name][0](prompt, latents))
        return torch.autograd.grad(value, latents) if by_grad else (value.backward(), latents.grad)

    assert_agree(pair, script)
    assert rows == [INPUTS[name][1]]


@pytest.mark.parametrize("watched", [False, True])
def test_a_hooks_vector_that_is_added_in_place(watched, pair, rows):
    def script(model):
        vector, seen = parts(model)[1], []

        def push(module, args, output):
            stream = layer_stream(output)
            stream[:, 6] += vector[0]
            if watched:
                stream.register_hook(seen.append)
            stream[:, -3:] += vector

        with model.model.layers[0].register_forward_hook(push):
            loss(model, parts(model)[0]).backward()
        return vector.grad, seen

    assert_agree(pair, script)
    assert rows == [12 if watched else 6]


def by_hook(register):
    def observe(x, value, latents):
        seen = []
        register(x)(lambda *gradients: seen.append(gradients[-1]))
        value.backward()
        return seen

    return observe


def by_retaining(x, value):
    x.retain_grad()
    value.backward()
    return x.grad


def base(x):
    return x if x._base is None else x._base


OBSERVERS = {
    "retain_grad": lambda x, value, latents: by_retaining(x, value),
    "retain_grad on the base": lambda x, value, latents: by_retaining(base(x), value),
    "a hook": by_hook(lambda x: x.register_hook),
    "a hook on the base": by_hook(lambda x: base(x).register_hook),
    "a node's pre-hook": by_hook(lambda x: x.grad_fn.register_prehook),
    "a node's hook": by_hook(lambda x: x.grad_fn.register_hook),
    "grad": lambda x, value, latents: torch.autograd.grad(value, [latents, x]),
    "inputs": lambda x, value, latents: (value.backward(inputs=[x]), x.grad),
}


@pytest.mark.parametrize("name", OBSERVERS)
@pytest.mark.parametrize("make", [written, joined])
def test_every_row_has_its_gradient_if_the_script_can_see_it(name, make, pair, rows):
    def script(model):
        prompt, latents = parts(model)
        return OBSERVERS[name](x := make(prompt, latents), loss(model, x), latents)

    assert_agree(pair, script)
    assert rows == [12]


def test_hooks_on_tensors_that_are_gone_or_overwritten(pair):
    def script(model):
        (prompt, latents), seen = parts(model), []
        (earlier := joined(prompt, latents)).register_hook(seen.append)
        loss(model, torch.cat([prompt, earlier], 1)).backward()
        (x := written(prompt.clone(), latents)).register_hook(seen.append)
        loss(model, written(x, latents, slice(9, 12))).backward()
        value = loss(model, x := joined(prompt, latents))
        x.register_hook(seen.append)
        del x
        value.backward()
        loss(model, x := written(prompt.clone(), latents)).backward(retain_graph=True)
        x.register_hook(seen.append)
        loss(model, written(x, latents, slice(9, 12))).backward()
        return seen

    assert_agree(pair, script)


def test_one_tensor_that_is_written_again_at_each_step(pair, rows):
    def script(model):
        x, latents = parts(model)
        for _ in range(3):
            loss(model, written(x, latents)).backward(retain_graph=True)
            latents.data -= latents.grad
        return latents.grad

    assert_agree(pair, script)
    assert rows == [5, 5, 5]


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_padded_batch_after_a_cache(family, rows):
    mask = torch.ones(2, 16, device=tiny.DEVICE)
    mask[0, :2] = mask[1, 11] = 0

    def script(model):
        cache, latents = model(ids(10, rows=2), attention_mask=mask[:, :10])[CACHE_NAME], parts(model)[1]
        x = torch.cat([embeddings(model, 3, rows=2), latents.expand(2, -1, -1)], 1)
        loss(model, x, attention_mask=mask, **{CACHE_NAME: cache}).backward()
        return latents.grad

    assert_agree([each.requires_grad_(False) for each in twins(family)], script)
    assert rows == [3 if family == "llama" else None]  # a window that padding cuts needs transformers' graph
