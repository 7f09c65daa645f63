import tiny
import torch

from latentfuse import Question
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
