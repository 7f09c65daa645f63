"""Reads the gold answers of questions that have no options."""

from __future__ import annotations

import re
from itertools import islice

from latentfuse.answers.extraction import boxed, final_answer
from latentfuse.answers.numerals import number
from latentfuse.evaluation.data.entries import Entry
from latentfuse.evaluation.data.tables import Table
from latentfuse.evaluation.settings import DataSettings, InputError

SCIBENCH_TOLERANCE = 0.05

_MOST_WORDS, _MOST_WORDS_AMONG_NUMBERS = 20, 6  # in a gold answer
_WORD = re.compile(r"(?<!\S)[^\W\d]{2,}")
_VERDICT = re.compile(r"(yes|no|true|false)[.,:;!]\s", re.IGNORECASE)
_MISSING = ("nan", "n/a", "na", "null", "-", "?", "tbd", "todo")
_POWER_OF_TEN = re.compile(r"(?:\\times\s*)?(\\mathrm\{\s*)?10\s*\^\s*(?:\{\s*([-+]?\d+)\s*\}|(\d+))(?(1)\s*\})")

_AMOUNT = re.compile(r"([-+\u2212]?[$€£]? ?)(\d(?:[\d.\s]*\d)?\.?(?:,\d+)?)( ?[%€$£°]?[^\W\d]*)")
_ACCOUNTANTS_MINUS = re.compile(r"\(\$?(?:[1-9]\d+|\d+\.\d+)\)|\$?\d[\d,.]*-")  # (3) may name an option
_POINT_GROUPS = re.compile(r"[1-9]\d{0,2}(?:\.\d{3})+")

_MONTH = r"(?:jan|feb|m[aä]r|mrz|apr|ma[yi]|jun|jul|aug|sept?|o[ck]t|nov|de[cz]|ene|abr|ago|dic|janv|févr|avr)"
# What a spreadsheet makes of 1/2, 3-4, 1/32 or 1.5, and the same with a year once the file has been saved again.
SHORT_DATE = re.compile(rf"\d\d?(?:-|\. ?){_MONTH}\.?|{_MONTH}-\d\d", re.IGNORECASE)
_FULL_DATE = re.compile(
    rf"(?:\d\d?[-/.](?:\d\d?|{_MONTH})[-/.](?:19|20)\d\d|\d\d?-{_MONTH}-\d\d|\d{{4}}-\d\d-\d\d)(?:[ T]00?:00[:.0]*)?",
    re.IGNORECASE,
)
_ASKS_FOR_DATE = re.compile(r"\b(?:date|(?:what|which) (?:day|month)|when (?:is|was|did|does|will))\b", re.IGNORECASE)
REWRITTEN = "looks like a fraction or a range that a spreadsheet such as Excel rewrote as a date"


def read_open_golds(entries: list[Entry], table: Table, settings: DataSettings) -> None:
    entries = [entry for entry in entries if entry.gold and not entry.choices]
    unusual = [entry for entry in entries if not entry.gold.isdecimal()]
    for entry in unusual:
        _take_result(entry)
    _settle_decimal_marks(unusual, table, settings.decimal)
    if settings.gold_format != "text":
        _leave_out_strays(entries, unusual, from_spreadsheet=bool(table.delimiter))


def _take_result(entry: Entry) -> None:
    """The answer in a worked solution."""
    gold = entry.gold
    marked = gold.rpartition("####")[2].strip().partition("\n")[0].strip() if "####" in gold else None
    entry.gold = gold = boxed(gold) or marked or final_answer(gold, cut_off=True) or gold
    if len(_WORD.findall(gold)) > _MOST_WORDS:
        if verdict := _VERDICT.match(gold):
            entry.gold = verdict[1]
        else:
            entry.leave_ungraded(_prose(gold))


def _prose(gold: str) -> str:
    return (
        f"{gold!r:.60} is prose, which no response would equal; "
        "put its result in \\boxed{}, name another column with --gold-column, or remove the column"
    )


