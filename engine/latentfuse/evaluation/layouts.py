"""Turns a table's rows into problems: finds the question, the options and the gold answer among its columns."""

from __future__ import annotations

import ast
import math
import re
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from itertools import takewhile
from string import ascii_lowercase, ascii_uppercase
from typing import Any

from latentfuse.answers.extraction import boxed, final_answer
from latentfuse.answers.numerals import number
from latentfuse.evaluation.settings import DataSettings, InputError
from latentfuse.evaluation.tables import TWICE, Table, column_name
from latentfuse.methods.settings import suggestion
from latentfuse.question import random_key

# In order of preference.
QUESTION_COLUMNS = ("question", "problem", "problem_text", "question_text", "prompt", "query", "input", "questions")
GOLD_COLUMNS = (
    *("answer_number", "answer_idx", "correct_answer", "final_answer", "gold", "gold_answer", "answer", "answers"),
    *("ground_truth", "target", "label", "correct", "solution"),
)
# All that a file has go before the question, in this order.
CONTEXT_COLUMNS = (
    *("instruction", "background", "scenario", "context", "passage", "article", "paragraph", "story", "document"),
    *("vignette", "premise", "table", "body", "input"),
)
ID_COLUMNS = ("id", "unique_id", "question_id", "problem_id", "problemid", "record_id")
SCIBENCH_TOLERANCE = 0.05
MOST_CHARACTERS = 8_000_000  # in a question: about twice what a context of a million tokens holds

_OPTION_COLUMNS = [
    [f"{prefix}{label}" for label in labels]
    for prefixes, labels in (
        (("", "op", "option", "option_", "choice", "choice_", "answer_"), ascii_lowercase),
        (("option", "option_", "choice", "choice_"), range(26)),
        (("option", "option_", "choice", "choice_"), range(1, 27)),
    )
    for prefix in prefixes
]
_MOST_WORDS = 20  # in a gold answer
_MISSING = ("nan", "n/a", "na", "null", "-", "?")
_POWER_OF_TEN = re.compile(r"(?:\\times\s*)?(\\mathrm\{\s*)?10\s*\^\s*(?:\{\s*([-+]?\d+)\s*\}|(\d+))(?(1)\s*\})")


@dataclass(frozen=True, slots=True)
class Problem:
    """A question with its gold answer, which methods never get. With `choices`, the gold is an option's letter."""

    id: str
    text: str
    gold: str | None = None
    choices: tuple[str, ...] = ()
    tolerance: float = 0.0  # relative, for numeric answers


@dataclass(frozen=True)
class _Columns:
    question: str
    context: list[str]
    gold: str | None
    id: str | None
    options: list[str]  # one column of lists, or a column an option
    distractors: list[str]  # GPQA's wrong answers


def question_columns(settings: DataSettings) -> Sequence[str]:
    return [column_name(settings.question_column)] if settings.question_column else QUESTION_COLUMNS


def require_short(text: str) -> None:
    if len(text) > MOST_CHARACTERS:
        raise InputError(f"a text is over the limit of {MOST_CHARACTERS:,} characters; shorten or remove it")


def problems_in(table: Table, settings: DataSettings) -> list[Problem]:
    """A problem a row. The id is empty where the row has none."""
    if not table.rows:
        raise InputError(f"{table.name} holds no questions")
    columns = _find_columns(table, settings)
    problems = []
    for place, row in table.rows:
        try:
            problems.append(_problem(row, columns, settings, table.delimiter))
        except InputError as error:
            raise InputError(f"{table.name}, {place}: {error}") from None
    # Among numbers, "n/a" marks a missing answer. It would be graded as wrong whatever the model said.
    marks = [problem for problem in problems if (problem.gold or "").lower() in _MISSING and not problem.choices]
    others = [problem.gold for problem in problems if marks and problem.gold and problem.gold.lower() not in _MISSING]
    if others and all(number(gold) is not None for gold in others):
        place = table.rows[problems.index(marks[0])][0]
        raise InputError(f"{table.name}, {place}: the answer is {marks[0].gold}; write it, or leave the cell empty")
    return problems if columns.distractors else _with_gold_letters(problems, table, columns, settings.gold_format)


