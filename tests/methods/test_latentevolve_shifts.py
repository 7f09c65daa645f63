"""The default LatentEvolve against a naive loop on transformers, and its rules for stopping and archiving."""

import statistics
from dataclasses import replace

import naive_judging as naive
import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import CoT, LatentEvolve
from latentfuse.methods.latentevolve import night
from latentfuse.methods.latentevolve.weaver import Weaver
from latentfuse.methods.shared.judge import FINAL_ANSWER
from latentfuse_kernels import philox

ASKED = [Question(f"{n * 7919} + {n}?", id=str(n), instruction="", max_new_tokens=5) for n in range(11)]
LONGER = Question("Which?", instruction="", max_new_tokens=12)


def final(text, *_, **__):
    """Stands for the final answer of a random model's text: one of three, or none."""
    return [None, "1", "1", "2", "3"][sum(map(ord, text)) % 5]


def drawn(question, shift, temperature=None, key=0):
    """An opening in sequence, and its log-probability as a function of the shift."""
    tokens, logprob = [], 0
    for row in shift:
        state = tiny.forward(naive.MODEL, naive.template(question.prompt) + tokens)[1][-1]
        logprobs = ((state + row) @ naive.HEAD.T / (temperature or 1)).log_softmax(0)
        noise = philox.gumbel(key, len(logprobs), len(tokens)) if temperature else 0
        tokens.append(int((logprobs + noise).argmax()))
        logprob = logprob + logprobs[tokens[-1]]
        if tokens[-1] == 2:
            break
    return tokens, logprob


def naive_rounds(question, settings, shift):
    """The shift after the rounds, by autograd, with every rollout and its Q."""
    answers = [naive.answer(question, drawn(question, shift)[0])]
    for round in range(settings.rounds):
        shift = shift.detach().requires_grad_()
        keys = [question.key("opening", round, sample) for sample in range(settings.rollouts)]
        openings, logprobs = zip(
            *(drawn(question, shift, settings.opening_temperature, key) for key in keys), strict=True
        )
        answers += [naive.answer(question, opening) for opening in openings]
        finals = [final(naive.text(answer)) for answer in answers]
        quality = [finals.count(it) / len(finals) if it else 0 for it in finals]
        own = quality[-settings.rollouts :]
        weights = [(q - statistics.mean(own)) / (statistics.pstdev(own) or 1) for q in own]
        objective = sum(weight * logprob for weight, logprob in zip(weights, logprobs, strict=True)) / len(keys)
        shift = shift + settings.lr * torch.autograd.grad(objective, shift)[0]
        first, second, _ = sorted(map(finals.count, "123"), reverse=True)
        if first - second >= settings.lead:
            break
    return shift.detach(), answers, quality, first > second


def test_days_around_a_night_equal_the_naive_loop(tmp_path, tiny_checkpoint, monkeypatch):
    monkeypatch.setattr("latentfuse.answers.voting.final_answer", final)
    monkeypatch.setattr(night, "_mean_error", lambda *_: 1.0)  # the weaver moves far, and is kept
    shape = {"latents": 3, "rounds": 2, "rollouts": 3, "lead": 2, "neighbours": 2, "wave": 1, "period": 9}
    steps = {"lr": 2.0, "lr_unit": "absolute", "opening_temperature": 0.8, "majority": 0.4}
    settings = LatentEvolve(**shape, **steps, weaver=tiny_checkpoint)
    asked = [replace(question, keep_latents=True) for question in ASKED]
    solutions = naive.shared_engine().solve(asked, settings.learning(tmp_path))
    weaver = Weaver.load(tmp_path / "weaver-00000009").requires_grad_(False)

    episodes = []
    for index, (question, solution) in enumerate(zip(ASKED, solutions, strict=True)):
        weave = (lambda base: weaver(base[None])[0]) if index >= 9 else (lambda base: base)
        base = naive.states(question, naive.answer(question, [])[:3])
        start, _ = naive.start(base, episodes, weave, settings.neighbours)
        shift, answers, quality, clear = naive_rounds(question, settings, start - base)
        leaders = [answer for answer, q in zip(answers, quality, strict=True) if q == max(quality)]
        best = leaders[0] if clear else max(leaders, key=lambda answer: naive.follow_up(question, answer, FINAL_ANSWER))
        assert solution.token_ids == best
        assert solution.trace["answers"] == [final(naive.text(answer)) for answer in answers]
        assert solution.trace["kept_reward"] == pytest.approx(statistics.mean(quality[-3:]))
        assert solution.trace["judge_calls"] == (0 if clear else len({*map(tuple, leaders)}))
        assert solution.trace["archived"] == (clear and max(quality) >= 0.4)
        assert tiny.error(solution.latents["final"].cpu(), base + shift) < 1e-4
        episodes += [(base, base + shift)] * solution.trace["archived"]

    for key in ("rollouts", "archived", "judge_calls"):  # each rule went both ways
        assert len({solution.trace[key] for solution in solutions}) > 1
    assert any(it.trace["opening_started"] != it.trace["opening_before"] for it in solutions)
    assert tiny.error(weave(base), base) > 1e-3


