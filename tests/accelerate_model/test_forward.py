"""Forward calls as published latent code makes them, against the plain model."""

import pytest
import tiny
import torch
from twins import FAMILIES, assert_agree, assert_same, embeddings, ids, model, twins

from latentfuse import accelerate


@pytest.mark.parametrize("family", FAMILIES)
def test_rows_edited_in_place(family):
    def script(model):
        x, outputs = embeddings(model, 30), []
        mask, v = torch.ones(1, 30, device=x.device), tiny.vectors(3, x.shape[2]).to(x)
        for rows in (v, -v, v, v, 2 * v):
            x[0, 22:25] = rows
            outputs.append(model(inputs_embeds=x, attention_mask=mask, return_dict=True))
        return outputs

    pair = twins(family)
    assert_agree(pair, script)
    assert pair[1].acceleration.computed_positions == 30 + 8 + 0 + 0 + 8


@pytest.mark.parametrize("family", FAMILIES)
def test_a_sequence_that_grows_with_no_cache_and_then_the_head_with_gradients(family):
    def script(model):
        sequence, outputs = ids(9), []
        for _ in range(6):
            with torch.no_grad():
                outputs.append(model.model(sequence, output_hidden_states=True))
            sequence = torch.cat([sequence, model.lm_head(outputs[-1][0][:, -1]).argmax(-1, keepdim=True)], 1)
        states = torch.cat([output.hidden_states[-1][:, -1] for output in outputs]).requires_grad_()
        model.lm_head(states).log_softmax(-1).amax(-1).sum().backward()
        return outputs, sequence, states.grad, model.lm_head.weight.grad

    pair = twins(family)
    assert_agree(pair, script)
    assert pair[1].acceleration.computed_positions == 14


@pytest.mark.parametrize("family", FAMILIES)
def test_interleaved_prompts_each_keep_their_prefix(family):
    def script(model):
        prompts = [torch.cat([ids(5), ids(10, seed)], 1) for seed in (1, 2, 3)]
        return [model(torch.cat([prompt, ids(2, turn)], 1)).logits for turn in (4, 5) for prompt in prompts]

    pair = twins(family)
    assert_agree(pair, script)
    assert pair[1].acceleration.computed_positions == 5 + 3 * 10 + 6 * 2


@torch.no_grad()
def test_a_sequence_that_keeps_replacing_its_end_stays_quick_to_match():
    def script(model):
        calls = (torch.cat([ids(80)[:, :count], ids(1) * 0], 1) for count in range(1, 81))
        return [model(call, use_cache=False).logits for call in calls]

    pair = twins()
    assert_agree(pair, script)
    session = pair[1].acceleration._session
    assert pair[1].acceleration.computed_positions == 2 * 80
    assert len(session.prefixes._tree.context(embeddings(pair[0], 80)[0]).lineage()) <= 32
    session.prefixes._tree.clear()
    assert session.engine.kv_tokens_used == 0


def test_every_form_of_the_call_returns_the_same_types():
    pair, batch = twins("gemma3_text"), torch.cat([ids(12, rows=2), ids(12)])
    for options in (
        {"use_cache": False},
        {"return_dict": False, "output_hidden_states": True},
        {"output_hidden_states": [1]},
        {"logits_to_keep": 2},
        {"labels": batch},
        {"position_ids": torch.arange(12, device=tiny.DEVICE)[None], "attention_mask": torch.ones_like(batch)},
    ):
        assert_agree(pair, lambda model, options=options: model(batch, **options))
    assert_agree(pair, lambda model: model.model(batch, torch.ones_like(batch), return_dict=False))
    assert_agree(pair, lambda model: model(ids(1)))
    assert_agree(pair, lambda model: model(ids(600, rows=2), output_hidden_states=True))


def test_editing_the_outputs_changes_nothing_that_is_cached():
    def script(model):
        output = model(ids(10), output_hidden_states=True)
        for tensor in (output.logits, *output.hidden_states, output.past_key_values.layers[0].keys):
            tensor.mul_(3)
        return model(ids(10), output_hidden_states=True)

    assert_agree(twins(), script)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_row_and_parameter_gets_transformers_gradient(family):
    def script(model):
        x = embeddings(model, 14)
        model(inputs_embeds=x)
        output = model(inputs_embeds=x.requires_grad_(), output_hidden_states=True)
        (output.logits[:, -3:].square().mean() + output.hidden_states[1].sum()).backward()
        return x.grad, {name: parameter.grad for name, parameter in model.named_parameters()}

    assert_agree(twins(family), script)


