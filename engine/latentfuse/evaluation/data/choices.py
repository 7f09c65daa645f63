"""Reads a question's options, and takes off the file's own labels, since the prompt gives each option a letter."""

from __future__ import annotations

import re
from itertools import islice
from string import ascii_uppercase
from typing import Any

from latentfuse.evaluation.data.entries import Entry
from latentfuse.evaluation.data.values import fields, is_filled, text_of, unpacked
from latentfuse.evaluation.settings import InputError

# `A)`, `a )`, `(A)`, `[A]`, `A.`, `A:` or `1)`, but not the start of `A.D. 70`, `1.5` or `A:B`.
LABEL = re.compile(
    r"(?P<open>[(\[\uff08]?) ?(?P<name>[A-Za-z]|\d\d?)"
    r"(?P<close> ?[)\]\uff09\uff0e\uff1a\u3001]| ?:(?=\s)|\.(?=\s)|(?<!\d)\.(?![A-Za-z]\.))\s*"
)
_REFERENCE = re.compile(r"$|only\b|alone\b|(?:and|or|[,&])\s*\(?\w\)")  # `(a) only` is about the question's own list
_TEXT_KEYS, _LABEL_KEYS = ("text", "content", "value", "option", "choice"), ("label", "key", "letter", "id")


def listed_options(cell: Any, column: str) -> tuple[list[Any], list[Any]]:
    """The options in one cell, and their labels if it gives them apart."""
    if not is_filled(cell):
        return [], []
    values, labels = unpacked(cell), []
    if isinstance(values, str):
        values = _split_at_labels(values.strip())
    elif isinstance(values, dict):
        parts = fields(values)
        if all(re.fullmatch(r"\(?(\w|\d\d)[).]?", key) for key in parts):  # {"A": "red", "B": "blue"}
            labels = sorted(parts, key=lambda key: (len(key), key))
            values = [parts[key] for key in labels]
        else:  # {"text": ["red", "blue"], "label": ["A", "B"]}
            values, labels = _first(parts, _TEXT_KEYS), _first(parts, _LABEL_KEYS) or []
    elif isinstance(values, list) and values and all(isinstance(value, dict) for value in values):
        items = [fields(value) for value in values]  # [{"text": "red", "label": "A"}, ...]
        if all(item.keys() & _TEXT_KEYS for item in items):
            values, labels = ([_first(item, keys) for item in items] for keys in (_TEXT_KEYS, _LABEL_KEYS))
    if not isinstance(values, list | tuple) or len(values) == 1:
        raise InputError(f'{column} is {cell!r:.60}, not a list of options such as ["red", "blue"] or A) red B) blue')
    # Labels that repeat, such as 0, 1, 0, 0, are no names.
    return list(values), labels if isinstance(labels, list) and len(set(map(str, labels))) == len(values) else []


def _first(parts: dict[str, Any], keys: tuple[str, ...]) -> Any:
    return next((parts[key] for key in keys if key in parts), None)


def option_texts(values: list[Any]) -> tuple[str, ...]:
    options = [text_of(value, "an option") for value in values]
    while options and not options[-1]:
        options.pop()
    if "" in options:
        raise InputError(f"option {options.index('') + 1} is empty; write it out")
    if len(options) > len(ascii_uppercase):
        raise InputError(f"{len(options)} options are more than there are letters")
    return tuple(options)


def _split_at_labels(text: str) -> list[str]:
    """`A) 4 B) 5` as `A) 4` and `B) 5`. The separator that gives the most options wins, or else the plainest."""
    first = LABEL.match(text)
    if not first or first["name"] not in ("A", "a", "1"):
        return [text]
    name, best = first["name"], [text]
    names = [str(1 + step) if name == "1" else chr(ord(name) + step) for step in range(27)]
    close = re.escape(first["close"].strip()) + (r"(?!\d)" if name + first["close"] == "1." else "")
    for separator in (r"\n[ \t]*", r"[,;|]\s*", r"\s"):
        marks = list(re.finditer(rf"{separator}({re.escape(first['open'])} ?(\w\d?) ?{close})", text))
        # A label with a bracket may be mistyped as the one before it, or as the one after.
        steps = (1,) if ")" not in close else (1, 2) if separator == r"\s" else (1, 0, 2)
        options, start, last = [], 0, 0
        while last < 25 and (found := _next_mark(text, start, marks, [names[last + step] for step in steps])):
            options.append(text[start : found.start()].strip().rstrip(",;|"))
            start, last = found.start(1), max(last + 1, names.index(found[2]))
        best = max(best, [*options, text[start:]], key=len)
    return best


