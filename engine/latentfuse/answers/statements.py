"""Finds an answer that has no box: after "the answer is", or at the close of the text. It takes linear time."""

from __future__ import annotations

import re

from latentfuse.answers.numerals import COMMAND, CURRENCY, DIGITS, FRACTION, POWER, SCALES, has_factors, number, tidy
from latentfuse.answers.phrases import CHANGE, counted
from latentfuse.answers.shapes import brackets

_MARKER = re.compile(
    r"\b(?:answer(?: to th(?:e|is) (?:question|problem))?|(?:correct|right|best) (?:option|choice))[*\" ]{0,3}"
    r"(?:(?:is|would be)\b:?|:)|<answer>|^#### (?=[-$]*\d\S*(?: \d+/\d+)?$)",
    re.IGNORECASE | re.MULTILINE,
)
# A closing dollar sign follows no space and precedes no digit: "$5 and $10" is money.
_DOLLARS = r"(?<!\\)\$(?! )([^$\n]{1,400})(?<![ \\])\$(?!\d)"
_MATH = r"\$\$([^$]{1,400})\$\$|\\\[((?s:.){1,400}?)\\\]|\\\((.{1,400}?)\\\)|" + _DOLLARS
_ROOT = r"\\sqrt\{\d+\}"
_DECIMAL = rf"(?<![\w.^])(?<!\^[-{{])(?<!\^\{{-)(?<!\d:)(?:{DIGITS})"  # not the 2 of s^{-2}, nor the 00 of 5:00
_FACTOR = rf" ?(?:{_ROOT}|π|\\pi\b)"
_MIXED = rf"(?<![\w.^/])\d{{1,9}}(?: | ?(?=\\))(?:{FRACTION})"
_LATEX_FRACTION = rf"(?=\\)(?:{FRACTION})|\\d?frac\{{\d+\}}\{{\d+\}}"
_SIZE = rf"{_MIXED}|{_LATEX_FRACTION}|(?:{_DECIMAL}(?:{POWER}|\^\d+|\^\{{-?\d+\}}|{_FACTOR})?|{_ROOT})(?:/\d+)?"
_NUMERAL = (
    rf"(?:(?<![\w)])-)?(?:{CURRENCY})?(?:{_SIZE})(?:{CHANGE}){{0,2}}(?: ?\\?%| percent\b| (?:{'|'.join(SCALES)})\b)?"
)
_ENTRY = r"-?(?:\d[\d./]{0,8}|[a-z])"
_TUPLE = rf"(?<![\w\\])[(\[](?!\d{{1,3}},\d{{3}}\b){_ENTRY}(?:, ?{_ENTRY}){{1,5}}[)\]]"
# The lookahead skips words quickly.
_VALUE = re.compile(rf"(?=[-.\d\\(\[]|{CURRENCY})(?:{_MATH}|({_NUMERAL}|{_TUPLE}))")
_BOLD = re.compile(rf"\*\*({_NUMERAL})(?: [^\W\d]+){{0,3}}\.?\*\*")
_CLAIM = re.compile(r"^|\n|[.!?:]\**\s|(?P<result>=|\bequals\b)")  # where one starts
_WORKING = re.compile(r"1[.)] +[*A-Z].*\n\s*2[.)] |[$\d][^\n=]*=.*\n")
_COMMAND = re.compile(rf"{COMMAND}|(?:sqrt|sin|cos|tan|log)(?![a-z]{{2}})")
_PROSE = re.compile(r"[^\W\d]{3}|\b(?:an|as|at|be|by|he|if|in|is|it|no|of|on|so|to|we)\b", re.IGNORECASE)
# What may follow a stated formula: its range, or its reason.
_QUALIFIER = re.compile(
    r"[ ,;(]\(?(?:(?:for|where|with|when|whenever|if|as|since|because|which|such|given|provided|in terms|by)\b"
    r"|(?:and )?[a-z] (?:is|being|any?|\\in|∈) )"
)
_ALGEBRA = re.compile(r" ?[-+*^] ?[\w(\\]|[(^!]|/\(|[a-z]{1,2} ?[-+]")  # after a number: no unit starts so
_JOINER = re.compile(r",? (?:and|or) |[,;] ")
_OPENS_FORMULA = re.compile(r"\\?[({\[].*,.*[)}\]]$|\\(?:d?frac|sqrt)|[a-z](?:\(| ?[-+^<>] ?[\w(])")
_SPLIT_NUMBER = re.compile(
    rf"(?:\$|\*\*|\\\()(\d{{1,9}})(?:\$|\*\*|\\\))(?={CHANGE})|(?<=\d) ?(?:\$|\\\()(?P<part>{FRACTION})(?:\$|\\\))"
)


