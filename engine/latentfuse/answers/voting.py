"""A majority vote over final answers, with equivalent answers counted together."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Sequence
from concurrent.futures import Future
from dataclasses import dataclass

from latentfuse.answers.equivalence import equivalent
from latentfuse.answers.extraction import final_answer
from latentfuse.answers.shapes import items


@dataclass(frozen=True)
class Vote:
    winner: int  # the first response of the largest group; a tie goes to the earlier group
    answers: list[str | None]
    count: int  # that group's size: 0 if no response has an answer
    groups: list[int | None]  # for each response, the first that has an equivalent answer


def vote(
    responses: Sequence[str], choices: Sequence[str] = (), cut_off: Sequence[bool] = (), question: str = ""
) -> Future[Vote]:
    """Counts on another thread, so that slow algebra never holds up the engine. `cut_off` is a flag a response."""
    if not responses:
        raise ValueError("a vote needs at least one response")
    future: Future[Vote] = Future()
    future.set_running_or_notify_cancel()

    def count() -> None:
        try:
            answers = _answers(responses, choices, cut_off or [False] * len(responses), question)
            future.set_result(_tally(answers, bool(choices), question))
        except Exception as error:
            future.set_exception(error)

    threading.Thread(target=count, name="latentfuse-vote", daemon=True).start()
    return future


def _answers(
    responses: Sequence[str], choices: Sequence[str], cut_off: Sequence[bool], question: str
) -> list[str | None]:
    """With no gold to say how many parts an answer has, most responses decide. A tie goes to more parts."""
    pairs = list(zip(responses, cut_off, strict=True))
    answers = [final_answer(text, choices, cut_off=cut, question=question) for text, cut in pairs]
    sizes = {answer: len(items(answer)) for answer in answers if answer}
    counts = Counter(sizes[answer] for answer in answers if answer)
    like = max(sizes, key=lambda answer: (counts[sizes[answer]], sizes[answer]), default="")
    for index, (answer, (text, cut)) in enumerate(zip(answers, pairs, strict=True)):
        if answer and sizes[answer] != sizes[like]:
            answers[index] = final_answer(text, choices, cut_off=cut, question=question, like=like)
    return answers


def _tally(answers: list[str | None], letters: bool, question: str) -> Vote:
    groups: dict[str, list[int]] = {}
    slow: set[str] = set()  # answers that time out against anything are not compared again
    for index, answer in enumerate(answers):
        if answer is None:
            continue
        for other in () if letters or answer in groups else groups:
            verdict = False if slow & {answer, other} else equivalent(other, answer, question=question)
            if verdict is None:
                slow.add(other if equivalent(other, "0.5") is None else answer)
            elif verdict:
                answer = other
                break
        groups.setdefault(answer, []).append(index)
    largest = max(groups.values(), key=len, default=[])
    firsts = {index: group[0] for group in groups.values() for index in group}
    return Vote(largest[0] if largest else 0, answers, len(largest), [firsts.get(it) for it in range(len(answers))])
