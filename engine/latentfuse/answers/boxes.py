"""Finds the `\\boxed{}` answers in a text, and decides which of them belong together. All of it takes linear time."""

from __future__ import annotations

import re
from dataclasses import dataclass
from itertools import pairwise

from latentfuse.answers.shapes import items

_BRACE = re.compile(r"(?P<box>\\(?:boxed|fbox)\s*\{)|\\.|[{}]")
# A box that holds only brackets need not balance its braces.
_BRACKETS = re.compile(r"(\\text\{)?(?P<row>(?:[][(){}<> ]|\\[{}]){1,200})(?<!\{)\}(?(1)\})")
_IN_A_ROW = re.compile(r"(?:[\s$,]|\\[()]|\\quad|\\text|[{}]|and|or|[a-z] ?=){0,24}")
# The end of one box's line, then a short label such as "- **Height:**" or "(b)".
_LABELLED = re.compile(
    r"[^\n]{0,24}?(?:[\n,;]|\band\b|\\\\)\W{0,24}(?:[^\n.]{0,40}(?:[:=]|\bis\b)|\w[.)])(?:[^\w\n]|\n(?!\n)){0,16}"
)
CORRECTION = re.compile(
    r"\b(?:wait|actually|no(?!\.? of)|not|wrong|incorrect|mistake|correct(?:ion|ed| answer| value)|instead|rather"
    r"|sorry|oops|reflection|revised|attempt|try|guess|maybe|alternatively)\b|n't",
    re.IGNORECASE,
)
_CONCLUSION = re.compile(r"\b(?:step|final\w*|answer|result|total|so|thus|hence|therefore|check)\b", re.IGNORECASE)
_RANGE = re.compile(r"[<>±]|\\(?:pm|[lg]eq?|in|begin)\b")  # one of these stands for several values
_WHOLE_ANSWER = re.compile(r"final (?:answer|result)|\A\W*step \d+\W*\Z", re.IGNORECASE)


@dataclass(frozen=True)
class Box:
    content: str
    start: int
    end: int


def find_boxes(text: str) -> tuple[list[Box], Box | None]:
    """The boxes that hold something, and the box after them that is never closed, if there is one."""
    opened: list[re.Match[str]] = []
    found: list[Box] = []
    end = 0
    for brace in _BRACE.finditer(text):
        if brace.start() < end:
            continue
        row = brace["box"] and _BRACKETS.match(text, brace.end())
        if row and row["row"].strip() and not (opened and row["row"][0] == "}"):
            found.append(Box(row["row"].strip(), brace.start(), end := row.end()))
        elif brace["box"] or brace[0] == "{":
            opened.append(brace)
        elif brace[0] == "}" and opened and (start := opened.pop())["box"] and start.start() >= end:
            content = text[start.end() : brace.start()].strip()
            if content:
                found.append(Box(content, start.start(), end := brace.end()))
    last = next((brace for brace in reversed(opened) if brace["box"] and brace.start() >= end), None)
    return found, Box(text[last.end() :], last.start(), len(text)) if last else None


def last_row(text: str, boxes: list[Box]) -> list[str]:
    """What the last box holds, after what the boxes right before it hold, as in `x=[1] or x=[2]`."""
    first = len(boxes) - 1
    while first > 0 and _IN_A_ROW.fullmatch(text, boxes[first - 1].end, boxes[first].start):
        first -= 1
    return list(dict.fromkeys(box.content for box in boxes[first:]))


def final_parts(text: str, boxes: list[Box], wanted: int | None = None) -> list[str]:
    """The parts of the boxed answer. `wanted` is how many it should have, where that is known.

    Boxes under labels, such as a width and a height, are one answer. Other boxes join them only to make up the count.
    """
    row = last_row(text, boxes)
    if wanted == 1 or len(boxes) < 2 or _RANGE.search(boxes[-1].content):
        return row
    parts, size = [boxes[-1].content], len(items(boxes[-1].content))
    if (wanted and len(items(", ".join(row))) >= wanted) or (not wanted and size > 1):
        return row
    for later, box in pairwise(reversed(boxes)):
        gap = text[box.end : later.start]
        labelled = _IN_A_ROW.fullmatch(gap) or (_LABELLED.fullmatch(gap) and not _CONCLUSION.search(gap))
        if CORRECTION.search(gap) or _WHOLE_ANSWER.search(gap) or not (labelled or size < (wanted or 0)):
            break
        parts.append(box.content)
        size += len(items(box.content))
    return parts[::-1] if len(set(parts)) > len(row) or size == wanted else row


def boxed(text: str) -> str | None:
    """The last box that holds something. Boxes in a row are one list."""
    return ", ".join(last_row(text, find_boxes(text)[0])) or None
