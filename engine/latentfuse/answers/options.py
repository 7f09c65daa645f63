"""Finds the option that a response chooses, by its letter or by its text."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import ascii_uppercase

from latentfuse.answers.boxes import CORRECTION, Box, last_row
from latentfuse.answers.numerals import number, unstyled, wording
from latentfuse.answers.shapes import truth
from latentfuse.answers.statements import statements

# "A magnet" and "I think" are no options; "A because" is.
_LETTER = re.compile(
    r"[\s*$({\[\\\"]*(?:(?i:option|choice|letter|answer:)\s+[*(]*)?"
    r"(?:([a-z])(?=[*$)}\]\\.\s]*$|\))|(?![AI] (?!is|because|since|as )[a-z])([A-Z])(?![\w'-]))"
)
_SECOND_LETTER = re.compile(r"[)*\s]*(?:,|/|or|and)[(*\s]*[A-Z](?![\w']| (?!and |or )[a-z])")
_MENTION = re.compile(r"(?<!\w)\(([A-Z])\)|\*\*([A-Z])(?:\*\*|[.):])|\b(?i:option|choice) ([A-Z])\b|\bis:? ([A-Z])[.)]")
_APPROVED = re.compile(r"\b([A-Z])[)*]* is (?:the )?(?:correct|right|best)\b")
_REJECTION = re.compile(r"\b(?:not|cannot|incorrect|wrong)\b|n't")
_LISTED = re.compile(r"^([A-Z])(?:[.):]|$)", re.MULTILINE)
# What makes a letter a symbol, as in `C = 2 pi r`, `A_1`, `C(5, 2)` and `A - B`.
_OPERATOR = re.compile(
    r"\s*(?:[=<>^_+≈≤≥∝\u00d7·∩\u222a]|\\(?:approx|[lgn]eq?|cdot|times|cap|cup|propto|subset\w*|in|sim|equiv)\b)"
    r"|\(\w[,)]| - [A-Z]\b(?![ -]\w)"
)


def chosen(text: str, boxes: list[Box], choices: Sequence[str], cut_off: bool) -> str | None:
    """The letter in the last box. A box that holds a value yields to an option that is stated after it."""
    if not boxes:
        return _unboxed(text, choices, cut_off)
    row, after = last_row(text, boxes), text[boxes[-1].end :]
    lettered = {_option(part, choices) for part in row if _letter(unstyled(part), choices)}
    if lettered:
        return lettered.pop() if len(lettered) == 1 else None
    if letter := _stated(after, choices) or _by_text(", ".join(row), choices):
        return letter
    if not cut_off and not _REJECTION.search(after) and (letter := _mentioned(after, choices)):
        return letter
    before = text[: boxes[-1].start][-200:]  # as in "The answer is B: [C = 2 pi r]"
    return None if CORRECTION.search(before.rpartition("nswer")[2]) else _stated(before, choices)


def _stated(text: str, choices: Sequence[str]) -> str | None:
    return next((letter for sentence, _ in statements(text) if (letter := _option(sentence, choices))), None)


def _unboxed(text: str, choices: Sequence[str], cut_off: bool) -> str | None:
    if (letter := _stated(text, choices)) or cut_off:
        return letter
    return _mentioned(text, choices) or (_option(text, choices) if len(text) <= 3 else _by_text(text, choices))


def _mentioned(text: str, choices: Sequence[str]) -> str | None:
    letters = set(ascii_uppercase[: len(choices)])
    last_sentence = re.split(r"\n|\.\s", text)[-1]
    # A response that goes through the options has chosen none, unless it ends on one.
    ending = [] if _REJECTION.search(last_sentence) else _MENTION.findall(last_sentence.lstrip("-*( "))
    for found in (_MENTION.findall(text) + _LISTED.findall(text), ending, _APPROVED.findall(text)):
        if len(named := {"".join(groups) for groups in found} & letters) == 1:
            return named.pop()
    return None


def _letter(plain: str, choices: Sequence[str]) -> tuple[str, str] | None:
    """The option's letter that an answer opens with, and the text after it."""
    if not (match := _LETTER.match(plain)):
        return None
    letter, rest = (match[1] or match[2]).upper(), plain[match.end() :]
    if letter not in list(ascii_uppercase[: len(choices)]):
        return None
    # "B = 12" names option B only if that option is 12.
    return None if _OPERATOR.match(rest) and _by_text(rest.strip(" =()"), choices) != letter else (letter, rest)


def _option(answer: str, choices: Sequence[str]) -> str | None:
    """The option that an answer names, by its letter or by its text."""
    if not (found := _letter(unstyled(answer), choices)):
        return _by_text(answer, choices)
    letter, rest = found
    if not re.search(r"\w", rest):
        return letter
    # "B cells" may be option A's text.
    return _by_text(answer, choices) or (None if _SECOND_LETTER.match(rest) else letter)


def _by_text(answer: str, choices: Sequence[str]) -> str | None:
    for form in (wording, number, _right_side, truth):
        if (wanted := form(answer)) is None:
            continue
        same = [letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if form(choice) == wanted]
        if len(same) == 1:
            return same[0]
    return None


def _right_side(text: str) -> str:
    """The `2 pi r` of `C = 2 pi r`, without spaces."""
    return "".join(re.sub(r"^\w ?=", "", wording(text)).split())
