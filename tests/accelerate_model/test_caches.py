"""Caches that the caller holds, padding anywhere, and positions of the caller's own."""

import copy

import pytest
import tiny
import torch
import torch.nn.functional as F
from habits import layers_of
from transformers import DynamicCache
from twins import assert_agree, assert_same, ids, model, twins

from latentfuse import accelerate
from latentfuse.compat import CACHE_NAME

WINDOWS = ["llama", "mistral", "gemma3_text"]  # in no layer, in every one, and in some


def tensor(*rows):
    return torch.tensor(rows, device=tiny.DEVICE)


def after(model, cache, tokens, **options):
    return model(tokens, **{CACHE_NAME: cache}, **options)


@pytest.mark.parametrize("family", WINDOWS)
@torch.no_grad()
def test_padding_in_the_middle_and_on_the_right_and_positions_that_jump(family):
    mask = tensor([1] * 3 + [0] * 2 + [1] * 9 + [0] * 2, [1] * 9 + [0] * 3 + [1] * 4)
    positions = torch.randint(40, (2, 16), generator=torch.Generator().manual_seed(0)).to(tiny.DEVICE)

    def script(model):
        outputs, cache = [], None
        for start, end in ((0, 10), (10, 11), (11, 16)):
            places = {"attention_mask": mask[:, :end], "position_ids": positions[:, start:end]}
            output = after(model, cache, ids(16, rows=2)[:, start:end], **places, output_hidden_states=True)
            cache = output[CACHE_NAME]
            outputs.append(copy.deepcopy(output))
        return outputs

    assert_agree(twins(family), script)


@pytest.mark.parametrize("counted", [False, True])
@torch.no_grad()
def test_left_padding_changes_only_the_padded_positions(counted):
    mask = tensor([0] * 4 + [1] * 3, [0] * 2 + [1] * 5)
    places = {"attention_mask": mask, "position_ids": mask.cumsum(1) - 1 if counted else None}

    def script(model):
        output = model(ids(7, rows=2), **places, output_hidden_states=True)
        assert output.logits.isfinite().all()
        return [it[mask == 1] for it in (output.logits, *output.hidden_states)]

    assert_agree(twins(), script)


@torch.no_grad()
def test_a_batch_of_more_rows_than_a_step():
    mask = (torch.arange(400, device=tiny.DEVICE) % 7 != 3).expand(2, -1)
    assert_agree(twins(), lambda it: it(ids(400, rows=2), attention_mask=mask))


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests run the kernels themselves")
@torch.no_grad()
def test_through_tritons_interpreter(monkeypatch):
    gpu = pytest.importorskip("latentfuse_kernels.gpu")
    ops = gpu.GpuOps(torch.device("cpu"), True, gpu.Target(80, 2, 1 << 17))
    ops.graph_rows, mask = 0, tensor([1, 0, 1, 1, 0], [1, 1, 1, 0, 1])
    monkeypatch.setattr("latentfuse.acceleration.session.ops_for", lambda *_, **__: ops)
    cache, places = model()(ids(3, rows=2))[CACHE_NAME], {"attention_mask": mask, "position_ids": tensor([9, 4])}
    assert_agree(twins(), lambda it: after(it.model, copy.deepcopy(cache), ids(2, rows=2), **places))


EDITS = {
    "a key through .data": lambda model, cache: layers_of(model, cache)[1][0].data[0, 1, 2].mul_(-3),
    "a weight through .data": lambda model, cache: model.model.layers[0].mlp.up_proj.weight.data[3].add_(1),
    "a crop": lambda model, cache: cache.crop(-3),
}


@pytest.mark.parametrize("edit", EDITS)
@torch.no_grad()
def test_an_edit_between_two_steps(edit):
    def script(model, edit):
        cache = model(ids(8))[CACHE_NAME]
        after(model, cache, ids(1, 1))
        earlier = layers_of(model, cache)
        edit(model, cache)
        return after(model, cache, ids(2, 2)), earlier

    edited, _ = assert_agree(twins(), lambda it: script(it, EDITS[edit]))
    assert tiny.error(edited.logits, script(model(), lambda *_: None)[0].logits) > 1e-3


