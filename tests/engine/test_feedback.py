"""Decoding that feeds vectors back, against naive transformers loops."""

import pytest
import tiny
import torch

from latentfuse.runtime.schedule.decoding import Feedback


def naive(reference, prompt, feedback, count):
    """The tokens, and the whole sequence's input vectors."""
    inputs, tokens = tiny.embed(reference, prompt), []
    for _ in range(feedback.steps):
        logits, hidden = (each[-1] for each in tiny.forward(reference, inputs))
        if feedback.kind == "soft":
            tokens.append(int(logits.argmax()))
            top = (logits / feedback.temperature).softmax(0).topk(feedback.top_k)
            hidden = (top.values / top.values.sum()) @ tiny.embed(reference, top.indices.tolist())
        inputs = torch.cat([inputs, hidden[None]])
    rest = tiny.greedy(reference, inputs, count - len(tokens), stop_ids=())
    return (tokens + rest)[:count], torch.cat([inputs, tiny.embed(reference, rest)])


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("feedback", [Feedback("hidden", 4), Feedback("soft", 5, top_k=6, temperature=0.7)], ids=repr)
def test_feedback_is_the_naive_loops(family, feedback):
    reference, engine = tiny.model(family), tiny.draft_freely(tiny.engine(tiny.model(family)))
    prompts = [tiny.ids(1), tiny.ids(9, seed=1), tiny.ids(20, seed=2)]
    outputs = engine.generate(prompts, 12, feedback=feedback, stop_ids=())
    assert [output.token_ids for output in outputs] == [naive(reference, it, feedback, 12)[0] for it in prompts]
    assert outputs[1].token_ids != tiny.greedy(reference, prompts[1], 12, stop_ids=())


@pytest.mark.parametrize("kind", ["hidden", "soft"])
def test_a_kept_context_holds_the_fed_vectors(kind):
    reference, engine, prompt, feedback = tiny.model(), tiny.engine(), tiny.ids(7), Feedback(kind, 3)
    [output] = engine.generate([prompt], 6, feedback=feedback, stop_ids=(), keep_context=True)
    rows = tiny.vectors(2, 64)
    expected, _ = tiny.forward(reference, torch.cat([naive(reference, prompt, feedback, 6)[1], rows]))
    assert tiny.error(engine.score(output.context, rows[None], logits=True).logits[0], expected[-2:]) < 1e-4


def test_soft_steps_end_at_the_cap_or_at_a_stop_token():
    engine, prompt, feedback = tiny.engine(), tiny.ids(7), Feedback("soft", 8)
    tokens, _ = naive(tiny.model(), prompt, feedback, 8)
    [capped] = engine.generate([prompt], 3, feedback=feedback, stop_ids=())
    [stopped] = engine.generate([prompt], 20, feedback=feedback, stop_ids=[tokens[4]])
    assert (capped.token_ids, capped.finish_reason) == (tokens[:3], "length")
    assert (stopped.token_ids, stopped.finish_reason) == (tokens[: tokens.index(tokens[4]) + 1], "stop")


def test_feedback_survives_preemption():
    prompts, feedback = [tiny.ids(10, seed) for seed in range(4)], Feedback("hidden", 9)
    outputs = tiny.engine(kv_tokens=48).generate(prompts, 14, feedback=feedback, stop_ids=())
    assert [output.token_ids for output in outputs] == [naive(tiny.model(), it, feedback, 14)[0] for it in prompts]
