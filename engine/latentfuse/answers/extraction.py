"""Finds the final answer in a response. Only patterns that take linear time run here, in the caller's process."""

from __future__ import annotations

import re
from collections.abc import Sequence
from string import ascii_uppercase

from latentfuse.answers.numerals import COMMAND, CURRENCY, DIGITS, POWER, SCALES, number, tidy, unstyled, wording

_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
_BETWEEN_BOXES = re.compile(r"(?:[\s$,]|\\[()]|\\quad|\\text|[{}]|and|or|[a-z] ?=){0,24}")
_MARKER = re.compile(
    r"\b(?:answer(?: to th(?:e|is) (?:question|problem))?|(?:correct|right|best) (?:option|choice))[*\" ]{0,3}"
    r"(?:(?:is|would be)\b:?|:)|<answer>|^#### (?=[-$]*\d\S*$)",
    re.IGNORECASE | re.MULTILINE,
)
# A closing dollar sign follows no space and precedes no digit: "$5 and $10" is money.
_DOLLARS = r"(?<!\\)\$(?! )([^$\n]{1,400})(?<![ \\])\$(?!\d)"
_MATH = r"\$\$([^$]{1,400})\$\$|\\\[((?s:.){1,400}?)\\\]|\\\((.{1,400}?)\\\)|" + _DOLLARS
_ROOT = r"\\sqrt\{\d+\}"
_DECIMAL = rf"(?<![\w.^])(?<!\^[-{{])(?<!\^\{{-)(?<!\d:)(?:{DIGITS})"  # not the 2 of s^{-2}, nor the 00 of 5:00
_FACTOR = rf" ?(?:{_ROOT}|π|\\pi\b)"
_SIZE = rf"\\d?frac\{{\d+\}}\{{\d+\}}|(?:{_DECIMAL}(?:{POWER}|\^\d+|\^\{{-?\d+\}}|{_FACTOR})?|{_ROOT})(?:/\d+)?"
_NUMERAL = rf"(?:(?<![\w)])-)?(?:{CURRENCY})?(?:{_SIZE})(?: ?\\?%| (?:{'|'.join(SCALES)}))?"
_VALUE = re.compile(rf"(?=[-.\d\\]|{CURRENCY})(?:{_MATH}|({_NUMERAL}))")  # the lookahead skips words quickly
_BOLD = re.compile(rf"\*\*({_NUMERAL})(?: [^\W\d]+){{0,3}}\.?\*\*")
_CLAIM = re.compile(r"^|\n|[.!?:]\**\s|(?P<result>=|\bequals\b)")  # where one starts
_WORKING = re.compile(r"1[.)] +[*A-Z].*\n\s*2[.)] |[$\d][^\n=]*=.*\n")
_COMMAND = re.compile(rf"{COMMAND}|sqrt|sin|cos|tan|log")
_PROSE = re.compile(r"[^\W\d]{3}|\b(?:an|as|at|be|by|he|if|in|is|it|no|of|on|so|to|we)\b", re.IGNORECASE)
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


def reply(response: str) -> str | None:
    """What follows the model's thought, or None while the thought is open."""
    text = response.rpartition("</think>")[2]
    return None if "<think>" in text else text.strip()


def final_answer(
    response: str, choices: Sequence[str] = (), *, cut_off: bool = False, question: str = ""
) -> str | None:
    """The last box, else the last stated answer, else the closing value; with `choices`, an option's letter.

    The closing value of a response that was `cut_off` is a step on the way, so it does not count.
    """
    text = reply(response)
    if not text:
        return None
    if choices:
        return _chosen(text, choices, cut_off)
    if box := boxed(text):
        return box
    text = tidy(text)
    for sentence, closing in _statements(text):
        if answer := _stated(sentence, closing and not cut_off, question):
            return answer
    if cut_off:
        return None
    word = text.strip("*.")
    return _formula(text) or _closing_value(text, question) or (word if word.isalpha() else None)


def boxed(text: str) -> str | None:
    """The last box that holds something. Boxes in a row, as in `x=[1] or x=[2]`, are one list."""
    opened: list[re.Match[str]] = []
    parts: list[str] = []
    end = 0
    for brace in _BRACE.finditer(text):
        if brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())["box"]:
            content = text[start.end() : brace.start()].strip()
            if not content or start.start() < end:
                continue
            if not _BETWEEN_BOXES.fullmatch(text, end, start.start()):
                parts = []
            if content not in parts:
                parts.append(content)
            end = brace.end()
    return ", ".join(parts) or None


