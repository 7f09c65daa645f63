"""Reads one cell: its text, a list or an object printed in it, a value nested in it, or a chat."""

from __future__ import annotations

import ast
import json
import math
import re
import unicodedata
from contextlib import suppress
from decimal import Decimal
from typing import Any

from latentfuse.evaluation.data.tables import TWICE, cells
from latentfuse.evaluation.settings import InputError
from latentfuse.question import ROLES, Turn

MOST_CHARACTERS = 8_000_000  # in a question: about twice what a context of a million tokens holds

# Typed with one backslash in a JSON or Python string, \frac is a form feed and "rac". These patterns hold what is left
# of LaTeX's commands after each such control character.
_ESCAPES = {"\a": r"\a", "\b": r"\b", "\f": r"\f", "\n": r"\n", "\r": r"\r", "\t": r"\t", "\v": r"\v"}
_CONTROL = re.compile(r"[\a\b\f\n\r\t\v][a-zA-Z]")
_SURELY_LATEX = re.compile(
    r"[\a\b](?=[a-zA-Z])|\v(?=ec|ar[a-z]|dots|ert|ee|dash)"
    r"|(?:\f(?=(?:rac|orall|lat|box|rown)(?![a-z]))"
    r"|\r(?=(?:ight(?:arrow|leftharpoons)?|ho|angle|floor|ceil|[vV]ert|brace|m)(?![a-z]))"
    r"|\t(?=(?:imes|heta|frac|binom|riangle|herefore|extstyle)(?![a-z])|(?:ext[a-z]*|ilde) ?\{)"
    r"|\n(?=(?:abla|otin|leq|geq|mid|exists|subseteq|eq(?!\d*\s*[=:.]))(?![a-zA-Z_])))"
)
# These are also what a real tab or line break may precede, so they count only in mid-sentence or in inline mathematics.
_SHORT_AFTER_TAB = re.compile(r"(?<![^ $({=+*/^-])(?<!  )\t(?=(?:anh?|au|op?)(?![a-zA-Z]))")
_SHORT_IN_MATH = re.compile(r"\t(?=(?:anh?|au|op?)(?![a-zA-Z]))|\n(?=(?:u|eg?|ot|i)(?![a-zA-Z]))")
_INLINE_MATH = re.compile(r"\$\$[^$]*\$\$|\$[^$]{1,200}(?<!\s)\$(?!\d)|\\\((?s:.){1,200}?\\\)")
_BACKSLASH = re.compile(r"(\\(?:[\\'\"abfnrtv\n0-7]|x[\da-fA-F]{2}|u[\da-fA-F]{4}|U[\da-fA-F]{8}))|\\")


def require_short(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text is over the limit of {MOST_CHARACTERS:,} characters; shorten or remove it")


def is_filled(value: Any) -> bool:
    if isinstance(value, str):
        return bool(value.strip())
    return value is not None and value != [] and not (isinstance(value, float) and math.isnan(value))


def as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def text_of(value: Any, column: str | None) -> str:
    """A cell as text, empty where it is missing."""
    if not isinstance(value, str):
        if value is TWICE:
            raise InputError(f"two columns are named {column}; rename one")
        if not is_filled(value):
            return ""
        if not isinstance(value, int | float | Decimal):
            part = f", or a part of it such as {column}.{next(iter(value))}" if value and type(value) is dict else ""
            raise InputError(f"{column} is {value!r:.60}, not text or a number; name another column{part}")
        return str(value)
    require_short(value)
    text = (_with_backslashes(value) if _CONTROL.search(value) else str(value)).strip()
    if text.isascii():
        return text
    if re.search("[\ud800-\udfff]", text):
        raise InputError(f"{column} holds half of a Unicode surrogate pair; mend or remove that \\u escape")
    return unicodedata.normalize("NFC", text)


def _with_backslashes(text: str) -> str:
    """The LaTeX that was meant, where a command's backslash and first letter were read as an escape."""

    has_backslashes = "\\" in text

    def restored(control: re.Match[str]) -> str:
        return _ESCAPES[control[0]]

    def in_math(span: re.Match[str]) -> str:
        mended = _SHORT_IN_MATH.sub(restored, span[0])
        wrapped = has_backslashes and re.search(r"[^ $(]\n", span[0])  # by a writer who does double backslashes
        return span[0] if span[0].startswith("$$") or wrapped or "\n" in mended else mended

    return _INLINE_MATH.sub(in_math, _SHORT_AFTER_TAB.sub(restored, _SURELY_LATEX.sub(restored, text)))


def unpacked(value: Any) -> Any:
    """The list or object that a CSV writer printed in a cell, as JSON or as Python. Any other value is unchanged."""
    if not isinstance(value, str):
        return value
    require_short(value)
    with suppress(ValueError, RecursionError):
        return json.loads(value, strict=False)
    source = _BACKSLASH.sub(lambda escape: escape[1] or r"\\", value.strip())
    if "dtype=object)" in source:  # as pandas prints the lists of a Parquet file
        source = re.sub(r"\barray\((?=\[)|(?<=\]),\s+dtype=object\)", "", source)
    with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        return ast.literal_eval(source)
    return value


def fields(value: dict[Any, Any]) -> dict[str, Any]:
    """A nested object, with its keys spelled as columns' names are."""
    return cells((str(key), item) for key, item in value.items())


def nested(value: Any, path: list[str]) -> Any:
    """What a path of keys and list positions leads to, or None."""
    for step in path:
        if isinstance(value, str) and value.startswith(("[", "{")):
            value = unpacked(value)
        if isinstance(value, dict):
            value = value[step] if step in value else fields(value).get(step)
        elif isinstance(value, list) and step.isdecimal() and int(step) < len(value):
            value = value[int(step)]
        else:
            return None
    return value


def chat_turns(value: Any, column: str) -> list[Turn] | None:
    """A cell's turns, or None if it is not a chat."""
    turns = unpacked(value) if isinstance(value, str) and re.match(r"\[\s*\{", value) else value
    if not isinstance(turns, list) or not all(isinstance(turn, dict) and "content" in turn for turn in turns):
        return None

    def said(turn: dict[str, Any]) -> str:
        parts = ((it.get("text") or it) if isinstance(it, dict) else it for it in as_list(turn["content"]))
        return "\n\n".join(filter(None, (text_of(part, column) for part in parts)))

    return [(str(turn.get("role")).strip().lower(), said(turn)) for turn in turns]


def question_in(value: Any, column: str) -> tuple[str, tuple[Turn, ...]]:
    """A cell's question, and the turns before it. A chat's closing reply is left out.

    In a chat of one round, all that the system and the user say is the question.
    """
    if (turns := chat_turns(value, column)) is None:
        return text_of(value, column), ()
    if turns and turns[-1][0] == "assistant":
        turns.pop()
    roles = [role for role, _ in turns]
    if "assistant" not in roles:
        return "\n\n".join(text for _, text in turns if text), ()
    if unknown := [role for role in roles if role not in ROLES]:
        raise InputError(f"{column} has a turn with the role {unknown[0]!r:.40}; use {', '.join(ROLES)}")
    if roles[-1] != "user":
        raise InputError(f"{column} asks nothing after its last reply; end it with the user's turn")
    require_short("".join(text for _, text in turns))
    return turns[-1][1], tuple(turns[:-1])
