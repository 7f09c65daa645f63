"""Hooks between layers see and do what they would on the plain model, whatever they change."""

import pytest
import torch
from habits import layers_of, with_stream
from twins import assert_agree, ids, model, twins

from latentfuse.compat import cache_among, layer_stream
from latentfuse.runtime.execute.runner import Runner

DEEP = {"num_hidden_layers": 4}


def flipped(module, args, output):
    return with_stream(output, layer_stream(output).flip(1))


def calls(model):
    return model(ids(9), output_hidden_states=True), model(ids(11)).logits, model.generate(ids(9), max_new_tokens=2)


@torch.no_grad()
def test_hooks_everywhere_see_the_same_values_in_the_same_order():
    def script(model):
        seen, decoder = [], model.model
        for number, module in enumerate([decoder.embed_tokens, *decoder.layers, decoder.norm, model.lm_head]):

            def note(module, args, output=None, number=number, own=module):
                seen.append((number, module is own, args[0].clone(), layer_stream(output)))

            module.register_forward_pre_hook(note)
            module.register_forward_hook(note)
        return calls(model), seen

    assert_agree(twins(**DEEP), script)


def quietly(result):
    """A hook that returns None leaves its module's output alone."""


def weight(model):
    return model.model.layers[3].mlp.up_proj.weight


# Each is given the model, and then what a forward hook on the second layer gets.
SERVED = {
    "mixes positions": lambda model, *given: flipped(*given),
    "edits in place": lambda model, module, args, output: quietly(layer_stream(output)[:, -1].mul_(2)),
    "draws noise": lambda model, module, args, out: with_stream(out, torch.randn_like(layer_stream(out))),
    "skips the layer": lambda model, module, args, output: with_stream(output, args[0]),
    "edits a later weight": lambda model, *_: quietly(weight(model).data.mul_(1.5)),
    "adds a later hook": lambda model, *_: quietly(model.model.layers[2].register_forward_hook(flipped)),
}
REFUSED = {
    "scaling is not": lambda model, *_: setattr(model.model.layers[3].self_attn, "scaling", 1.0),
    "replaced, moved or cast": lambda model, *_: setattr(weight(model), "data", 2 * weight(model).data),
    "forward was replaced": lambda model, *_: setattr(model.model.layers[3].mlp, "forward", lambda x: x),
    "type, shape, dtype": lambda model, module, args, out: with_stream(out, layer_stream(out).repeat(2, 1, 1)),
}


@pytest.mark.parametrize("name", [*SERVED, *REFUSED])
@torch.no_grad()
def test_a_hook_that(name):
    def script(model):
        model(ids(9), output_hidden_states=True)  # so that there is something cached to be wrong
        model.model.layers[1].register_forward_hook(lambda *given: (SERVED | REFUSED)[name](model, *given))
        return calls(model) if name in SERVED else model(ids(9), use_cache=False).logits

    assert_agree(twins(**DEEP), script, fallback=name if name in REFUSED else None)


@torch.no_grad()
def test_a_hook_that_calls_the_model_or_its_layers():
    def script(model):
        found, layers = [], model.model.layers

        def hook(module, args, keywords, output):
            handle.remove()
            found.extend([layers[2](layer_stream(output), **keywords), model(ids(5, 1)).logits])
            found.append(layers[3].forward(layer_stream(found[0]).mul_(2), **keywords))

        handle = layers[1].register_forward_hook(hook, with_kwargs=True)
        return model(ids(9), use_cache=False).logits, found

    assert_agree(twins(**DEEP), script)


def in_the_cache(model, args, keywords):
    layers_of(model, cache_among(keywords))[2][1].mul_(2)


KEYWORD_HOOKS = {
    "reads": (lambda model, args, keywords: ((2 * args[0],), keywords), None),
    "edits the cache": (in_the_cache, None),
    "rotates": (lambda model, args, keywords: quietly(keywords["position_embeddings"][1].neg_()), "arguments"),
    "unmasks": (lambda model, args, keywords: (args, keywords | {"attention_mask": None}), "arguments"),
}


@pytest.mark.parametrize("name", KEYWORD_HOOKS)
@pytest.mark.parametrize("layer", [0, 2])
@torch.no_grad()
def test_a_pre_hook_with_keywords(name, layer):
    hook, fallback = KEYWORD_HOOKS[name]

    def script(model):
        cache = cache_among(model(ids(5)))
        model.model.layers[layer].register_forward_pre_hook(lambda _, *given: hook(model, *given), with_kwargs=True)
        return model(ids(3, 1), None, None, cache)

    assert_agree(twins(**DEEP), script, fallback=fallback)


@torch.no_grad()
def test_rows_before_those_that_a_hook_changes_are_computed_once(monkeypatch):
    pair, strength = twins(**DEEP), [0.0]
    for each in pair:
        each.model.layers[1].register_forward_hook(lambda *it: quietly(layer_stream(it[2])[:, -2:].add_(strength[0])))
    assert_agree(pair, lambda it: it(ids(20)).logits)
    rows, run, strength[0] = [], Runner.run, 1.0
    monkeypatch.setattr(Runner, "run", lambda *given: rows.append(len(given[1])) or run(*given))
    assert_agree(pair, lambda it: it(ids(20)).logits)
    assert rows == [2]


def test_a_hook_that_raises_leaves_the_layers_as_they_were():
    pair = twins()
    with pair[1].model.layers[0].register_forward_hook(lambda *_: 1 / 0), pytest.raises(ZeroDivisionError):
        pair[1](ids(5))
    assert set(vars(pair[1].model.layers[0])) == set(vars(model().model.layers[0]))
    assert_agree(pair, calls)


def test_parameters_get_their_gradients_through_hooks():
    def script(model):
        with model.model.layers[1].register_forward_hook(flipped):
            loss = model(ids(9), labels=ids(9), output_hidden_states=True).loss
        loss.backward()
        return [it.grad for it in model.parameters()]

    assert_agree(twins(**DEEP), script)
