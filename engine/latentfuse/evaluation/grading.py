"""Grades a response against a problem's gold answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from latentfuse.answers import equivalent, final_answer
from latentfuse.answers.extraction import reply
from latentfuse.answers.numerals import wording
from latentfuse.evaluation.data.layouts import Problem

Status = Literal["answered", "unparsed", "truncated", "timeout"]


@dataclass(frozen=True)
class Grade:
    """The verdict on one response.

    Attributes:
        answer: The final answer that was found in it, if any.
        correct: Whether that matches the gold answer, or None if there is no gold answer.
        status: `"answered"`, or why there may be no verdict: `"unparsed"`, `"truncated"` or `"timeout"`.
    """

    answer: str | None
    correct: bool | None
    status: Status


def grade(problem: Problem, response: str, finish_reason: str = "stop") -> Grade:
    """Find the final answer in a response, and compare it with the problem's gold answer.

    Pass the solution's `finish_reason`: a response that was cut off is right only if it had already stated its answer.
    """
    text = reply(response)
    cut_off = finish_reason == "length" or text is None
    answer = final_answer(response, problem.choices, cut_off=cut_off, question=problem.text, like=problem.gold)
    if text and problem.gold and not problem.choices and wording(text) == wording(problem.gold):
        answer = text
    status: Status = "truncated" if cut_off else "unparsed" if answer is None else "answered"
    if problem.gold is None:
        return Grade(answer, None, status)
    if answer is None or problem.choices:
        return Grade(answer, answer == problem.gold, status)
    verdict = equivalent(problem.gold, answer, problem.tolerance, problem.text)
    return Grade(answer, bool(verdict), "timeout" if verdict is None else status)
