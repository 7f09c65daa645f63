"""Turns the gold answer of each question with options into the letter of one of them."""

from __future__ import annotations

import re
from functools import cache
from string import ascii_uppercase

from latentfuse.answers.extraction import final_answer
from latentfuse.evaluation.data.choices import LABEL
from latentfuse.evaluation.data.columns import Columns
from latentfuse.evaluation.data.entries import Entry
from latentfuse.evaluation.data.tables import column_name
from latentfuse.evaluation.settings import InputError

LETTER = re.compile(r"[A-Za-z]|\([A-Za-z]\)")
SEVERAL_LETTERS = re.compile(
    r"[A-J]{2,10}|[\[('\"]*[A-Za-z](?:(?:[\s,;/&+|()'\"]|\band\b|\bor\b)+[A-Za-z]\b)+[\])'\".]*"
)
_INTEGER = re.compile(r"\d{1,9}(\.0)?")
_AROUND_LABEL = re.compile(r"^(?:option|choice|answer)[\s_:]*|[\s()\[\].*'\"]", re.IGNORECASE)
_WAY_OUT = "mend it, or pass --gold-format letter, index0, index1 or text"


def read_option_golds(entries: list[Entry], name: str, columns: Columns, chosen: str | None) -> None:
    """One reading of the golds must fit the file: `2` may be an index from 0, from 1, or an option's text."""
    entries = [entry for entry in entries if entry.choices and entry.gold]
    best, positions = _best_reading(entries, name, columns, chosen)
    rare = 2 * positions.count(None) < len(positions)
    for entry, position in zip(entries, positions, strict=True):
        if position is None and (position := _on_its_own(entry)) is not None and rare:
            entry.remark = f"the answer {entry.gold!r:.60} is read as option {ascii_uppercase[position]}"
        if position is not None:
            entry.gold = ascii_uppercase[position]
        elif SEVERAL_LETTERS.fullmatch(entry.gold):
            entry.leave_ungraded(f"{entry.gold!r:.60} names several options, but a response is graded on one")
        else:
            why = f"{entry.gold!r:.60} {_no_option(entry, best)}; {_WAY_OUT}"
            entry.leave_ungraded(why, damaged=" " not in entry.gold)


def _no_option(entry: Entry, reading: str) -> str:
    return f"is none of the {len(entry.choices)} options when read as {reading}"


def _best_reading(
    entries: list[Entry], name: str, columns: Columns, chosen: str | None
) -> tuple[str, list[int | None]]:
    """The reading that fits the most golds, and the option that each names under it. Stops if another fits as well."""

    @cache
    def positions(reading: str) -> list[int | None]:
        return [_position(entry, reading, columns.options) for entry in entries]

    def misses(reading: str) -> int:
        return positions(reading).count(None)

    def fault(entry: Entry, what: str) -> InputError:
        return InputError(f"{name}, {entry.place}: the answer {entry.gold!r:.60} {what}; {_WAY_OUT}")

    if chosen or not misses("letter"):
        return chosen or "letter", positions(chosen or "letter")
    first_label = columns.options[0].rstrip(")].:")[-1:] if len(columns.options) > 1 else None
    best = min(("letter", "index0", "text"), key=misses)
    if misses("index1") < misses(best):
        if first_label != "1":
            stray = entries[positions(best).index(None)]
            raise fault(stray, _no_option(stray, best))
        best = "index1"
    if best.startswith("index"):
        # MMLU's two layouts count from 0: choice0 and so on, and an integer beside a list of strings.
        typed = first_label == "0" or (first_label is None and all(entry.typed_index for entry in entries))
        if not typed and misses("text") <= misses(best) + len(entries) // 20:
            for entry, as_index, as_text in zip(entries, positions(best), positions("text"), strict=True):
                if as_index != as_text and None not in (as_index, as_text):
                    raise fault(entry, "may be an option's index or its text")
        if best == "index0" and first_label not in (None, "0") and 0 not in positions(best):
            raise fault(entries[0], "may count the options from 0 or from 1")
    return best, positions(best)


def _position(entry: Entry, reading: str, option_columns: list[str]) -> int | None:
    """The option that a gold names when read in one way."""
    gold, choices = entry.gold, entry.choices
    if reading == "letter":
        if len(gold) > 1 and column_name(gold) in option_columns and gold not in choices:  # such as "Answer 2"
            return option_columns.index(column_name(gold))
        return _labelled(entry, gold.strip("()."))
    if reading == "text":
        spellings = (gold, gold.removesuffix(".0"), gold + ".0")
        return next((choices.index(spelling) for spelling in spellings if spelling in choices), None)
    index = int(gold.removesuffix(".0")) - int(reading[-1]) if _INTEGER.fullmatch(gold) else -1
    return index if 0 <= index < len(choices) else None


def _labelled(entry: Entry, label: str) -> int | None:
    """The option with this label: the file's own, or else the letter of its position."""
    label = label.upper()
    own = entry.labels and (label in entry.labels or entry.labels[0].isalpha())
    labels = (entry.labels if own else tuple(ascii_uppercase))[: len(entry.choices)]
    return labels.index(label) if label in labels else None


def _on_its_own(entry: Entry) -> int | None:
    """The option that a gold names beyond doubt, though not as the file's other golds do."""
    gold, texts = entry.gold, [choice.casefold().removesuffix(".") for choice in entry.choices]
    if _INTEGER.fullmatch(gold) and float(gold) <= len(texts):
        return None
    if texts.count(text := gold.casefold().removesuffix(".")) == 1:
        return texts.index(text)
    if SEVERAL_LETTERS.fullmatch(gold):
        return None
    if (position := _labelled(entry, _AROUND_LABEL.sub("", gold))) is not None:
        return position
    if (mark := LABEL.match(gold)) and (position := _labelled(entry, mark["name"])) is not None:
        return position if gold[mark.end() :].casefold().removesuffix(".") == texts[position] else None
    stated = final_answer(gold, entry.choices, cut_off=True)
    return _labelled(entry, stated) if stated else None


def check_lone_letters(entries: list[Entry], name: str, columns: Columns) -> None:
    """A letter as the gold of a question with no options suggests that its options were not found."""
    golds = [entry for entry in entries if entry.gold]
    lone = [entry for entry in golds if not entry.choices and re.fullmatch(r"\(?[A-Ja-j][).]?", entry.gold)]
    habit = 2 * len(lone) > len(golds)
    cause = "is a letter, but no options were found"
    if habit and len(columns.unread) > 1 and not any(re.search(r"(?i)\bb ?[).:]\s*\S", it.text) for it in lone):
        raise InputError(
            f"{name}, {lone[0].place}: the answer {lone[0].gold!r} {cause}; name their columns among "
            f"{', '.join(columns.unread):.300} with --choices-column, or pass --gold-format text if there are none"
        )
    for entry in lone:
        if habit or columns.options or entry.gold.isupper():
            entry.remark = f"the answer {entry.gold!r} {cause}; see --choices-column, or pass --gold-format text"