def _find_columns(table: Table, settings: DataSettings) -> _Columns:
    names = list(dict.fromkeys(name for _, row in table.rows for name in row))

    def find(chosen: str | None, usual: Sequence[str] = ()) -> str | None:
        if chosen is None:
            return next((name for name in usual if name in names), None)
        if column_name(chosen) not in names:
            raise InputError(f"{table.name} has no column {chosen!r}; {suggestion(chosen, names)}")
        return column_name(chosen)

    question, gold = find(settings.question_column, QUESTION_COLUMNS), find(settings.gold_column, GOLD_COLUMNS)
    if question is None:
        raise InputError(f"{table.name} has no question column among {', '.join(names)}; pass --question-column")
    if settings.choices_column:
        options = [str(find(name)) for name in settings.choices_column.split(",")]
    elif listed := find(None, ("choices", "options")):
        options = [listed]
    else:
        options = max((list(takewhile(names.__contains__, series)) for series in _OPTION_COLUMNS), key=len)
        options = options if len(options) > 1 and not {question, gold} & set(options) else []
    distractors = sorted(name for name in names if re.fullmatch(r"incorrect_answer_\d", name))
    identifier = find(settings.id_column, ID_COLUMNS)
    if settings.context_column is None:
        context = [name for name in CONTEXT_COLUMNS if name in {*names} - {question, gold, identifier, *options}]
    else:
        context = [str(find(name)) for name in settings.context_column.split(",") if name]
    return _Columns(question, context, gold, identifier, options, [] if options else distractors)


def _text(value: Any, column: str | None) -> str:
    """A cell as text, empty where it is missing."""
    if value is TWICE:
        raise InputError(f"two columns are named {column}; rename one")
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return ""
    if not isinstance(value, str | int | float | Decimal):
        raise InputError(f"{column} is {value!r:.60}, not text or a number; name another column")
    require_short(text := str(value).strip())
    if not text.isascii() and re.search("[\ud800-\udfff]", text):
        raise InputError(f"{column} holds half of a Unicode surrogate pair; mend or remove that \\u escape")
    return unicodedata.normalize("NFC", text)


def _problem(row: dict[str, Any], columns: _Columns, settings: DataSettings, delimiter: str | None) -> Problem:
    def cell(column: str | None) -> str:
        return _text(row.get(column), column) if column else ""

    text = cell(columns.question)
    if not text:
        raise InputError(f"{columns.question} is empty; write a question there, or remove the row")
    value = row.get(columns.gold or "")
    gold = _text(value[0] if isinstance(value, list) and len(value) == 1 else value, columns.gold)
    if re.fullmatch(r"#(?:[A-Z/0]+[!?]|N/A|#+)", gold):
        raise InputError(f"{columns.gold} is the spreadsheet error {gold}; write the answer, or leave the cell empty")
    choices, tolerance = _options(row, columns.options), 0.0
    if columns.distractors:
        options = [gold, *map(cell, columns.distractors)]
        if not all(options):
            raise InputError("a correct or an incorrect answer is empty")
        order = sorted(range(len(options)), key=lambda index: random_key(text, index))  # the same in any subset
        choices, gold = tuple(options[index] for index in order), ascii_uppercase[order.index(0)]
    elif not choices:
        gold = _open_gold(gold, settings.decimal, delimiter)
        if columns.gold == "answer_number":
            text, gold = _in_plain_unit(text, gold, cell("unit"))
            tolerance = SCIBENCH_TOLERANCE
        elif re.fullmatch(r"[A-Za-z]|\([A-Za-z]\)", gold):
            text, choices = _inline_options(text)
    parts = [part for column in columns.context if (part := _context(row, column)) and part not in text]
    require_short(text := "\n\n".join([*parts, text]))
    tolerance = tolerance if settings.tolerance is None else settings.tolerance
    return Problem(cell(columns.id), text, gold or None, choices, tolerance)


def _context(row: dict[str, Any], column: str) -> str:
    """A cell's text, or its list of paragraphs."""
    values = value if isinstance(value := row.get(column), list) else [value]
    if any(isinstance(value, dict | list) for value in values):
        raise InputError(f"{column} is {values!r:.60}, not text; name the columns to read with --context-column, or ''")
    return "\n".join(_text(value, column) for value in values).strip()