@torch.no_grad()
def test_another_models_cache_and_a_pool_that_prompts_have_filled():
    foreign, pair = model(seed=1)(ids(30))[CACHE_NAME], twins(memory_gib=2**-13)

    def script(model):
        before = [model(ids(20, seed)).logits for seed in range(6)]
        return before, after(model, copy.deepcopy(foreign), ids(9)), [model(ids(20, seed)).logits for seed in range(6)]

    assert_agree(pair, script)


@pytest.mark.parametrize("family", WINDOWS)
def test_gradients_through_the_cache_as_coconut_trains(family):
    def script(model):
        first = model(ids(11))
        model(ids(40, seed=1))
        second = after(model, first[CACHE_NAME], ids(3, seed=2))
        second.logits.square().mean().backward()
        return second.logits, [it.grad for it in model.parameters()]

    assert_agree(twins(family), script)


LOOPS = {
    "beam search": {"num_beams": 3},
    "prompt lookup": {"prompt_lookup_num_tokens": 2},
    "padding on the right": {"attention_mask": tensor([1, 1, 1, 1, 1, 1, 1, 0])},
    "no cache": {"use_cache": False, "output_hidden_states": True, "return_dict_in_generate": True},
}


@pytest.mark.parametrize("loop", LOOPS)
def test_transformers_own_loops_run_on_accelerated_calls(loop):
    pair = twins()
    assert_agree(pair, lambda it: it.generate(ids(8), max_new_tokens=4, **LOOPS[loop]))
    assert pair[1].acceleration.calls > 1


def test_generate_fills_an_empty_cache_and_goes_on_from_it():
    def script(model):
        cache = DynamicCache()
        first = model.generate(ids(8), max_new_tokens=3, do_sample=True, **{CACHE_NAME: cache})
        return model.generate(torch.cat([first, ids(2)], 1), max_new_tokens=3, **{CACHE_NAME: cache}), cache

    assert_agree(twins(), script)


@pytest.mark.parametrize("sampled", [False, True])
@torch.no_grad()
def test_generate_goes_on_from_a_padded_cache_in_one_call_though_the_pool_is_dropped(sampled):
    mask, pair = tensor([0, 1, 1, 0, 1, 1, 1, 1], [1, 1, 1, 1, 1, 0, 0, 1]), twins()
    turns = pair[1].acceleration._session.prefixes._turns
    drops = iter([False, False, True, False, True])
    turns.step = lambda step=turns.step: (step(), next(drops, False) and turns.scheduler.drop_kv())

    def script(model):
        cache = model(ids(5, rows=2), attention_mask=mask[:, :5])[CACHE_NAME]
        layers_of(model, cache)[0][1].mul_(2)
        options = {"attention_mask": mask, "max_new_tokens": 5, "do_sample": sampled, "eos_token_id": None}
        text, kept = model.generate(ids(8, 1, rows=2), **options, **{CACHE_NAME: cache}), F.pad(mask, (0, 4), value=1)
        return text, [it.transpose(1, 2)[kept == 1] for layer in layers_of(model, cache) for it in layer]

    assert_agree(pair, script)
    assert pair[1].acceleration.calls == 2


def test_a_logits_processor_can_edit_the_cache_between_two_steps():
    def script(model):
        cache = DynamicCache()

        def process(tokens, scores):
            layers_of(model, cache)[0][1][:, :, -1].neg_()
            return scores

        return model.generate(ids(8), max_new_tokens=4, logits_processor=[process], **{CACHE_NAME: cache}), cache

    assert_agree(twins(), script)


@torch.no_grad()
def test_a_cache_of_the_wrong_batch_raises_transformers_error():
    for each in twins():
        with pytest.raises(RuntimeError, match="Sizes of tensors must match"):
            after(each, each(ids(5))[CACHE_NAME], ids(1, rows=2))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bit_steps_are_as_close_to_fp32_as_transformers_own(dtype):
    def steps(model):
        cache = model(ids(20))[CACHE_NAME]
        return torch.cat([after(model, cache, ids(1, seed)).logits for seed in range(8)])

    expected, fast = steps(model().to(dtype).float()), accelerate(model().to(dtype))
    assert tiny.error(steps(fast), expected) < 2 * tiny.error(steps(model().to(dtype)), expected)
    assert_same((fast.acceleration.calls, dict(fast.acceleration.fallbacks)), (9, {}))
