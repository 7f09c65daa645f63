"""The judge against transformers, one whole prompt at a time."""

import naive_judging as naive
import pytest
import tiny

from latentfuse import Output, Question
from latentfuse.methods import LatentEvolve
from latentfuse.methods.latentevolve.states import CRITERIA
from latentfuse.methods.shared import judge
from latentfuse.methods.shared.judge import Judge, Judged, read_verdict

QUESTION = Question("What is 6 times 7?")
# The last holds an end-of-turn marker, a turn marker and a BOS, none of which may reach the judge's prompt.
ANSWERS = [tiny.ids(9), [*tiny.ids(30, 1), 2], [2], [*tiny.ids(4, 2), 3, 1, *tiny.ids(3, 3), 2]]


def judged(answers=ANSWERS, engine=None, pass_marks=(), **settings):
    async def job(model):
        own = Judge(Judged(**settings), CRITERIA, QUESTION, model, pass_marks)
        return await own.quality([Output(ids, naive.text(ids), "stop") for ids in answers]), own

    return (engine or naive.shared_engine()).run(job)


def test_quality_is_equation_11():
    assert list(CRITERIA.values()) == [1, 1, 1, 2, 2]
    expected = [sum(w * naive.score(QUESTION, ids, text) for text, w in CRITERIA.items()) / 7 for ids in ANSWERS]
    assert max(expected) - min(expected) > 0.01
    assert judged()[0] == pytest.approx(expected, abs=1e-4)


def test_own_criteria_and_a_pass_mark():
    criteria = {"Is it kind?": 3, "Is it short?": 1}
    scores = [naive.score(QUESTION, ANSWERS[0], text) for text in criteria]
    assert judged(ANSWERS[:1], criteria=criteria)[0] == pytest.approx([(3 * scores[0] + scores[1]) / 4], abs=1e-4)
    passed = judged(ANSWERS[:1], criteria=criteria, pass_marks=[sum(scores) / 2] * 2)[0]
    assert passed == [0.75 if scores[0] > scores[1] else 0.25]


def test_the_question_is_computed_once_and_each_answer_once(monkeypatch):
    engine, rows = tiny.engine(), []
    run = engine.scheduler.runner.run
    monkeypatch.setattr(
        engine.scheduler.runner, "run", lambda batch, *rest: rows.append(len(batch)) or run(batch, *rest)
    )
    answers = [tiny.ids(40, seed) for seed in range(3)]
    judged(answers, engine)
    prompts = {tuple(naive.review(QUESTION, ids, text)) for ids in answers for text in CRITERIA}
    distinct_prefixes = len({prompt[:end] for prompt in prompts for end in range(1, len(prompt) + 1)})
    assert distinct_prefixes <= sum(rows) < 1.05 * distinct_prefixes < 0.4 * sum(map(len, prompts))


@pytest.mark.parametrize(
    ("reply", "score"),
    [
        ("6 * 7 = 42.\n\n**Verdict:** YES", 1),
        ("Verdict: yes. On second thoughts, the verdict is no.", 0),
        ("Yes, it is.", 1),
        ("No.\nThe sum is wrong.", 0),
        ("Yes, at first sight. Verdict: No", 0),
        ("No mistakes were made", None),
        ('I must end with "Verdict: Yes" or', None),
        ("Verdict: nothing is known", None),
        ("", None),
    ],
)
def test_reading_a_verdict(reply, score):
    assert read_verdict(reply) == score


def test_written_verdicts_are_decoded_and_the_unreadable_are_counted(monkeypatch):
    replies, verdicts = [], {}
    for text, verdict in zip(CRITERIA, (1.0, None, 0.0, 1.0, None), strict=True):
        prompt = naive.review(QUESTION, ANSWERS[0], text, judge.REQUESTS["written"])
        replies.append(naive.text(tiny.greedy(naive.MODEL, prompt, 12)))
        verdicts[replies[-1]] = verdict
    seen = []
    monkeypatch.setattr(judge, "read_verdict", lambda reply: seen.append(reply) or verdicts[reply])
    [quality], own = judged(ANSWERS[:1], verdicts="written", verdict_tokens=12)
    assert sorted(seen) == sorted(replies)
    scores = [verdicts[reply] for reply in replies]
    assert own.unreadable == scores.count(None) > 0
    weighted = zip(scores, CRITERIA.values(), strict=True)
    assert quality == pytest.approx(sum(w * (s or 0) for s, w in weighted) / 7)


def test_own_function():
    assert judged(ANSWERS[:2], judge=lambda question, answer: question == QUESTION.text and len(answer) < 15)[0] == [
        1,
        0,
    ]
    for bad in (float("nan"), None, "good"):
        with pytest.raises(ValueError, match="must return a finite number"):
            judged(judge=lambda question, answer, bad=bad: bad)


@pytest.mark.parametrize(
    ("settings", "words"),
    [
        ({"criteria": {}}, "criteria must give"),
        ({"criteria": ["Is it right?"]}, "criteria must give"),
        ({"criteria": {"Is it right?": 0}}, "above 0"),
        ({"criteria": {"Is it right?": "1"}}, "above 0"),
        ({"judge": "my.judge"}, "must be a function"),
        ({"judge": max, "verdicts": "written"}, "leave out criteria and verdicts"),
        ({"rollouts": 1}, "2 or more"),
        ({"frozen": True}, "memory=FOLDER"),
        ({"memory": "no/such/folder"}, "no/such/folder holds no LatentEvolve memory"),
    ],
)
def test_bad_settings(settings, words):
    with pytest.raises(ValueError, match=words):
        LatentEvolve(**settings)