@pytest.mark.parametrize("family", FAMILIES)
def test_a_gradient_can_be_taken_and_changed_at_any_hidden_state(family):
    def script(model):
        x = embeddings(model, 9).requires_grad_()
        output = model(inputs_embeds=x, output_hidden_states=True)
        loss = output.logits[0, -1, 5] + output.hidden_states[1].square().mean()
        found = torch.autograd.grad(loss, output.hidden_states, retain_graph=True)
        output.hidden_states[1].register_hook(lambda gradient: -gradient)
        loss.backward()
        return found, x.grad

    assert_agree(twins(family), script)


def test_a_loop_that_needs_transformers_graph_goes_to_transformers_until_it_stops():
    def script(model):
        x = embeddings(model, 10).requires_grad_()
        for _ in range(3):
            [gradient] = torch.autograd.grad(model(inputs_embeds=x).logits[0, -1, 5], x)
            x = x + 0.01 * gradient
        return [model(inputs_embeds=x).logits for _ in range(3)]

    pair = twins()
    assert_agree(pair, script, fallback="backward follows")
    assert (pair[1].acceleration.calls, pair[1].acceleration.fallbacks.total()) == (3, 3)


def test_second_derivatives_and_hooks_on_parameters():
    def script(model):
        model.set_attn_implementation("eager")
        x, weight = embeddings(model, 6).requires_grad_(), model.model.norm.weight
        weight.register_hook(lambda gradient: 2 * gradient)
        [slope] = torch.autograd.grad(model(inputs_embeds=x).logits.square().mean(), x, create_graph=True)
        slope.square().sum().backward()
        return x.grad, weight.grad

    assert_agree(twins(), script)


def test_inference_mode_and_grad_mode_can_alternate():
    def script(model):
        with torch.inference_mode():
            first = model(ids(10), output_hidden_states=True).logits, model.generate(ids(10), max_new_tokens=3)
        model(ids(12)).logits.sum().backward()
        return first, model.generate(ids(10), max_new_tokens=4, min_new_tokens=4), model.model.norm.weight.grad

    assert_agree(twins(), script)


@torch.inference_mode()
def test_a_model_that_was_made_in_inference_mode():
    assert_agree(twins(), lambda model: (model(ids(10)).logits, model.generate(ids(10), max_new_tokens=3)))


@pytest.mark.parametrize("rope", [{"rope_type": "yarn"}, {"rope_type": "linear"}])
def test_rope_scaling_and_positions_past_the_configs_limit(rope):
    pair = twins(max_position_embeddings=8, rope_parameters={**rope, "factor": 4.0, "rope_theta": 1e4})
    assert_agree(pair, lambda model: model(ids(50)))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@torch.no_grad()
def test_16_bits_are_as_close_to_fp32_as_transformers_own(dtype):
    exact, plain, fast = model().to(dtype).float(), model().to(dtype), accelerate(model().to(dtype))
    for count in (20, 21, 150, 151):
        expected, theirs, ours = (each(ids(count), output_hidden_states=True) for each in (exact, plain, fast))
        assert ours.logits.dtype == ours.hidden_states[1].dtype == ours.past_key_values.layers[0].keys.dtype == dtype
        assert tiny.error(ours.logits, expected.logits) < 2 * tiny.error(theirs.logits, expected.logits)
    assert fast.acceleration.computed_positions == 151


@pytest.mark.parametrize("rows", [1, 5, 20])
def test_the_heads_gradients_in_bf16(rows):
    def script(model):
        states = tiny.vectors(rows, 64).to(model.lm_head.weight).requires_grad_()
        (model.lm_head(states) * tiny.vectors(rows, 272, seed=1).to(states)).sum().backward()
        return states.grad, model.lm_head.weight.grad

    assert_same(script(accelerate(model().bfloat16())), script(model().bfloat16()), tolerance=2**-8)
