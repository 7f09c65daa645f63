"""LTPO and its controls against naive transformers loops that are fed the same noise."""

import math
from collections import Counter

import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.answers import final_answer
from latentfuse.methods import LTPO, CoT, LTPOGradient, LTPOGroup, Placeholders, RandomLatents, SelfConsistency
from latentfuse.methods.thoughts import INTRODUCTION, Thoughts
from latentfuse.runtime.schedule.score import Scores
from latentfuse_kernels import Ops, philox

QUESTION = Question("What is 6 times 7?", max_new_tokens=12, seed=3)


class Naive:
    """The whole prompt is run again for every candidate, with literal placeholder tokens in the template."""

    def __init__(self, question=QUESTION, placeholders="_" * 8):
        self.model, self.question = tiny.model(), question
        messages = [{"role": "user", "content": question.prompt + INTRODUCTION + placeholders}]
        ids = tiny.tokenizer().apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
        own = tiny.tokenizer().encode(placeholders, add_special_tokens=False)
        self.inputs, self.span = tiny.embed(self.model, ids), slice(ids.index(own[0]), ids.index(own[0]) + len(own))
        self.start = self.inputs[self.span].clone()

    def noise(self, step, sample=0):
        return philox.normal(self.question.key("latents"), self.start.numel(), step, sample).view_as(self.start)

    def reward(self, latents):
        self.inputs[self.span] = latents
        logits = tiny.forward(self.model, self.inputs)[0][self.span.start : self.span.stop + 1]
        return -float(logits.softmax(-1).topk(10).values.log().mean())

    def answer(self, latents):
        self.inputs[self.span] = latents
        return tiny.greedy(self.model, self.inputs, self.question.max_new_tokens)


@pytest.fixture
def answered(monkeypatch):
    """The latents that each question was answered from."""
    seen, answer = {}, Thoughts.answer

    def spy(thoughts, latents):
        seen[thoughts.question.text] = latents.cpu()
        return answer(thoughts, latents)

    monkeypatch.setattr(Thoughts, "answer", spy)
    return seen


@pytest.mark.parametrize("keep", ["best", "last"])
def test_ltpo(keep, answered):
    naive, rewards, history, sigma = Naive(), [], [], 4.0
    latents = naive.start
    for step in range(10):
        noise = sigma * naive.noise(step)
        rewards.append(naive.reward(latents + noise))
        latents = latents + 0.04 * rewards[-1] * noise / sigma**2
        history.append(latents)
        sigma *= 0.9
    assert max(rewards) != rewards[-1]
    kept = history[rewards.index(max(rewards)) if keep == "best" else -1]
    [solution] = tiny.engine().solve([QUESTION], LTPO(keep=keep))
    assert solution.trace["rewards"] == pytest.approx(rewards, rel=1e-5)
    assert tiny.error(answered[QUESTION.text], kept) < 1e-5
    assert solution.token_ids == naive.answer(kept)


def test_ltpo_group(answered):
    naive = Naive()
    unit = float(naive.model.get_input_embeddings().weight[:260].square().mean().sqrt())
    latents, scored, rewards = naive.start, [(naive.reward(naive.start), naive.start)], []
    for step in range(4):
        noises = torch.stack([naive.noise(step, sample) for sample in range(5)])
        scored += [(naive.reward(candidate), candidate) for candidate in latents + 0.5 * unit * noises]
        group = torch.tensor([reward for reward, _ in scored[-5:]], dtype=torch.float64)
        advantages = ((group - group.mean()) / group.std(correction=0)).float()
        latents = latents + 0.7 * unit * (advantages[:, None, None] * noises).mean(0)
        rewards.append(max(reward for reward, _ in scored[0 if step == 0 else -5 :]))
    kept = max(scored, key=lambda pair: pair[0])[1]
    [solution] = tiny.engine().solve([QUESTION], LTPOGroup(steps=4, group=5, sigma=0.5, lr=0.7))
    assert solution.trace["rewards"] == pytest.approx(rewards, rel=1e-5)
    assert tiny.error(answered[QUESTION.text], kept) < 1e-4
    assert solution.token_ids == naive.answer(kept)


@pytest.mark.parametrize("keep", ["best", "last"])
def test_equal_rewards_mean_no_step(keep, answered):
    method = LTPOGroup(steps=3, group=7, keep=keep, reward=lambda scores: [0.1] * len(scores.logits))
    tiny.engine().solve([QUESTION], method)
    assert torch.equal(answered[QUESTION.text], Naive().start)


@pytest.mark.parametrize(
    ("probabilities", "expected"),
    [([0.97, 0.01, 0.01, 0.01], 2.3178), ([0.25] * 4, 1.3863), ([0.5, 0.25, 0.125, 0.125], 1.0397)],
)
def test_confidence(probabilities, expected):
    scores = Scores(*Ops().top_k(torch.tensor([probabilities]).log() + 5, 2))
    assert float(Scores(scores.top_logprobs[None], None).confidence) == pytest.approx(expected, abs=1e-4)


