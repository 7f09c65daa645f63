"""ltpo-gradient against torch's Adam on transformers' autograd."""

import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import LTPOGradient, Placeholders
from latentfuse.methods.thoughts import INTRODUCTION

QUESTION = Question("What is 6 times 7?", max_new_tokens=12)


def confidence(logits):
    return -logits.log_softmax(-1).topk(10).values.mean()


def naive(question, steps, lr, reward=confidence):
    """The reward and the greedy answer at the start and after each step."""
    model, messages = tiny.model(), [{"role": "user", "content": question.prompt + INTRODUCTION + "_" * 8}]
    ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    first = ids.index(tiny.tokenizer().convert_tokens_to_ids("_"))
    before, latents, after = tiny.embed(model, ids).tensor_split([first, first + 8])
    latents, unit = latents.clone().requires_grad_(), float(tiny.embed(model, range(260)).square().mean().sqrt())
    optimiser, rewards, answers = torch.optim.Adam([latents], lr * unit, maximize=True), [], []
    for _ in range(steps + 1):
        inputs = torch.cat([before, latents, after])
        value = reward(tiny.forward(model, inputs)[0][len(before) : len(before) + 9])
        rewards.append(value.item())
        answers.append(tiny.greedy(model, inputs.detach(), question.max_new_tokens))
        optimiser.zero_grad()
        value.backward()
        optimiser.step()
    return rewards, answers


@pytest.mark.parametrize("keep", ["best", "last"])
def test_it_is_adam_on_the_exact_gradient(keep):
    questions = [QUESTION, Question("A longer question, which runs in the same steps as the first?", max_new_tokens=12)]
    solutions = tiny.engine().solve(questions, LTPOGradient(steps=4, keep=keep))
    for question, solution in zip(questions, solutions, strict=True):
        rewards, answers = naive(question, 4, 0.16)
        assert solution.trace["rewards"] == pytest.approx([max(rewards[:2]), *rewards[2:]], rel=1e-3)
        assert solution.token_ids == answers[rewards.index(max(rewards)) if keep == "best" else -1]
        assert max(rewards) > rewards[0] and solution.phases["gradient"] > 0


def test_the_start_is_kept_when_no_step_beats_it():
    engine = tiny.engine()
    [placeholders] = engine.solve([QUESTION], Placeholders())
    start = []

    def stay_close(scores):
        start.append(scores.hidden_states.detach())
        return -(scores.hidden_states - start[0] - 1e-3).square().mean((1, 2))

    for method in (LTPOGradient(steps=0), LTPOGradient(steps=2, lr=2.0, reward=stay_close)):
        assert engine.solve([QUESTION], method)[0].token_ids == placeholders.token_ids


def test_a_custom_reward_is_differentiated():
    method = LTPOGradient(steps=2, reward=lambda scores: scores.logits[..., 9].mean(1))
    rewards, _ = naive(QUESTION, 2, 0.16, lambda logits: logits[:, 9].mean())
    [solution] = tiny.engine().solve([QUESTION], method)
    assert solution.trace["rewards"] == pytest.approx([max(rewards[:2]), rewards[2]], rel=1e-3)
