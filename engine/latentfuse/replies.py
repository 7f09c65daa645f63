"""The parts of a model's reply that are not its answer: a thought before it, and an invented turn after it."""

import re

THOUGHT_MARKERS = {"<think>": "</think>", "[THINK]": "[/THINK]"}

_LINE = r"\n[ \t>#*\[]{0,8}"
_SPEAKER = re.compile(rf"(?:{_LINE}|(?<=[.!?$}}]) ?)(?:User|Human|Assistant|USER|HUMAN|ASSISTANT)[*\]]{{0,2}}:")
_HEADING = re.compile(rf"{_LINE}(?:Question|QUESTION|Q|Problem|Exercise|Instruction)( ?\d{{1,4}})?[*\]]{{0,2}}:")
_STATED = re.compile(r"\\boxed|\\fbox|answer is|answer\W{0,3}:|#### ?-?\d", re.IGNORECASE)
_DIGIT = re.compile(r"\d")


def after_thought(response: str) -> str | None:
    """What follows the model's thought, or None while the thought is open."""
    for opening, closing in THOUGHT_MARKERS.items():
        response = response.rpartition(closing)[2]
        if opening in response:
            return None
    return response


def invented_turn(reply: str, question: str = "") -> int | None:
    """Where a base model goes on past its reply, with a new speaker or a new question of its own.

    A heading such as "Question:" starts a new one only once there may have been an answer, as it can also restate the
    question. A numbered heading that the question has too is one of its parts.
    """
    first_word = len(reply) - len(reply.lstrip())
    speaker = _SPEAKER.search(reply, first_word + 1)
    end = speaker.start() if speaker else None
    stated, digit = (found.start() if (found := it.search(reply)) else len(reply) for it in (_STATED, _DIGIT))
    for heading in _HEADING.finditer(reply, min(stated, digit), len(reply) if end is None else end):
        new_paragraph = reply[heading.start() - 1] == "\n"
        if (stated < heading.start() or new_paragraph) and not (
            heading[1] and heading[0].strip("\n\t >#*[]:") in question
        ):
            end = heading.start()
            break
    return None if end is None else len(reply[:end].rstrip())