def _options(row: dict[str, Any], columns: list[str]) -> tuple[str, ...]:
    values: Any = [row.get(column) for column in columns]
    if len(columns) == 1:
        values = listed = values[0] or []
        if isinstance(listed, str):  # a list that a CSV writer printed
            try:
                values = ast.literal_eval(listed)
            except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
                values = None
        if isinstance(values, dict) and all(len(str(key)) == 1 for key in values):
            values = [values[key] for key in sorted(values)]
        if not isinstance(values, list | tuple) or len(values) == 1:
            raise InputError(f'{columns[0]} is {listed!r:.60}, not a list of options such as ["red", "blue"]')
    options = [_text(value, "an option") for value in values]
    while options and not options[-1]:
        options.pop()
    if "" in options:
        raise InputError(f"option {options.index('') + 1} is empty; write it out")
    if len(options) > len(ascii_uppercase):
        raise InputError(f"{len(options)} options are more than there are letters")
    return tuple(options)


def _open_gold(gold: str, decimal: str | None, delimiter: str | None) -> str:
    """The answer in a worked solution, with a decimal point."""
    marked = gold.rpartition("####")[2].strip().partition("\n")[0].strip() if "####" in gold else None
    gold = boxed(gold) or marked or final_answer(gold, cut_off=True) or gold
    if len(re.findall(r"(?<!\S)[^\W\d]{2,}", gold)) > _MOST_WORDS:
        raise InputError(
            f"the answer {gold!r:.60} is prose, which no response would equal; "
            "put its result in \\boxed{}, name another column with --gold-column, or remove the column"
        )
    if not re.fullmatch(r"[-+]?\d[\d.\s]*(,\d+)?", gold) or decimal == "point":
        return gold
    if decimal == "comma":
        return re.sub(r"[.\s]", "", gold).replace(",", ".")
    if delimiter and "," in gold and (delimiter == ";" or number(gold) is None):
        raise InputError(f"the answer {gold} may have a decimal comma; pass --decimal comma or --decimal point")
    return gold


def _in_plain_unit(text: str, gold: str, unit: str) -> tuple[str, str]:
    """SciBench: the question names the unit, and a power of ten in the unit moves into the gold."""
    value = number(gold)
    if gold and value is None:
        raise InputError(f"answer_number is {gold!r}, not a number")
    if power := _POWER_OF_TEN.search(unit):
        unit = re.sub(r"^\$\s*\$", "", unit.replace(power[0], "", 1)).replace("$ ", "$", 1).strip()
        gold = "" if value is None else f"{value.scaleb(int(power[2] or power[3])):e}"
    return f"{text}\nGive the answer in {unit}." if unit else text, gold


def _inline_options(text: str) -> tuple[str, tuple[str, ...]]:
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


def _letter(problem: Problem, gold_format: str) -> str | None:
    """The option that a gold names when read in one way."""
    gold, letters = problem.gold or "", list(ascii_uppercase[: len(problem.choices)])
    if gold_format == "text":
        return letters[problem.choices.index(gold)] if gold in problem.choices else None
    if gold_format == "letter":
        return letter if (letter := gold.strip("().").upper()) in letters else None
    index = int(gold.removesuffix(".0")) - int(gold_format[-1]) if re.fullmatch(r"\d+(\.0)?", gold) else -1
    return letters[index] if 0 <= index < len(letters) else None


def _with_gold_letters(problems: list[Problem], table: Table, columns: _Columns, chosen: str | None) -> list[Problem]:
    """One reading of the golds must fit the whole file: `2` may be an index from 0, from 1, or an option's text."""
    rows = [index for index, problem in enumerate(problems) if problem.choices and problem.gold]
    formats = [chosen] if chosen else ["letter", "index0", "text"]
    readings = {name: [_letter(problems[index], name) for index in rows] for name in formats}
    best = min(readings, key=lambda name: readings[name].count(None))
    letters = readings[best]

    def fault(index: int, what: str) -> InputError:
        return InputError(
            f"{table.name}, {table.rows[index][0]}: the answer {problems[index].gold!r} {what}; "
            "mend it, or pass --gold-format letter, index0, index1 or text"
        )

    if None in letters:
        index = rows[letters.index(None)]
        raise fault(index, f"is none of the {len(problems[index].choices)} options when read as {best}")
    if best == "index0" and not chosen:
        from_zero = len(columns.options) == 1 or columns.options[0].endswith("0")  # MMLU's two layouts
        typed = isinstance(table.rows[rows[0]][1][columns.gold or ""], int) or columns.options[0].endswith("0")
        if None not in readings["text"] and readings["text"] != letters and not (from_zero and typed):
            raise fault(rows[0], "may be an option's index or its text")
        if not from_zero and "A" not in letters:
            raise fault(rows[0], "may count the options from 0 or from 1")
    for index, letter in zip(rows, letters, strict=True):
        problems[index] = replace(problems[index], gold=letter)
    return problems