def test_a_zero_shift_is_chain_of_thought():
    engine, asked = naive.shared_engine(), [replace(it, max_new_tokens=cap) for it in ASKED[:2] for cap in (3, 20)]
    for solution, greedy in zip(engine.solve(asked, LatentEvolve(rounds=0)), engine.solve(asked, CoT()), strict=True):
        assert (solution.text, solution.token_ids) == (greedy.text, greedy.token_ids)
        assert (solution.compute, solution.generated_tokens) == (greedy.compute, greedy.generated_tokens)
        assert (solution.trace["discarded_tokens"], solution.trace["archived"]) == (0, False)


@pytest.mark.parametrize(
    ("finals", "settings", "used", "winner", "archived"),
    [
        ("1 1.0 1", {}, 3, 0, True),  # equivalent answers count together
        ("2 1 1 1 1", {}, 5, 1, True),  # the greedy answer is outvoted
        ("- - 1 - 1 - 1", {}, 7, 2, False),  # those with no answer are part of the whole
        ("1 2 3 1 1 4 5", {"lead": 4}, 7, 0, False),  # the last round has run
        ("1 1 1 1 1 1 1", {"lead": 0}, 7, 0, True),
        ("1 1 1 1 1", {"lead": 9}, 5, 0, True),  # the rollouts that are left could not catch up
    ],
)
def test_it_stops_at_a_lead_and_archives_a_clear_majority(monkeypatch, finals, settings, used, winner, archived):
    texts, finals = [], finals.split()

    def scripted(text, *_, **__):
        texts.extend({text} - {*texts})
        return finals[texts.index(text)].strip("-") or None

    monkeypatch.setattr("latentfuse.answers.voting.final_answer", scripted)
    method = LatentEvolve(**{"rounds": 3, "rollouts": 2, "lead": 3, "majority": 0.6} | settings)
    [solution] = naive.shared_engine().solve(LONGER, method)
    trace = solution.trace
    assert (trace["rollouts"], trace["archived"], trace["judge_calls"]) == (used, archived, 0)
    assert solution.text == texts[winner]
    assert trace["discarded_tokens"] == solution.generated_tokens - len(solution.token_ids)


@pytest.mark.parametrize("criteria", [None, {"Is it brief?": 1}])
def test_the_judge_scores_what_cannot_be_compared_on_the_answer_s_own_kv(monkeypatch, criteria):
    if criteria is None:
        monkeypatch.setattr("latentfuse.answers.voting.final_answer", lambda *_, **__: None)
    engine, question = naive.shared_engine(), ASKED[0]
    method = LatentEvolve(latents=3, rounds=1, rollouts=3, threshold=0, criteria=criteria)
    [solution], [unjudged] = (
        engine.solve(question, it) for it in (method, replace(method, criteria=None, judge=lambda *_: 0))
    )
    zero, criterion = torch.zeros(3, 64), next(iter(criteria or [FINAL_ANSWER]))
    openings = [drawn(question, zero), *(drawn(question, zero, 1, question.key("opening", 0, n)) for n in range(3))]
    answers = [naive.answer(question, opening) for opening, _ in openings]
    scores = [naive.follow_up(question, answer, criterion) for answer in answers]
    assert solution.token_ids == answers[scores.index(max(scores))]
    assert solution.trace["rewards"] == pytest.approx([statistics.mean(scores[1:])], rel=1e-3)
    assert solution.trace["archived"] == bool(criteria)  # agreement archives nothing that no majority supports
    # Each answer's last token and the follow-up turn are all that the judge adds.
    turn = len(naive.template("", "", f"{criterion} Reply Yes or No.")) - len(naive.template(""))
    assert solution.compute.forward_positions - unjudged.compute.forward_positions == 4 * (1 + turn)


def test_your_own_judge_replaces_the_reward_and_is_learnt(tmp_path):
    def letters(question, answer):
        return sum("a" <= character <= "z" for character in answer[:3]) / 3

    engine, asked = naive.shared_engine(), [replace(it, max_new_tokens=3) for it in ASKED]
    method = LatentEvolve(latents=3, rounds=6, rollouts=8, lr=12, judge=letters, threshold=0.3)
    solutions = engine.solve(asked[:5], method.learning(tmp_path))
    assert all(letters("", it.text) >= max(it.trace["rewards"]) for it in solutions)
    assert statistics.mean(it.trace["kept_reward"] - it.trace["start_reward"] for it in solutions) > 0.2

    def unseen(**memory):
        answers = engine.solve(asked[5:], replace(method, rounds=0, **memory))
        return statistics.mean(letters("", it.text) for it in answers)

    assert unseen(memory=tmp_path, frozen=True) > unseen() + 0.3
