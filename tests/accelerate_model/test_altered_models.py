"""Patched code, edited attributes and edited weights give the plain model's results and gradients."""

from functools import partial

import alterations
import pytest
import tiny
import torch
from alterations import layer
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint
from twins import assert_agree, assert_same, embeddings, ids, model, twins

from latentfuse import accelerate

PATCHES = alterations.PATCHES | alterations.EAGER_PATCHES


@torch.no_grad()
def outputs(model):
    scored = {"max_new_tokens": 3, "output_logits": True, "return_dict_in_generate": True}
    return model(ids(12)).logits, model.generate(ids(12), **scored).logits


def attending(name):
    plain = model()
    plain.set_attn_implementation("eager" if name in alterations.EAGER_PATCHES else "sdpa")
    return plain


@pytest.mark.parametrize("name", PATCHES)
def test_a_function_patched_before_or_after(name, monkeypatch):
    plain, earlier, later = attending(name), accelerate(attending(name)), attending(name)
    before = assert_agree((plain, earlier), outputs)
    with monkeypatch.context() as patch:
        PATCHES[name](patch)
        for fast in (earlier, accelerate(later)):
            after = assert_agree((plain, fast), outputs, fallback=name, tolerance=1e-6)
    assert tiny.error(after[0], before[0]) > 1e-3
    assert_agree((plain, later), outputs)


@pytest.mark.parametrize("name", [it for it in alterations.EDITS if it != "model.layers.1 has a forward hook"])
def test_a_module_edited_before_or_after(name):
    plain, earlier, later = model(), accelerate(model()), model()
    before = assert_agree((plain, earlier), outputs)
    for each in (plain, earlier, later):
        alterations.EDITS[name](each)
    for fast in (earlier, accelerate(later)):
        after = assert_agree((plain, fast), outputs, fallback=name, tolerance=1e-6)
    assert tiny.error(after[0], before[0]) > 1e-3


@pytest.mark.parametrize(
    ("family", "name", "value"), [("mistral", "sliding_window", 3), ("llama", "num_hidden_layers", 1)]
)
def test_an_edited_config(family, name, value):
    pair = twins(family)
    before = assert_agree(pair, outputs)
    for each in pair:
        setattr(each.config, name, value)
    assert_same(outputs(pair[1]), outputs(pair[0]))
    assert tiny.error(outputs(pair[1])[0], before[0]) > 1e-3


def test_what_scripts_usually_set_costs_no_speed():
    def script(model):
        model.config.pad_token_id, model.config.max_position_embeddings, model.config.use_cache = 2, 8192, False
        model.model.step, model.model.probe = 3, torch.nn.Identity().eval()
        with torch.device(tiny.DEVICE):
            return outputs(model)

    assert_agree(twins(), script)


