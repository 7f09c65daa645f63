"""Answers that are no single number or formula: a yes or no, a list, a row of brackets, a formula with a condition."""

from __future__ import annotations

import re

from latentfuse.answers.numerals import tidy, unstyled

_YES_OR_NO = r"(?:yes|true|no|false)\b"
# "No solution", "No. 5" and "Yes, no, yes" are other answers.
_VERDICT = re.compile(
    rf"[\s*\"'$`(]*(?!no\. ?\d+\W*$)({_YES_OR_NO})(?![\W]{{0,5}}(?:(?:and|or)\W+)?{_YES_OR_NO}(?! \w))"
    r"[*\"'$`)]*(?:\s*$|[.,;:!\n]| ?[(\u2013\u2014]| - | (?:because|since|as|it|they)\b)",
    re.IGNORECASE,
)
_SEPARATOR = re.compile(r";|(?<!\d),|,(?!\d{3}(?!\d))|\b(?:and|or)\b")
_LABEL = re.compile(r"^[^\W\d][\w ]{0,30}[=:]")
_BRACKET_NAMES = {
    "langle": "<",
    "rangle": ">",
    "lt": "<",
    "gt": ">",
    "lbrace": "{",
    "rbrace": "}",
    "lbrack": "[",
    "rbrack": "]",
}
_CONDITION = re.compile(
    r"(?:\bfor (?:all|every|any|each|some|integers?|real)\b|\\forall|\b(?:where|with) \$?[a-z]\$? (?:is|an|any|\\in)\b"
    r"|(?:,|\\quad|\bfor|\() ?[a-z] ?(?:\\in\b|∈))(?!.*\b(?:for|if|otherwise|odd|even|except)\b)"
)


def verdict(text: str) -> str | None:
    """The yes, no, true or false that a text opens with, before any reasons."""
    match = _VERDICT.match(unstyled(unstyled(text[:200])))
    return match[1] if match else None


def truth(text: str) -> bool | None:
    word = verdict(text)
    return word.lower() in ("yes", "true") if word else None


def items(text: str) -> list[str]:
    """The parts of a list such as `w = 2 cm and h = 5 cm`, without their names."""
    text = unstyled(tidy(text))
    if text.startswith(("(", "[", r"\left")):  # (200,500) is a pair
        text = text.replace(",", ";")
    parts = (part.strip() for part in _SEPARATOR.split(text))
    return [_LABEL.sub("", part).strip() for part in parts if part]


def brackets(text: str) -> str | None:
    """The brackets of an answer that holds nothing else, as in a Dyck language, without spaces or markup."""
    text = re.sub(r"\\text(?:tt)?\{(.{1,200})\}", r"\1", text)
    text = re.sub(r"\\([a-z]+)", lambda command: _BRACKET_NAMES.get(command[1], command[0]), text)
    text = re.sub(r"\\(?:left|right|quad|[,;])|[\s\\$`\"'*.]", "", text)
    return text if re.fullmatch(r"[][(){}<>]+", text) else None


def unconditional(text: str) -> str:
    """The `(t, 2)` of `(t, 2) for every integer t`."""
    plain = " ".join(unstyled(tidy(text)).split())
    match = _CONDITION.search(plain)
    return plain[: match.start()].replace(r"\quad", " ").rstrip(" ,(") if match and match.start() else text
