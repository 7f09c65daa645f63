"""`accelerate(model, quantize="int8")`: int8's results where it is used, and never those of weights that are gone."""

import pytest
import torch
import twins
from tiny import error

from latentfuse import accelerate

IDS = twins.ids(24)


def pair(family="llama"):
    return twins.model(family).requires_grad_(False), accelerate(
        twins.model(family).requires_grad_(False), quantize="int8"
    )


@pytest.mark.parametrize("family", ["mistral", "qwen3"])
def test_prompts_run_in_int8_and_generate_follows_them(family):
    plain, fast = pair(family)
    assert 1e-3 < error(fast(IDS).logits, plain(IDS).logits) < 0.1
    text = fast.generate(IDS, max_new_tokens=6, min_new_tokens=6, do_sample=False)
    assert torch.equal(
        fast(text[:, :-1]).logits[:, -6:].index_fill(2, IDS.new_tensor([2]), -99).argmax(-1), text[:, -6:]
    )
    assert not fast.acceleration.fallbacks
    assert all(map(torch.equal, fast.parameters(), plain.parameters()))


def test_an_edit_that_leaves_no_trace_reaches_the_copy():
    plain, fast = pair()
    before = fast(IDS).logits
    for model in (plain, fast):
        model.model.layers[1].mlp.down_proj.weight.data *= -2
        model.lm_head.weight.data += 0.1
    fresh = accelerate(plain, quantize="int8")(IDS).logits
    assert torch.equal(fast(IDS).logits, fresh) and error(before, fresh) > 0.3


def test_a_step_on_the_callers_cache_reads_the_models_own_weights():
    plain, fast = pair()
    caches = [plain(IDS[:, :-1]).past_key_values for _ in range(2)]
    for model in (plain, fast):
        model.model.layers[0].mlp.up_proj.weight.data *= 2
    ours, theirs = (
        model(IDS[:, -1:], past_key_values=cache).logits for model, cache in zip((fast, plain), caches, strict=True)
    )
    assert error(ours, theirs) < 1e-4 and fast.acceleration.calls == 1


def test_a_gradient_points_the_plain_models_way():
    def gradient(model):
        inputs = twins.embeddings(model, 12).requires_grad_()
        model(inputs_embeds=inputs).logits[0, -1, 7].backward()
        return inputs.grad

    assert error(*map(gradient, pair()[::-1])) < 0.1


def test_other_formats_are_refused():
    with pytest.raises(ValueError, match='must be "int8"'):
        accelerate(twins.model(), quantize="int4")