def _next_mark(text: str, start: int, marks: list[re.Match[str]], names: list[str]) -> re.Match[str] | None:
    """The label after the one at `start`. The `B)` of `P(A or B)` counts only if there is no other."""
    label = LABEL.match(text, start)
    start = label.end("close") if label else start + 1
    for name in names:
        if found := list(islice((mark for mark in marks if mark[2] == name and mark.start() >= start), 10)):
            outside = (it for it in found if text.count("(", start, it.start()) <= text.count(")", start, it.start()))
            return next(outside, found[0])
    return None


def drop_labels(entries: list[Entry]) -> None:
    """Takes the labels off options that all start with one."""
    labelled = [(entry, marks) for entry in entries if entry.choices and (marks := _labels(entry.choices))]
    usual = bool(labelled) and 2 * len(labelled) >= sum(bool(entry.choices) for entry in entries)
    for entry, marks in labelled:
        # `A. thaliana` and `B. subtilis` look labelled too, so such forms must be the file's habit.
        if usual or (marks[0]["close"] != "." and marks[0]["name"].isalpha()):
            names = tuple(mark["name"].upper() for mark in marks)
            entry.labels = entry.labels or (names if len(set(names)) == len(names) else ())
            entry.choices = tuple(map(_after, marks))


def _after(mark: re.Match[str]) -> str:
    """An option without its label, which AQuA sometimes has twice: `A)A)4`."""
    again = LABEL.match(mark.string, mark.end())
    twice = again and again["name"] == mark["name"] and ")" in again["close"]
    return mark.string[again.end() if again and twice and not _is_reference(again) else mark.end() :]


def _is_reference(mark: re.Match[str]) -> bool:
    return bool(_REFERENCE.match(mark.string, mark.end()))


def _labels(choices: tuple[str, ...]) -> list[re.Match[str]]:
    """Each option's label, if all have one, and they count up from A or from 1 with at most one slip."""
    marks = []
    for choice in choices:
        if not (mark := LABEL.match(choice)):
            return []
        marks.append(mark)
    ranks = {int(name) if (name := mark["name"].upper()).isdecimal() else ord(name) - ord("@") for mark in marks}
    slips = int(")" in marks[0]["close"])
    counts_up = min(ranks) == 1 < len(ranks) and len(marks) - slips <= len(ranks) and max(ranks) <= len(marks) + slips
    return marks if counts_up and not all(map(_is_reference, marks)) else []


def inline_options(text: str) -> tuple[str, tuple[str, ...]]:
    """JAMA: options at the end of the question, as `A: ...`, `A. ...` or `(A) ...`. No words are lost."""
    for before, fewest in ((r"(?<=\n)[ \t]*", 2), (r"(?<=[\s,;])", 3)):
        for style in (r"\({}\)", r"{}\)", "{}:", r"{}\."):
            starts = list(re.finditer(before + style.format("A") + r"\s", text))
            for start in reversed(starts[-20:]):
                marks = [start]
                for letter in ascii_uppercase[1:]:
                    if not (mark := re.compile(before + style.format(letter) + r"\s").search(text, marks[-1].end())):
                        break
                    marks.append(mark)
                if len(marks) >= fewest:
                    ends = [mark.start() for mark in marks[1:]] + [len(text)]
                    options = (text[mark.end() : end].strip() for mark, end in zip(marks, ends, strict=True))
                    return text[: start.start()].strip(), tuple(options)
    return text, ()
