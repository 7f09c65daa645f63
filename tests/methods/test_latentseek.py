"""LatentSeek against an autograd loop, and self-refine against a conversation that is run again at every token."""

import naive_judging as naive
import pytest
import tiny
import torch

from latentfuse import Question
from latentfuse.methods import CoT, LatentSeek, SelfRefine
from latentfuse.methods.latentseek import CHECKS, EASY, EASY_ANSWER
from latentfuse.methods.self_refine import CRITICISE, REVISE
from latentfuse.question import OPEN_INSTRUCTION

QUESTION = Question("What is 6 times 7?", max_new_tokens=22)


def naive_latentseek(question, reward_of, steps, threshold=-0.2):
    tokens = naive.answer(question, [])
    latents = naive.states(question, tokens)[: int(0.2 * len(tokens))].clone().requires_grad_()
    adam, rewards = torch.optim.Adam([latents], 0.05), [reward_of(tokens)]
    for _ in range(steps):
        if rewards[-1] > threshold:
            break
        adam.zero_grad()
        (-rewards[-1] * (latents @ naive.HEAD.T).log_softmax(-1).max(-1).values.sum()).backward()
        adam.step()
        tokens = naive.answer(question, (latents @ naive.HEAD.T).argmax(-1).tolist())
        rewards.append(reward_of(tokens))
    return tokens, rewards


def test_latentseek_equals_the_autograd_loop():
    def quality(question, answer):
        return sum(map(ord, answer)) % 7 / 10

    tokens, rewards = naive_latentseek(QUESTION, lambda ids: quality("", naive.text(ids)) - 1, 6)
    with torch.inference_mode():
        [solution] = naive.shared_engine().solve(QUESTION, LatentSeek(steps=6, judge=quality))
    assert len(set(rewards)) > 2
    assert solution.token_ids == tokens
    assert solution.trace["rewards"] == pytest.approx(rewards)
    assert (solution.trace["latents"], solution.trace["rollouts"]) == (4, 7)


def test_latentseek_s_reward_is_the_share_of_failed_checks():
    assert list(CHECKS.values()) == [2, 2, 1, 1]
    questions = [Question(text, max_new_tokens=12) for text in ("1 + 1?", "ZZZZ ZZZZ ZZZZ", "~~ {{}} ~~", "0000000000")]
    solutions = naive.shared_engine().solve(questions, LatentSeek(steps=0, strictness=None))
    for question, solution in zip(questions, solutions, strict=True):
        failed = [w for text, w in CHECKS.items() if naive.score(question, solution.token_ids, text) < 0.5]
        assert solution.trace["rewards"] == pytest.approx([-sum(failed) / 6])
    assert any(solution.trace["rewards"][0] < 0 for solution in solutions)


def test_latentseek_s_checks_pass_at_a_share_of_an_easy_answer_s_margin():
    def margins(question, answer):
        return torch.tensor([naive.follow_up(question, answer, check) for check in CHECKS]).logit()

    easy = margins(EASY, naive.TOKENIZER.encode(EASY_ANSWER, add_special_tokens=False))
    found = set()
    for strictness in (0.55, 3, 10):

        def reward(answer, marks=strictness * easy):
            return -float(torch.tensor([*CHECKS.values()])[margins(QUESTION, answer) < marks].sum()) / 6

        tokens, rewards = naive_latentseek(QUESTION, reward, 1)
        [solution] = naive.shared_engine().solve(QUESTION, LatentSeek(steps=1, strictness=strictness))
        assert solution.token_ids == tokens and solution.trace["rewards"] == pytest.approx(rewards)
        found.add(tuple(rewards))
    assert len(found) > 1 and max(map(len, found)) == 2


def test_latentseek_stops_once_the_reward_passes():
    scores = iter([0.0, 0.5, 5 / 6])
    [solution] = naive.shared_engine().solve(QUESTION, LatentSeek(lr=0.2, judge=lambda *_: next(scores)))
    assert solution.trace["rewards"][-1] == pytest.approx(-1 / 6)
    assert solution.trace["judge_calls"] == 3


@pytest.mark.parametrize(("cap", "lr"), [(4, 0.05), (22, 0.0)])
def test_latentseek_with_nothing_to_move_decodes_once(cap, lr):
    engine = naive.shared_engine()
    [solution] = engine.solve(QUESTION, LatentSeek(lr=lr, judge=lambda *_: 0), max_new_tokens=cap)
    assert solution.token_ids == engine.solve(QUESTION, CoT(), max_new_tokens=cap)[0].token_ids
    assert (solution.generated_tokens, solution.trace["judge_calls"], solution.trace["discarded_tokens"]) == (cap, 1, 0)


@pytest.mark.parametrize("stops", [False, True])
def test_self_refine_is_one_conversation(stops):
    """With `stops`, the first answer ends on a stop token, which the next turn must not follow twice."""
    question = Question("What is 6 times 7?", max_new_tokens=8)
    stop_ids = [2, naive.answer(question, [])[5]] if stops else [2]
    engine = tiny.engine(tiny.model(eos_token_id=stop_ids))
    turns, replies = [question.prompt], []
    for request, cap in [(CRITICISE, 8), (f"{REVISE}\n\n{OPEN_INSTRUCTION}", 5)] * 2 + [("", 8)]:
        reply = tiny.greedy(naive.MODEL, naive.spliced(naive.template(*turns), *replies), cap, stop_ids)
        replies.append([token for token in reply if token not in stop_ids])
        turns += ["<pad>", request]
    [solution] = engine.solve(question, SelfRefine(rounds=2, critique_tokens=5))
    assert solution.token_ids == reply
    assert solution.trace["critiques"] == [naive.text(replies[1]), naive.text(replies[3])]
    assert solution.trace["earlier_answers"] == [naive.text(replies[0]), naive.text(replies[2])]
    assert engine.kv_tokens_used == 0
