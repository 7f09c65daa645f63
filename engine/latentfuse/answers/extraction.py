"""Finds the final answer in a response. Only patterns that take linear time run here, in the caller's process."""

from __future__ import annotations

import re
from collections.abc import Sequence

from latentfuse.answers.boxes import CORRECTION, Box, boxed, final_parts, find_boxes
from latentfuse.answers.numerals import tidy
from latentfuse.answers.options import chosen
from latentfuse.answers.phrases import counted, in_figures, without_notes
from latentfuse.answers.shapes import brackets, items, verdict
from latentfuse.answers.statements import closing_value, formula_in, rejoined, stated, statements
from latentfuse.replies import after_thought, turn_after_answer

__all__ = ["boxed", "final_answer", "reply"]

_INTERJECTION = r"\b(?:wait|no|actually|oops|sorry|hmm+|correction|on second thoughts?)[\s,.:!*\u2014-]{1,6}"
_IS_WRONG = (
    r"(?:I think )?(?:that|this|)(?: answer)? ?(?:['\u2019]s|is|was)"
    r"(?: wrong| incorrect| a mistake|(?: not|n't) (?:right|correct))(?! (?!because|since|as\b)\w)\b"
)
# "This is incorrect" may be said of another option, so it must follow the box itself or an interjection.
_WITHDRAWAL = re.compile(
    rf"(?:\A\W{{0,12}}(?:but )?|{_INTERJECTION}){_IS_WRONG}|\bscratch that\b"
    rf"|(?:[.!\n]\s?|{_INTERJECTION})I (?:made an? (?:mistake|error)|was wrong|miscalculated)\b"
    rf"|{_INTERJECTION}(?=the (?:\w+ )?answer (?:is|should be) (?:[-\d$\\(*]|(?:[b-z]|(?-i:A)|yes|no)\b))",
    re.IGNORECASE,
)
_CLOSED_QUESTION = re.compile(
    r"(?:^|[.?!,:\n] ?)(?:is|are|was|were|do|does|did|can|could|will|would|has|have|should) (?!you )"
    r"[^.?\n]{1,300}\?\s*\Z|\b(?:yes or no|true or false)\b",
    re.IGNORECASE,
)
# What leads up to a yes or no in the last sentence, as in "So, yes" and "the claim is true".
_CLOSING_VERDICT = re.compile(
    r"^(?!.*\b(?:if|whether|or)\b).*?(?:\b(?:so|therefore|thus|hence|actually)\b,?|\bis\b(?=\W*\w+\W*$))"
    r":? (?=\W{0,3}(?:yes|no|true|false)\b)",
    re.IGNORECASE,
)


def reply(response: str) -> str | None:
    """What follows the model's thought, up to a turn that it invents after its answer. None while it thinks."""
    text = after_thought(response)
    return text and text[: turn_after_answer(text)].strip()


def final_answer(
    response: str, choices: Sequence[str] = (), *, cut_off: bool = False, question: str = "", like: str | None = None
) -> str | None:
    """The last box, else the last stated answer, else the closing value; with `choices`, an option's letter.

    The closing value of a response that was `cut_off` is a step on the way, so it does not count. `like` is an answer
    of the expected shape. It says only whether to look for a yes or no, and for how many parts.
    """

    def read(text: str, boxes: list[Box]) -> str | None:
        if boxes and (withdrawal := _WITHDRAWAL.search(after := text[boxes[-1].end :])):
            text, boxes = after[withdrawal.end() :], []
        if choices:
            return chosen(text, boxes, choices, cut_off)
        if boxes:
            parts = final_parts(text, boxes, _parts_in(like) if like and len(boxes) > 1 else None)
            return ", ".join(counted(part, question) for part in parts)
        closed = bool(verdict(like)) if like else bool(_CLOSED_QUESTION.search(question[-400:])) or None
        answer = _unboxed(rejoined(tidy(text)), cut_off, question, closed)
        return answer and counted(answer, question)

    if not (text := reply(response)):
        return None
    boxes, unclosed = find_boxes(text)
    if unclosed is None:
        return read(text, boxes)
    # An unclosed box replaces the answer before it, unless it was on its way to repeating that answer.
    begun = _skeleton(unclosed.content.strip().partition("\n")[0])
    doubted = not begun and boxes and CORRECTION.search(text[boxes[-1].end : unclosed.start][-80:])
    if not doubted and (earlier := read(text[: unclosed.start], boxes)):
        forms = [earlier, *earlier.split(", "), *(box.content for box in boxes[-1:])]
        if any(_skeleton(form).startswith(begun) for form in forms):
            return earlier
    return read(unclosed.content.strip(), [])


def _skeleton(text: str) -> str:
    """What is left of an answer, or of its start, without markup."""
    return re.sub(r"\\(?:text\w*|math\w*|left|right|[dt](?=frac)|[a-z]*$)|[\\\s{}()$*\]]", "", text).removesuffix(".")


def _parts_in(like: str) -> int:
    return 1 if verdict(like) else len(items(in_figures(without_notes(like)) or like))


def _unboxed(text: str, cut_off: bool, question: str, closed: bool | None) -> str | None:
    """`closed` says whether a yes or no is expected, if that is known. It then outranks the numbers in its reasons."""
    for sentence, closing in statements(text):
        if closed is not False and (said := verdict(sentence)):
            return said
        if answer := stated(sentence, closing and not cut_off, question):
            return answer
    if cut_off:
        return None
    if brackets(text):
        return text
    last = re.split(r"\n|\.\s", text[-400:])[-1]
    said = verdict(_CLOSING_VERDICT.sub("", last, count=1)) or verdict(text)
    if closed and said:
        return said
    word = text.strip("*.")
    return formula_in(text) or closing_value(text, question) or (word if word.isalpha() else said)
