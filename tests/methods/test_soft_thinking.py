import naive_latents
import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.evaluation.run.provenance import method_settings
from latentfuse.methods import CoT, SoftThinking

QUESTION = Question("What is 6 times 7?", max_new_tokens=14)


def test_it_feeds_back_mixes_and_then_tokens():
    model, engine, tokens = tiny.model(), tiny.engine(), []
    inputs = tiny.embed(model, engine.chat.ask(QUESTION))
    for _ in range(6):
        top = tiny.forward(model, inputs)[0][-1].topk(10)
        tokens.append(int(top.indices[0]))
        inputs = torch.cat([inputs, (top.values / 0.6).softmax(0)[None] @ tiny.embed(model, top.indices.tolist())])
    [solution] = engine.solve([QUESTION], SoftThinking(steps=6))
    assert solution.token_ids == tokens + tiny.greedy(model, inputs, 8)
    assert solution.trace == {"soft_steps": 6}


def test_a_mix_of_one_token_is_plain_decoding():
    engine = tiny.engine()
    assert engine.solve([QUESTION], SoftThinking(top_k=1))[0].token_ids == engine.solve([QUESTION], CoT())[0].token_ids


@pytest.mark.parametrize("late", [False, True])
@pytest.mark.parametrize(("thinking", "top_k"), [(True, 10), (False, 100), (False, 1000)])
def test_it_stops_when_the_thought_ends_or_goes_cold(thinking, top_k, late):
    model, end = tiny.model(), 261
    model.lm_head.weight[end] *= 1.5
    method = SoftThinking(steps=None, top_k=top_k, temperature=0.2, cold_entropy=1.0, cold_steps=3)
    engine = tiny.draft_freely(tiny.engine(model, tokenizer=tiny.thinking_tokenizer()))
    engine.scheduler.read_late |= late
    questions = [Question(f"{n} + 1?", instruction="", thinking=thinking, max_new_tokens=30) for n in range(8)]
    expected = [
        naive_latents.soft_thinking(model, engine.chat.ask(it), 30, (2,), method, end, thinking) for it in questions
    ]
    assert [(it.token_ids, it.trace["soft_steps"]) for it in engine.solve(questions, method)] == expected
    closed = {tokens[soft] == end for tokens, soft in expected if soft < len(tokens) - 1}
    assert closed == ({True} if thinking else {True, False})


def test_a_run_from_before_the_cold_stop_has_the_same_settings():
    assert method_settings(SoftThinking()) == {"steps": 64, "top_k": 10, "temperature": 0.6}
    assert method_settings(SoftThinking(cold_steps=9))["cold_steps"] == 9