class HalvedProducts(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        return result / 2 if function is torch.nn.functional.linear else result


def test_a_torch_function_mode():
    def script(model):
        with HalvedProducts():
            return outputs(model)

    assert_agree(twins(), script, fallback="function mode", tolerance=1e-6)


def test_the_head_alone_sees_a_patch(monkeypatch):
    pair, states = twins(), tiny.vectors(3, 64).to(tiny.DEVICE)
    assert_agree(pair, outputs)
    PATCHES["functional.linear"](monkeypatch)
    assert_same(pair[1].lm_head(states), pair[0].lm_head(states))


def without_grad(weight):
    with torch.no_grad():
        weight[:, 0] = 0


# Each is given the weight before any call, and returns the edit.
WRITERS = {
    "no_grad": lambda weight: lambda: without_grad(weight),
    ".data": lambda weight: lambda: weight.data[:, 0].zero_(),
    "an earlier view": lambda weight: weight.data[:, 0].zero_,
    "an earlier numpy view": lambda weight: partial(weight.detach().numpy()[:, 0].fill, 0),
}


@pytest.mark.parametrize("writer", [it for it in WRITERS if tiny.DEVICE == "cpu" or "numpy" not in it])
def test_a_zeroed_neuron_that_fires_on_one_early_token(writer):
    """In the last layer, so that no later position shows the edit."""
    pair, inputs = twins(), []
    with layer(pair[0]).mlp.register_forward_pre_hook(lambda module, args: inputs.append(args[0][0].detach())):
        pair[0](ids(12))
    wanted = torch.full((12,), -200.0, device=tiny.DEVICE).index_fill(0, torch.tensor(3, device=tiny.DEVICE), 5)
    for each in pair:
        layer(each).mlp.gate_proj.weight.data[0] = inputs[0].pinverse() @ wanted
    edits = [WRITERS[writer](layer(each).mlp.down_proj.weight) for each in pair]
    assert_agree(pair, lambda it: it(ids(12), output_hidden_states=True))  # this makes a new session
    before = assert_agree(pair, lambda it: it(ids(12)).logits)
    for edit in edits:
        edit()
    after = assert_agree(pair, lambda it: it(ids(12)).logits)
    assert tiny.error(after[0, 3], before[0, 3]) > 1e-2 and tiny.error(after[0, 4:], before[0, 4:]) < 1e-5


def swap_columns(weight):
    weight[:, [0, 2]] = weight[:, [2, 0]]


@pytest.mark.parametrize("edit", [swap_columns, lambda weight: weight[4].neg_()])
@pytest.mark.parametrize("name", ["lm_head.weight", "model.layers.0.mlp.down_proj.weight"])
def test_edits_that_keep_a_weights_sum(edit, name):
    pair = twins()
    assert_agree(pair, outputs)
    for each in pair:
        edit(each.get_parameter(name).data)
    assert_agree(pair, outputs)


def test_a_weight_transposed_where_it_lies():
    pair = twins()
    assert_agree(pair, outputs)
    for weight in (layer(each).self_attn.o_proj.weight for each in pair):
        weight.data = weight.data.T
    assert_agree(pair, outputs)


def new_data(weight):
    weight.data = 2 * weight.data


BETWEEN = {
    **{name: edit for name, edit in alterations.EDITS.items() if "max_norm" not in name},
    "a matrix through .data": lambda it: layer(it).mlp.up_proj.weight.data.mul_(2),
    "a norm through .data": lambda it: layer(it).input_layernorm.weight.data.mul_(2),
    "the head through .data": lambda it: it.lm_head.weight.data.mul_(2),
    "new data for a matrix": lambda it: new_data(layer(it).mlp.up_proj.weight),
    "new data for a norm": lambda it: new_data(it.model.norm.weight),
    "new data for the head": lambda it: new_data(it.lm_head.weight),
    "a new parameter": lambda it: setattr(it.model.norm, "weight", torch.nn.Parameter(-it.model.norm.weight.detach())),
    "rope frequencies": lambda it: it.model.rotary_emb.inv_freq.data.mul_(0.5),
    "training mode": lambda it: it.train(),
}


def gradients(model, change, second_call=True):
    x, parameters = embeddings(model, 9).requires_grad_(), list(model.parameters())
    loss = model(inputs_embeds=x).logits.square().mean()
    change(model)
    if second_call:
        loss = loss + model(inputs_embeds=x).logits.exp().mean()
    loss.backward()
    return x.grad, [it.grad for it in parameters]


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("name", BETWEEN)
def test_a_change_between_forward_and_backward(name, frozen):
    plain, fast = (it.requires_grad_(not frozen) for it in twins(attention_dropout=0.5))
    results = []
    for each in (fast, plain):
        torch.manual_seed(0)
        results.append(gradients(each, BETWEEN[name], second_call=not frozen))
    assert_same(*results)
    assert fast.acceleration.calls


@pytest.mark.parametrize("name", PATCHES)
def test_a_patch_between_forward_and_backward(name, monkeypatch):
    fast, results = accelerate(attending(name)), []
    for each in (fast, attending(name)):
        with monkeypatch.context() as patch:
            results.append([gradients(each, lambda _, patch=patch: PATCHES[name](patch)), outputs(each)])
    assert_same(*results)
    assert fast.acceleration.calls == 1


def test_backward_under_modes_that_the_call_was_not():
    def script(model):
        x = embeddings(model, 9).requires_grad_()
        loss = model.model(inputs_embeds=x)[0][..., 0].sum()
        with HalvedProducts():
            loss.backward()
        return x.grad

    assert_agree(twins(), script)


@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize("memory_gib", [None, 2**-13])
def test_an_update_that_autograd_refuses_is_refused(frozen, memory_gib):
    for each in twins(memory_gib=memory_gib):
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            gradients(each.requires_grad_(not frozen), lambda it: without_grad(layer(it).mlp.up_proj.weight))


def test_with_no_room_for_the_old_weights_there_is_no_wrong_gradient():
    with pytest.raises(RuntimeError, match=r"layers\.1\.mlp\.up_proj\.weight changed between"):
        gradients(accelerate(model(), memory_gib=2**-13), BETWEEN["a matrix through .data"])


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("frozen", [False, True])
def test_checkpointing_in_a_loop(reentrant, frozen):
    def script(model):
        x, found = embeddings(model.requires_grad_(not frozen), 9).requires_grad_(), []
        for _ in range(3):
            with torch.no_grad():
                model(inputs_embeds=x)
            logits = checkpoint(lambda x: model(inputs_embeds=x).logits, x, use_reentrant=reentrant)
            logits.square().mean().backward()
            found.append(x.grad.clone())
        return found, model.model.norm.weight.grad

    plain, fast = twins()
    assert_same(script(fast), script(plain))
