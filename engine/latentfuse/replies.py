"""The parts of a model's reply that are not its answer: a thought before it, and an invented turn after it."""

import re

THOUGHT_MARKERS = {"<think>": "</think>", "[THINK]": "[/THINK]"}

_LINE = r"\n[ \t>#*\[]{0,8}"
_LINE_OR_SENTENCE = rf"(?:{_LINE}|(?<=[.!?$}}]) ?)"
_ROLES, _TOPICS = "user|human|assistant", "Question|QUESTION|Q|Problem|Exercise|Instruction"
# "User: ...", or a role alone on its line. Not "Human: 2", which is a row of a list.
_SPEAKER = re.compile(
    rf"{_LINE_OR_SENTENCE}(?:{_ROLES})[*\]]{{0,2}}:(?! *\$?[\d.,]+ *\n)|\n(?:{_ROLES}) *\n", re.IGNORECASE
)
# "Question:", "Problem 2.", "[Question]" or "### Problem".
_HEADING = re.compile(
    rf"{_LINE_OR_SENTENCE}(?P<name>(?:{_TOPICS})(?P<number> ?\d{{1,4}})?)"
    r"(?:\*{0,2}:|\]|(?(number)\.(?!\d)|\*{0,2} *\n))"
)
_STATED = re.compile(
    r"\\(?:boxed|fbox) ?\{ *[^ }]|(?i:answer(?: is|\W{0,3}:))[\s:*$(]{0,6}(?:[-\d\\]|[A-J]\b|(?i:yes|no)\b)|#### ?-?\d"
)
_NUMBER = re.compile(r"(?<!Step )(?<![\d\n])\d+")  # but not that of a step, or of a list's item
MAY_OPEN_A_TURN = re.compile(rf"(?i:{_ROLES})|(?:{_TOPICS})\b")


def after_thought(response: str) -> str | None:
    """What follows the model's thought, or None while the thought is open."""
    for opening, closing in THOUGHT_MARKERS.items():
        response = response.rpartition(closing)[2]
        if opening in response:
            return None
    return response


def turn_after_answer(reply: str) -> int | None:
    """Where any model, having stated its answer, goes on with a new speaker or a new "Question:"."""
    if not (stated := _STATED.search(reply)):
        return None
    headings = (it for it in _HEADING.finditer(reply, stated.end()) if it["name"] == "Question" and ":" in it[0])
    return _first(reply, _SPEAKER.search(reply, stated.end()), next(headings, None))


def invented_turn(reply: str, question: str) -> int | None:
    """Where a base model goes on past its reply, with a new speaker or a new question of its own.

    Such words can also be part of the working, so before an answer is stated they must start a paragraph, and a heading
    must follow a number that the model worked out. A numbered heading that the question has too is one of its parts.
    """
    stated = found.end() if (found := _STATED.search(reply)) else len(reply)
    given = set(re.findall(r"\d+", question))
    worked = next((it.end() for it in _NUMBER.finditer(f"\n{reply}") if it[0] not in given), len(reply))

    def follows_answer(match: re.Match[str]) -> bool:
        return match.start() >= stated or reply.endswith("\n", 0, match.start())

    first_word = len(reply) - len(reply.lstrip())
    speakers = _SPEAKER.finditer(reply, first_word + 1)
    headings = _HEADING.finditer(reply, min(stated, worked - 1))
    return _first(
        reply,
        next((it for it in speakers if follows_answer(it) or it[0] == "\nUser:"), None),
        next((it for it in headings if follows_answer(it) and not (it["number"] and it["name"] in question)), None),
    )


def _first(reply: str, *matches: re.Match[str] | None) -> int | None:
    starts = [match.start() for match in matches if match]
    return len(reply[: min(starts)].rstrip()) if starts else None
