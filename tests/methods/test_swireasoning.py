"""SwiReasoning against a naive transformers loop."""

from dataclasses import replace
from functools import cache

import naive_latents
import pytest
import tiny

from latentfuse import Question
from latentfuse.methods import SwiReasoning
from latentfuse.methods.swireasoning import CONCLUDE

QUESTIONS = [Question(f"What is {n} times 7?", instruction="", max_new_tokens=60) for n in range(4)]
THINK, END = 260, 261


def talker():
    """It says </think> now and then. At full strength, its layers would double a rounding error in each soft step."""
    model = tiny.model()
    for layer in model.model.layers:
        layer.self_attn.q_proj.weight *= 0.3
        layer.mlp.down_proj.weight *= 0.3
    model.lm_head.weight[END] = 0.5 * model.lm_head.weight[END] + 0.8 * model.lm_head.weight[204]
    return model


@cache
def expected(method, markers):
    model, chat = talker(), tiny.engine(tokenizer=tiny.thinking_tokenizer()).chat
    rest = method, model.model.embed_tokens.weight, (THINK, END) if markers else (None, None), chat.encode(CONCLUDE)
    return [naive_latents.swireasoning(model, chat.ask(it), 60, (2,), *rest) for it in QUESTIONS]


@pytest.mark.parametrize(
    ("markers", "way"), [(True, "drafts"), (True, "read late"), (True, "preempted"), (False, "drafts")]
)
@pytest.mark.parametrize(
    "method",
    [SwiReasoning(window=7, alpha=0.6), SwiReasoning(window=1), SwiReasoning(window=3, switches=1, answer_tokens=4)],
    ids=["window", "no window", "limit"],
)
def test_it_is_the_naive_loop(method, markers, way):
    tokenizer = tiny.thinking_tokenizer() if markers else tiny.tokenizer()
    options = {"kv_tokens": 240} if way == "preempted" else {}
    engine = tiny.engine(talker(), tokenizer=tokenizer, speculate=way == "drafts", **options)
    engine.scheduler.read_late |= way != "drafts"
    solutions = (tiny.draft_freely(engine) if way == "drafts" else engine).solve(QUESTIONS, method)
    assert [(it.token_ids, it.trace["soft_at"]) for it in solutions] == [it[:2] for it in expected(method, markers)]
    assert max(switches for _, _, switches in expected(method, markers)) > (2 if method.switches else 1)


def test_the_models_own_end_of_thought_ends_the_switching():
    answers = tiny.engine(talker(), tokenizer=tiny.thinking_tokenizer()).solve(QUESTIONS, SwiReasoning(7, 0.6))
    ended = [(it.token_ids.index(END), it.trace["soft_at"]) for it in answers if END in it.token_ids[:40]]
    assert 0 < len(ended) < len(answers) and all(step < end for end, fed in ended for step in fed)


def test_too_many_switches_force_a_short_conclusion():
    method = SwiReasoning(window=1, switches=1, answer_tokens=3)
    [solution] = tiny.engine().solve([replace(QUESTIONS[0], max_new_tokens=200)], method)
    words = tiny.tokenizer().encode(CONCLUDE, add_special_tokens=False)
    assert solution.token_ids[-3 - len(words) : -3] == words and solution.finish_reason == "length"


def test_ordinary_stretches_are_drafted():
    engine, question = tiny.draft_freely(tiny.engine()), replace(QUESTIONS[0], max_new_tokens=40)
    first, again = engine.solve([question, question], SwiReasoning(), concurrency=1)
    assert again.token_ids == first.token_ids and again.output.steps < len(again.token_ids) / 2