def test_controls():
    naive, engine = Naive(), tiny.engine()
    plain, zero, noisy = (engine.solve([QUESTION], it)[0] for it in (Placeholders(), LTPO(steps=0), RandomLatents()))
    assert plain.token_ids == zero.token_ids == naive.answer(naive.start)
    assert noisy.token_ids == naive.answer(naive.start + 0.25 * naive.noise(0))
    assert "score" not in noisy.phases
    reached = LTPO.lr * 4.5 * math.sqrt(sum((LTPO.sigma * LTPO.decay**step) ** -2 for step in range(LTPO.steps)))
    assert RandomLatents.deviation == pytest.approx(reached, rel=0.02)


@pytest.mark.parametrize(("placeholder", "written"), [(None, "<pad>" * 3), ("<pad>", "<pad>" * 3), ("~#", "~#~")])
def test_another_placeholder(placeholder, written, answered):
    naive = Naive(placeholders=written)
    for method in (Placeholders(3, placeholder=placeholder), LTPO(3, 0, placeholder=placeholder)):
        assert tiny.engine().solve([QUESTION], method)[0].token_ids == naive.answer(naive.start)
        assert torch.equal(answered.pop(QUESTION.text), naive.start)


def test_a_short_question_alone_and_around_a_long_one(answered):
    engine, results = tiny.engine(batch_invariant=True), []
    for questions in (["Why?"], ["Why?", "x" * 200], ["x" * 200, "Why?"]):
        solution = engine.solve(questions, LTPO(), max_new_tokens=10)[questions.index("Why?")]
        results.append((answered["Why?"], solution.trace["rewards"], solution.token_ids))
    torch.testing.assert_close(results[1:], results[:1] * 2, rtol=0, atol=0)


def test_questions_stop_at_their_own_steps():
    class StopsAfter:
        async def solve(self, question, model):
            steps = iter(range(1, 99))
            method = LTPO(threshold=int(question.text), reward=lambda scores: next(steps) + scores.confidence / 100)
            return await method.solve(question, model)

    engine = tiny.engine()
    together = engine.solve(["1", "3", "5"], StopsAfter(), max_new_tokens=8)
    assert [len(solution.trace["rewards"]) for solution in together] == [1, 3, 5]
    for text, solution in zip("135", together, strict=True):
        [alone] = engine.solve([text], StopsAfter(), max_new_tokens=8)
        assert (alone.token_ids, alone.trace["rewards"]) == (
            solution.token_ids,
            pytest.approx(solution.trace["rewards"]),
        )


def test_a_nan_reward_is_an_error():
    with pytest.raises((FloatingPointError, ValueError), match="NaN"):
        tiny.engine().solve([QUESTION], LTPO(steps=1, reward=lambda scores: math.nan))


def test_cot():
    engine = tiny.engine()
    assert engine.solve([QUESTION], CoT())[0].token_ids == tiny.greedy(tiny.model(), engine.chat.ask(QUESTION), 12)


def test_self_consistency_answers_with_the_majority():
    engine, question = tiny.engine(), Question("Pick a digit.", max_new_tokens=1)
    engine.chat.decode = lambda ids: f"\\boxed{{{sum(ids) % 3}}}"
    [solution] = engine.solve([question], SelfConsistency(samples=9, temperature=2.0))
    votes = Counter(solution.trace["answers"])
    assert len(votes) > 1 and solution.generated_tokens == 9
    assert votes[final_answer(solution.text)] == max(votes.values()) == solution.trace["votes"]


@pytest.mark.parametrize(
    "bad", [{"steps": -1}, {"steps": 1.5}, {"sigma": 0}, {"lr": math.nan}, {"keep": "first"}, {"placeholder": ""}]
)
def test_bad_settings_are_named(bad):
    with pytest.raises(ValueError, match=f"LTPO's {next(iter(bad))}"):
        LTPO(**bad)


@pytest.mark.parametrize("method", [LTPO(), LTPOGroup(steps=3, keep="last"), LTPOGradient(steps=3), LTPO(lr=1e-12)])
def test_the_trace_has_the_start_s_and_the_kept_latents_rewards_without_noise(method, answered):
    naive, [solution] = Naive(), tiny.engine().solve([QUESTION], method)
    start, kept = solution.trace["start_reward"], solution.trace["kept_reward"]
    assert (start, kept) == pytest.approx((naive.reward(naive.start), naive.reward(answered[QUESTION.text])), abs=1e-4)
    assert (abs(kept - start) < 1e-5) == (method.lr < 1e-9)
