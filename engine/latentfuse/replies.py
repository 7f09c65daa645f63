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


def invented_turn(reply: str, question: str = "", base_model: bool = True) -> int | None:
    """Where a base model goes on past its reply, with a new speaker or a new question of its own.

    A heading such as "Question:" starts a new one only once there may have been an answer, as it can also restate the
    question. A numbered heading that the question has too is one of its parts. Where the model may be one that
    stops by itself, only a speaker or a bare "Question:" after a stated answer counts.
    """
    if ":" not in reply:
        return None
    stated, digit = (found.start() if (found := it.search(reply)) else len(reply) for it in (_STATED, _DIGIT))
    speaker = _SPEAKER.search(reply, len(reply) - len(reply.lstrip()) + 1 if base_model else stated)
    end = speaker.start() if speaker else None
    for heading in _HEADING.finditer(reply, min(stated, digit), len(reply) if end is None else end):
        words, after_answer = heading[0].strip("\n\t >#*[]:"), stated < heading.start()
        new_paragraph, asked = reply[heading.start() - 1] == "\n", heading[1] and words in question
        if (after_answer or new_paragraph) and not asked if base_model else after_answer and words == "Question":
            end = heading.start()
            break
    return None if end is None else len(reply[:end].rstrip())