def rejoined(text: str) -> str:
    """The text without markup inside an amount, as in "**3** and a half"."""
    return _SPLIT_NUMBER.sub(lambda split: split[1] or f" {split['part']}", text)


def statements(text: str) -> list[tuple[str, bool]]:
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
        found.append((re.sub(r"^[ *.]+(?<!\.(?=\d))", "", sentence).rstrip(" *.\r"), not more))
    return found[::-1]


def stated(sentence: str, closing: bool, question: str) -> str | None:
    """The answer in one of `statements`. Prose counts only if it is `closing`."""
    if brackets(sentence):
        return _value(whole) if (whole := re.fullmatch(_MATH, sentence)) else sentence
    if formula := formula_in(sentence) or _before_prose(sentence):
        return formula
    if first := _VALUE.match(sentence):
        values = [_VALUE.fullmatch(part) for part in _JOINER.split(sentence)]
        if all(values) and not _VALUE.fullmatch(sentence):
            return ", ".join(_value(value) for value in values if value)
        result = None if not first[5] or "=" not in sentence else _VALUE.search(sentence.rpartition("=")[2])
        return _value(result or first)
    return (closing_value(sentence, question) or sentence) if closing else None


def _before_prose(sentence: str) -> str | None:
    """The `2n + 1` of "2n + 1, where n is an integer" and of "2n + 1 moves"."""
    prose = _PROSE.search(_COMMAND.sub(lambda command: " " * len(command[0]), sentence))
    if prose is None:
        return None
    qualifier = _QUALIFIER.search(sentence)
    end = min(prose.start(), qualifier.start() if qualifier else len(sentence))
    qualified = end < prose.start()
    lead, tail = sentence[:end].strip(" ,;*"), sentence[end:]
    if qualified and brackets(lead):
        return lead
    if re.match(r"[aAI] [\w$]", lead) or re.search(r"[-+/=(\\]$| a$", lead) or not (formula := formula_in(lead)):
        return None
    if re.match(r" for [^=]*\+.*=", tail) or (not qualified and "=" in tail and not re.fullmatch(_TUPLE, lead)):
        return None  # a sum in words, whose result comes last
    right = formula.rpartition("=")[2].strip()
    if not (first := _VALUE.match(right)) or re.match(_TUPLE, right):
        return formula if qualified or _OPENS_FORMULA.match(right) else None
    rest = right[first.end() :]
    if _ALGEBRA.match(rest) or (qualified and (_JOINER.match(rest) or (rest[:1].islower() and has_factors(rest[:2])))):
        return formula
    return _value(first) if qualified else None


def formula_in(text: str) -> str | None:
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


def closing_value(text: str, question: str) -> str | None:
    """The last line's only value in bold, or else the last claim's last value that the question does not give.

    In "She earns $42 in 6 hours", the 6 only repeats the question.
    """
    text = text[-2000:]
    if len(bold := list(_BOLD.finditer(text.rpartition("\n")[2]))) == 1:
        return bold[0][1]
    found = [match for match in _VALUE.finditer(text) if re.search(r"\d|\\pi|\\infty", _value(match))]
    if not found:
        return None
    given = {number(digits) for digits in re.findall(DIGITS, tidy(question))}
    *_, claim = _CLAIM.finditer(text, 0, found[-1].start())
    values = [counted(_value(match), question) for match in found if match.end() > claim.end()]
    new = [value for value in values if number(value) not in given]
    return new[-1] if new else values[0 if claim["result"] else -1]