def _statements(text: str) -> list[tuple[str, bool]]:
    """The sentence after each "the answer is", last first, and whether the response ends with it."""
    found = []
    for marker in _MARKER.finditer(text):
        rest = text[marker.end() : marker.end() + 500].partition("</answer>")[0].lstrip(" *:\n")
        if marker.start() < 5 and marker[0].endswith(":") and _WORKING.match(rest):
            continue  # "Answer:" as the heading of the whole solution
        display = re.match(_MATH, rest)
        sentence, *more = (
            [display[0], ""] if display and "\n" in display[0] else re.split(r"\n|\.\**\s", rest, maxsplit=1)
        )
        found.append((sentence.strip(" *.\r"), not more))
    return found[::-1]


def _stated(sentence: str, closing: bool, question: str) -> str | None:
    if formula := _formula(sentence):
        return formula
    if first := _VALUE.match(sentence):
        result = None if not first[5] or "=" not in sentence else _VALUE.search(sentence.rpartition("=")[2])
        return _value(result or first)
    return (_closing_value(sentence, question) or sentence) if closing else None


def _formula(text: str) -> str | None:
    """The text, if it is one line of mathematics and no prose."""
    text = text.strip(" *").removesuffix(".")
    if whole := re.fullmatch(_MATH, text):
        return _value(whole)
    if "\n" in text or len(text) > 400 or _PROSE.search(_COMMAND.sub(" ", text)) or not re.search(r"\w", text):
        return None
    return _result(text)


def _value(match: re.Match[str]) -> str:
    return _result(next(group for group in match.groups() if group))


def _result(formula: str) -> str:
    """The 7 of `3 + 4 = 7`. An equation in unknowns stays whole."""
    left, _, right = formula.rpartition("=")
    return (formula if re.search(r"[a-zA-Z<>]", _COMMAND.sub("", left)) else right).strip()


def _closing_value(text: str, question: str) -> str | None:
    """The last line's only value in bold, or else the last claim's last value that the question does not give.

    In "She earns $42 in 6 hours", the 6 only repeats the question.
    """
    text = text[-2000:]
    if len(bold := _BOLD.findall(text.rpartition("\n")[2])) == 1:
        return bold[0]
    found = [match for match in _VALUE.finditer(text) if re.search(r"\d|\\pi|\\infty", _value(match))]
    if not found:
        return None
    given = {number(digits) for digits in re.findall(DIGITS, tidy(question))}
    *_, claim = _CLAIM.finditer(text, 0, found[-1].start())
    values = [_value(match) for match in found if match.end() > claim.end()]
    new = [value for value in values if number(value) not in given]
    return new[-1] if new else values[0 if claim["result"] else -1]


def _chosen(text: str, choices: Sequence[str], cut_off: bool) -> str | None:
    if box := boxed(text):
        if letter := _option(box, choices):
            return letter
        text, cut_off = text[text.rfind(box) :], True  # it holds a value, so only an option stated after it counts
    for sentence, _ in _statements(text):
        if letter := _option(sentence, choices):
            return letter
    if cut_off:
        return None
    letters = set(ascii_uppercase[: len(choices)])
    last_sentence = re.split(r"\n|\.\s", text)[-1]
    # A response that goes through the options has chosen none, unless it ends on one.
    ending = [] if _REJECTION.search(last_sentence) else _MENTION.findall(last_sentence.lstrip("-*( "))
    for found in (_MENTION.findall(text) + _LISTED.findall(text), ending, _APPROVED.findall(text)):
        if len(named := {"".join(groups) for groups in found} & letters) == 1:
            return named.pop()
    return _option(text, choices) if len(text) <= 3 else _by_text(text, choices)


def _option(answer: str, choices: Sequence[str]) -> str | None:
    """The option that an answer names, by its letter or by its text."""
    plain = unstyled(answer)
    match = _LETTER.match(plain)
    letter = (match[1] or match[2]).upper() if match else None
    if not match or letter not in list(ascii_uppercase[: len(choices)]):
        return _by_text(answer, choices)
    if not re.search(r"\w", plain[match.end() :]):
        return letter
    # "B cells" may be option A's text.
    return _by_text(answer, choices) or (None if _SECOND_LETTER.match(plain, match.end()) else letter)


def _by_text(answer: str, choices: Sequence[str]) -> str | None:
    for form in (wording, number):
        wanted = form(answer)
        same = [letter for letter, choice in zip(ascii_uppercase, choices, strict=False) if form(choice) == wanted]
        if wanted is not None and len(same) == 1:
            return same[0]
    return None
