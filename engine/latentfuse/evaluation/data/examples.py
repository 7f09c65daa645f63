"""Reads solved examples from a question file, as the turns that a few-shot chat starts with."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

from latentfuse.answers.extraction import boxed
from latentfuse.evaluation.data.columns import Columns, find_columns
from latentfuse.evaluation.data.layouts import Problem, problems_in
from latentfuse.evaluation.data.sources import tables
from latentfuse.evaluation.data.values import chat_turns, text_of
from latentfuse.evaluation.settings import DataSettings, InputError, PromptSettings
from latentfuse.question import Question, Turn

REPLY_COLUMNS = ("solution", "response", "rationale", "explanation", "reasoning", "completion", "output")
MOST_UNCOUNTED = 64  # examples in a file that is used whole. More are a training set, of which a few were meant
_GSM8K_MARKS = re.compile(r"<<[^<>]*=[^<>]*>>|\s*####[^\n]*\Z")  # a calculator's notes, and the line with the gold


def load_examples(
    file: str | os.PathLike[str], shots: int | None = None, instruction: str | None = None, **options: Any
) -> tuple[Turn, ...]:
    """Read solved examples from a question file, as turns to pass to `Engine.solve` as `examples`.

    Args:
        file: The question file.
        shots: How many examples to take from its start. A file of more than 64 needs this.
        instruction: The text that follows each example's question. Give the one that the questions will have.
        **options: The options of `load_questions`.
    """
    settings = replace(DataSettings(**options), dataset=os.fspath(file), subject_column="", level_column="")
    found = list(_solved(settings))
    if shots is None and len(found) > MOST_UNCOUNTED:
        raise InputError(f"{file} holds {len(found):,} examples; say how many to use with --shots")
    if shots is not None and shots > len(found):
        raise InputError(f"--shots is {shots:,}, but {file} holds {len(found):,} examples")
    turns: list[Turn] = []
    for place, problem, reply in found[:shots]:
        if instruction is None and problem.gold and not boxed(reply):  # an example must do as the instruction says
            reply = f"{_GSM8K_MARKS.sub('', reply)}\n\nThe final answer is \\boxed{{{problem.gold}}}.".lstrip()
        if not (reply := reply or problem.gold or ""):
            raise InputError(f"{place}: the example has no answer that can be read; give it one, or remove the row")
        asked = Question(problem.text, problem.choices, instruction=instruction)
        turns += [*problem.history, ("user", asked.prompt), ("assistant", reply)]
    return tuple(turns)


def question_settings(prompt: PromptSettings, data: DataSettings) -> dict[str, Any]:
    """The fields of Question that the options set. The examples are read as the questions are."""
    fields = {name: value for name, value in vars(prompt).items() if name != "shots"}
    options = vars(data) | {"id_column": None}
    if prompt.examples is None:
        return fields | {"examples": ()}
    return fields | {"examples": load_examples(prompt.examples, prompt.shots, prompt.instruction, **options)}


def _solved(settings: DataSettings) -> Iterator[tuple[str, Problem, str]]:
    for _, table in tables(settings):
        problems, columns = problems_in(table, settings, graded=False), find_columns(table, settings)
        for problem, (place, row) in zip(problems, table.rows, strict=True):
            yield f"{table.name}, {place}", problem, _reply(problem, row, columns)


def _reply(problem: Problem, row: dict[str, Any], columns: Columns) -> str:
    """The working as the file has it, or "" if it has only the gold, or if its gold is missing or damaged."""
    closing = (chat_turns(row.get(columns.question), columns.question) or [])[-1:]
    cells = [text for role, text in closing if role == "assistant"] + [row.get(name) for name in REPLY_COLUMNS]
    cells += [] if problem.choices else [columns.gold(row)]
    texts = (text_of(cell, "the reply") for cell in cells if isinstance(cell, str))
    reply = next((text for text in texts if text != problem.gold and len(text.split()) > 1), "")
    lost = problem.gold is None and columns.golds and not boxed(reply) and reply != columns.gold(row)
    return "" if lost else reply
