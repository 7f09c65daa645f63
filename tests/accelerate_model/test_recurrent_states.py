"""Qwen3.5, whose caches hold recurrent states beside keys and values."""

import pytest
import tiny
import torch
from transformers import AutoConfig, AutoModelForImageTextToText
from twins import assert_agree, embeddings, ids, twins

from latentfuse import accelerate
from latentfuse.compat import CACHE_NAME

pytestmark = pytest.mark.skipif("qwen3_5_text" not in tiny.FAMILIES, reason="this transformers has no Qwen3.5")
LAYERS = {"num_hidden_layers": 4, "layer_types": ["linear_attention"] * 2 + ["full_attention", "linear_attention"]}
MASK = torch.tensor([[1] * 7, [0] * 5 + [1] * 2, [0] + [1] * 6], device=tiny.DEVICE)
GREEDY = {"max_new_tokens": 5, "do_sample": False, "pad_token_id": 0, "eos_token_id": None}


@pytest.fixture
def pair():
    return [it.requires_grad_(False) for it in twins("qwen3_5_text", **LAYERS)]


@pytest.mark.parametrize("hooked", [False, True])
def test_a_padded_batch_goes_on_from_its_cache(pair, hooked):
    def script(model):
        if hooked:
            model.model.layers[1].register_forward_hook(lambda module, args, output: output + 0.1)
        mask, cache, results = MASK[:, :0], None, []
        for new in (MASK, MASK[:, -1:], MASK[:, -2:], MASK[:, -1:]):
            mask = torch.cat([mask, new], 1)
            places = {"attention_mask": mask, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)[:, -new.shape[1] :]}
            output = model(ids(new.shape[1], len(results), 3), **places, **{CACHE_NAME: cache})
            results.append(output.logits[:, -1])
            (cache := output[CACHE_NAME]).layers[0].recurrent_states[0].mul_(0.5)
        return results, cache.layers[3].recurrent_states[0]

    assert_agree(pair, script)


def test_edited_prompts_and_their_caches_outnumber_the_snapshots(pair, monkeypatch):
    monkeypatch.setattr("latentfuse.acceleration.session.FIRST_POSITIONS", 1)
    monkeypatch.setattr("latentfuse.runtime.kv.snapshots.INTERVAL", 3)
    pair = pair[0], accelerate(pair[1])

    def script(model):
        prompts, outputs = embeddings(model, 30, rows=3), []
        for place in (-4, -4, 7, -4):
            prompts[1:, place] *= 1.5
            outputs.append(model(inputs_embeds=prompts))
            outputs.append(model(ids(1, rows=3), **{CACHE_NAME: outputs[-1][CACHE_NAME]}))
        return outputs

    assert_agree(pair, script)


def test_generate_fills_a_cache_and_goes_on_from_it(pair):
    def script(model):
        first = model.generate(ids(9), return_dict_in_generate=True, **GREEDY)
        second = model.generate(torch.cat([first.sequences, ids(2)], 1), **{CACHE_NAME: first[CACHE_NAME]}, **GREEDY)
        return first, second, model.generate(ids(6), num_beams=2, **GREEDY)

    assert_agree(pair, script)


def test_padding_after_the_start_goes_to_transformers(pair):
    assert_agree(pair, lambda model: model(ids(7, rows=3), attention_mask=MASK.flip(1)), "recurrent states")


def test_the_multimodal_class_on_text():
    vision = {"hidden_size": 16, "intermediate_size": 16, "depth": 1, "num_heads": 2, "out_hidden_size": 64}
    config = AutoConfig.for_model("qwen3_5", text_config=tiny.config("qwen3_5_text").to_dict(), vision_config=vision)
    pair = [tiny.randomise(AutoModelForImageTextToText.from_config(config)).to(tiny.DEVICE) for _ in range(2)]
    accelerate(pair[1])
    assert_agree(pair, lambda it: (it(ids(9)).logits, it.generate(ids(7, rows=3), attention_mask=MASK, **GREEDY)))
    for model in pair:
        model.model.rope_deltas = torch.full((1, 1), 4, device=tiny.DEVICE)
    assert_agree(pair, lambda it: it(inputs_embeds=embeddings(it, 5))[CACHE_NAME], "rope_deltas")
