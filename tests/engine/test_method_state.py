"""What a method's calls owe to each other: fresh draws, and torch's modes."""

import pickle
from contextlib import nullcontext, suppress

import pytest
import tiny
import torch
from test_scheduling import ctrl_c_after

from latentfuse import Solution


class Unkeyed:
    async def solve(self, question, model):
        async def twice(length):
            calls = (model.generate(model.chat.ask(question), max_new_tokens=length, temperature=1.5) for _ in "ab")
            return [await call for call in calls]

        outputs = [output for pair in await model.gather([twice(9), twice(20)]) for output in pair]
        return Solution(outputs[0], {"samples": [output.token_ids[:9] for output in outputs]})


def test_draws_with_no_key_differ_by_call_and_by_seed_and_repeat():
    def samples(engine, questions, seed):
        return engine.solve(questions, Unkeyed(), seed=seed)[-1].trace["samples"]

    engine, crowded = tiny.engine(speculate=False), tiny.draft_freely(tiny.engine(kv_tokens=200))
    first, second = samples(engine, ["Why?"], 0), samples(engine, ["Why?"], 1)
    assert len(set(map(tuple, first + second))) == 8
    assert samples(crowded, ["How?", "Why?"], 0) == first


def modes():
    return torch.is_grad_enabled(), torch.is_inference_mode_enabled(), torch.is_autocast_enabled("cpu")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, lambda: torch.autocast("cpu")])
@pytest.mark.parametrize("fails", [False, True])
def test_a_mode_held_over_an_await_is_that_question_s_alone(mode, fails):
    class Holding:
        async def solve(self, question, model):
            with mode() if question.text != "plain" else nullcontext():
                before = modes()
                output = await model.generate(question.text, max_new_tokens=len(question.text), stop_ids=[])
                assert modes() == before and (before == outside) == (question.text == "plain")
                if fails and question.text == "plain":
                    raise KeyboardInterrupt
            assert modes() == outside
            return Solution(output)

    outside = modes()
    with suppress(KeyboardInterrupt):
        tiny.engine().solve(["a", "plain", "the longest"], Holding())
    assert modes() == outside == (True, False, False)


@pytest.mark.filterwarnings("ignore:coroutine.*never awaited", "ignore::pytest.PytestUnraisableExceptionWarning")
def test_ctrl_c_anywhere_in_a_gradient_leaves_the_caller_s_modes():
    engine, prompt, candidates = tiny.engine(), tiny.ids(5), tiny.vectors(1, 2, 64)
    expected = engine.gradient(prompt, candidates)
    with ctrl_c_after(0) as counter:
        engine.gradient(prompt, candidates)
    for events in range(1, next(counter), 7):
        with torch.set_grad_enabled(events % 2 == 0):
            with suppress(KeyboardInterrupt), ctrl_c_after(events):
                engine.gradient(prompt, candidates)
            assert modes() == (events % 2 == 0, False, False), events
    torch.testing.assert_close(engine.gradient(prompt, candidates), expected)


def test_a_context_of_many_links_pickles():
    engine, tokens = tiny.engine(), tiny.ids(2000)

    async def chain(model):
        context = model.context(tokens[:1])
        for token in tokens[1:-1]:
            context = model.context(context, [token, 5]).cut(len(context) + 1)
        return await model.prefill(context, tokens[-1:], hidden_states=True)

    context = engine.run(chain)
    copy = pickle.loads(pickle.dumps(context))
    assert copy.token_ids() == tokens and torch.equal(copy.hidden_states, context.hidden_states)


@pytest.mark.parametrize("value", [15, 1, 0, [10, 15], "all"])
def test_a_layer_s_number_does_not_pass_for_true(value):
    engine = tiny.engine()
    with pytest.raises(TypeError, match="hidden_states must be True or False"):
        engine.prefill([5], hidden_states=value)
    with pytest.raises(TypeError, match="hidden_states must be True or False"):
        engine.score([5], tiny.vectors(1, 1, 64), hidden_states=value)