def _settle_decimal_marks(entries: list[Entry], table: Table, decimal: str | None) -> None:
    """Gives golds a decimal point, and stops at one such as `3,5` or `1.200` that the file leaves open."""
    if decimal == "point" or not (decimal or table.delimiter):
        return
    amounts = [(entry, match) for entry in entries if (match := _AMOUNT.fullmatch(entry.gold))]
    with_point = [
        entry
        for entry, match in amounts
        if "." in match[2][:-1] and not _POINT_GROUPS.fullmatch(match[2].split(",")[0])
    ]
    if decimal == "comma":
        if with_point:
            raise InputError(
                f"{table.name}, {with_point[0].place}: the answer {with_point[0].gold} has a decimal point, "
                "but --decimal is comma; write every answer with the same mark"
            )
        for entry, match in amounts:
            entry.gold = match[1] + re.sub(r"[.\s]", "", match[2]).replace(",", ".") + match[3]
        return
    shown = any(entry.gold.count(".") == 1 for entry in with_point)  # as by a gold of 3.5
    european = table.delimiter == ";"  # spreadsheets write semicolons where the comma is the decimal mark
    for entry, match in amounts:
        if "," in match[2] and (european or number(match[2]) is None):
            doubt = "a decimal comma"
        elif _POINT_GROUPS.fullmatch(match[2]) and european and (not shown or match[2].count(".") > 1):
            doubt = "a point between thousands, as the file has semicolons"
        else:
            continue
        raise InputError(
            f"{table.name}, {entry.place}: the answer {entry.gold} may have {doubt}; "
            "pass --decimal comma or --decimal point"
        )


def _leave_out_strays(entries: list[Entry], unusual: list[Entry], *, from_spreadsheet: bool) -> None:
    """Golds that would be graded as wrong whatever the model said."""
    usual = [it.gold for it in islice((it for it in entries if it.gold and not _stray(it)), 1000)]
    numeric = bool(usual) and sum(number(gold) is not None for gold in usual) >= 0.9 * len(usual)
    for entry in unusual:
        if (stray := _stray(entry)) and (numeric or (from_spreadsheet and SHORT_DATE.fullmatch(entry.gold))):
            entry.leave_ungraded(stray, damaged=stray != _prose(entry.gold))


def _stray(entry: Entry) -> str | None:
    """What is wrong with this gold, if the others are numbers."""
    gold = entry.gold
    if gold.lower() in _MISSING:
        return f"is {gold}, which marks a missing one; write it, or leave the cell empty"
    if (SHORT_DATE.fullmatch(gold) or _FULL_DATE.fullmatch(gold)) and not _ASKS_FOR_DATE.search(entry.text):
        return f"{gold} {REWRITTEN}; format the column as text and retype it, or pass --gold-format text to keep it"
    if _ACCOUNTANTS_MINUS.fullmatch(gold):
        return f"{gold} may be a negative number as accountants write it; put a minus sign first, or no sign"
    if len(_WORD.findall(gold)) > _MOST_WORDS_AMONG_NUMBERS and not _VERDICT.match(gold) and number(gold) is None:
        return _prose(gold)
    return None


def ask_in_plain_unit(entry: Entry, unit: str) -> None:
    """SciBench: the question names the unit, and a power of ten in the unit moves into the gold."""
    value = number(entry.gold)
    if entry.gold and value is None:
        entry.leave_ungraded(f"{entry.gold!r:.60} is not a number, as answer_number must be", damaged=True)
    if power := _POWER_OF_TEN.search(unit):
        unit = re.sub(r"^\$\s*\$", "", unit.replace(power[0], "", 1)).replace("$ ", "$", 1).strip()
        entry.gold = "" if value is None else f"{value.scaleb(int(power[2] or power[3])):e}"
    entry.text += f"\nGive the answer in {unit}." if unit else ""
    entry.tolerance = SCIBENCH_TOLERANCE
