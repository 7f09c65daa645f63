"""`generate` against the plain model's, token for token and draw for draw."""

import pytest
import tiny
import torch
from transformers import GenerationConfig, LogitsProcessorList, StoppingCriteriaList
from twins import FAMILIES, assert_agree, assert_same, embeddings, ids, twins


def padded():
    batch = ids(13, rows=3)
    mask = torch.arange(13, device=batch.device) >= torch.tensor([[1], [9], [4]], device=batch.device)
    return {"input_ids": batch * mask, "attention_mask": mask.long()}


def as_embeddings(model, inputs):
    return {
        "inputs_embeds": model.get_input_embeddings()(inputs["input_ids"]),
        "attention_mask": inputs["attention_mask"],
    }


@pytest.mark.parametrize("family", FAMILIES)
def test_a_padded_batch_from_ids_and_from_embeddings(family):
    pair = twins(family)
    free = pair[0].generate(**padded(), max_new_tokens=8, eos_token_id=None)
    options = {"max_new_tokens": 8, "eos_token_id": [int(free[0, 15]), int(free[1, 18])], "pad_token_id": 0}
    assert assert_agree(pair, lambda model: model.generate(**padded(), **options))[0, -1] == 0
    if family != "gemma3":  # transformers' multimodal class cannot generate from embeddings
        assert_agree(pair, lambda model: model.generate(**as_embeddings(model, padded()), **options))
    assert_agree(pair, lambda model: model.generate(**padded(), **options, do_sample=True, num_return_sequences=2))


@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_the_checkpoints_generation_config_applies(family):
    pair = twins(family)
    for each in pair:
        each.generation_config.update(do_sample=True, temperature=0.7, top_k=20, top_p=0.8, repetition_penalty=2.0)
    stop = int(pair[0].generate(ids(10), max_new_tokens=2, do_sample=False)[0, -1])
    for options in ({}, {"do_sample": False}, {"do_sample": False, "eos_token_id": stop, "min_new_tokens": 5}):
        options["max_new_tokens"] = 10
        assert_agree(pair, lambda model, it=options: model.generate(ids(10), **it))
        assert_agree(pair, lambda model, it=options: model.generate(inputs_embeds=embeddings(model, 10), **it))


@pytest.mark.filterwarnings("ignore:Using the model-agnostic default")
def test_conventions_for_lengths_and_arguments():
    pair = twins()
    assert_agree(pair, lambda model: model.generate(ids(6)))
    assert_agree(pair, lambda model: model.generate(max_new_tokens=3))
    assert_agree(pair, lambda model: model.generate(ids(6), GenerationConfig(max_length=9, use_cache=False)))
    assert_agree(pair, lambda model: model.generate(inputs_embeds=embeddings(model, 6), max_length=9))
    assert_agree(pair, lambda model: model.generate(ids(6, 1), inputs_embeds=embeddings(model, 6), max_new_tokens=3))
    assert_agree(pair, lambda model: model.generate(padded()["input_ids"], max_new_tokens=3, pad_token_id=0))
    assert_agree(pair, lambda model: model.generate(ids(6, rows=6), max_new_tokens=5, repetition_penalty=1.5))


@pytest.mark.parametrize("embedded", [False, True])
def test_logits_processors_see_each_drafts_own_tokens(embedded):
    pair, options = twins(), {"max_new_tokens": 24, "repetition_penalty": 1.3, "no_repeat_ngram_size": 2}
    engine = tiny.draft_freely(pair[1].acceleration._session.engine)
    steps, run = [], engine.scheduler.runner.run
    engine.scheduler.runner.run = lambda *step: steps.append(1) or run(*step)
    for _ in range(2):  # the second time, the first answer is the draft
        steps.clear()
        assert_agree(pair, lambda it: it.generate(**as_embeddings(it, padded()) if embedded else padded(), **options))
    assert len(steps) < 12


@pytest.mark.parametrize("family", FAMILIES)
def test_everything_that_generate_can_return(family):
    wanted = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True}
    options = {**wanted, "output_hidden_states": True, "max_new_tokens": 4, "do_sample": True}
    assert_agree(twins(family), lambda model: model.generate(ids(9, rows=2), **options))


@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_padded_batchs_cache_can_be_passed_back(family):
    def script(model):
        first = model.generate(**padded(), max_new_tokens=3, eos_token_id=None, return_dict_in_generate=True)
        mask = torch.nn.functional.pad(padded()["attention_mask"], (0, 3), value=1)
        cache = first.past_key_values
        return model.generate(first.sequences, attention_mask=mask, past_key_values=cache, max_new_tokens=5)

    assert_agree(twins(family), script)


def test_a_callers_hooks_see_the_same_calls():
    def script(model):
        seen = []

        class Streamer:
            put = staticmethod(seen.append)

            def end(self):
                seen.append("end")

        def process(tokens, scores):
            seen.append((tokens, scores.clone(), model(tokens, logits_to_keep=1).logits))
            return scores.flip(1)

        def stop(tokens, scores):
            return torch.tensor([tokens.shape[1] > 8, tokens.shape[1] > 10], device=tokens.device)

        hooks = {"logits_processor": LogitsProcessorList([process]), "stopping_criteria": StoppingCriteriaList([stop])}
        return model.generate(ids(7, rows=2), **hooks, streamer=Streamer(), max_new_tokens=9), seen

    assert_agree(twins(), script)


def test_greedy_rows_run_ahead_of_stopping_criteria_that_see_every_turn():
    def script(model, **options):
        seen = []

        def stop(tokens, scores):
            seen.append(tokens)
            return tokens.shape[1] >= torch.tensor([16, 29, 22], device=tokens.device)

        criteria = StoppingCriteriaList([stop])
        return model.generate(**padded(), stopping_criteria=criteria, max_new_tokens=40, **options), seen

    pair = twins()
    engine = tiny.draft_freely(pair[1].acceleration._session.engine)
    steps, run = [], engine.scheduler.runner.run
    engine.scheduler.runner.run = lambda *step: steps.append(1) or run(*step)
    assert_agree(pair, lambda it: script(it, eos_token_id=None))  # with which finished rows go on
    steps.clear()
    assert_agree(pair, lambda it: script(it, pad_token_id=0))
    assert len(steps) < 12 and not engine.scheduler.running


def test_logits_that_are_not_finite():
    def script(model):
        x = embeddings(model, 8, rows=2)
        x[0, 3] = torch.nan
        return model.generate(inputs_embeds=x, max_new_tokens=3)

    assert_agree(twins(), script)


def test_an_interrupted_call_leaves_the_model_working():
    def interrupt(tokens, scores):
        raise KeyboardInterrupt

    plain, fast = twins()
    with pytest.raises(KeyboardInterrupt):
        fast.generate(ids(7), max_new_tokens=4, logits_processor=LogitsProcessorList([interrupt]))
    assert_same(fast.generate(ids(7), max_new_tokens=4), plain.generate(ids(7), max_new_tokens=4))
