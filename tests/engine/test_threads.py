"""Calls from several threads give the answers of one."""

import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import LTPO
from latentfuse.text.chat import Chat


@pytest.fixture(autouse=True)
def frequent_switches():
    usual = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    yield
    sys.setswitchinterval(usual)


def call(engine, number):
    """Each kind of call, under each mode that a thread can be in."""
    prompt, rows, kind = tiny.ids(5 + number % 17, number), tiny.vectors(2, 3, 64, seed=number), number % 5
    with [torch.enable_grad(), torch.inference_mode(), torch.autocast(tiny.DEVICE, torch.bfloat16)][number % 3]:
        if kind == 0:
            return engine.generate([prompt, rows[0]], 20, temperature=number % 2, seed=number)[0].token_ids
        if kind == 1:
            return engine.score(engine.prefill(prompt), rows).top_logprobs.tolist()
        if kind == 2:
            return engine.gradient(prompt, rows)[1].tolist()
        if kind == 3:
            return engine.prefill(prompt, hidden_states=True).hidden_states.tolist()
        [solution] = engine.solve([f"{number}<s>?"], LTPO(steps=2, tokens=2), max_new_tokens=9, instruction="")
        return solution.token_ids, solution.trace


@pytest.mark.parametrize("engines", [1, 2])
def test_mixed_calls_in_a_tight_pool(engines):
    model = tiny.model().to(tiny.DEVICE)
    alone, *shared = (tiny.engine(model, kv_tokens=128, batch_invariant=True) for _ in range(1 + engines))
    shared[0].scheduler.read_late = True
    with ThreadPoolExecutor(6) as pool:
        together = list(pool.map(lambda number: call(shared[number % engines], number), range(60)))
    assert together == [call(alone, number) for number in range(60)]
    assert [engine.kv_tokens_used for engine in shared] == [0] * engines


def test_a_short_call_does_not_wait_for_a_long_one():
    sys.setswitchinterval(0.005)
    engine, short = tiny.engine(speculate=False), []

    def long_until_the_short_one_ends(tokens, logits):
        if len(tokens) == 1:
            short.append(pool.submit(engine.generate, [tiny.ids(4)], 20, stop_ids=[]))
        logits[2] = 1e9 if short and short[0].done() else -1e9

    with ThreadPoolExecutor(1) as pool:
        [output] = engine.generate([tiny.ids(5)], 4000, process=long_until_the_short_one_ends)
    assert output.finish_reason == "stop"


def test_markers_stay_text_while_another_thread_encodes_them_as_markers():
    chat, question = Chat(tiny.tokenizer()), Question("<|end|> or <s>?")

    def both(_):
        return chat.ask(question), chat.encode("<|end|> or <s>?")

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(both, range(200))) == [both(0)] * 200
