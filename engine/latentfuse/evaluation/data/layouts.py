"""Turns a table's rows into problems."""

from __future__ import annotations

import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from latentfuse.evaluation.data.choices import drop_labels, inline_options, listed_options, option_texts
from latentfuse.evaluation.data.columns import Columns, find_columns
from latentfuse.evaluation.data.entries import Entry, report_golds
from latentfuse.evaluation.data.open_golds import REWRITTEN, SHORT_DATE, ask_in_plain_unit, read_open_golds
from latentfuse.evaluation.data.option_golds import LETTER, SEVERAL_LETTERS, check_lone_letters, read_option_golds
from latentfuse.evaluation.data.tables import Numeral, Table
from latentfuse.evaluation.data.values import MOST_CHARACTERS, as_list, question_in, require_short, text_of
from latentfuse.evaluation.settings import DataSettings, InputError
from latentfuse.question import Turn, random_key

__all__ = ["MOST_CHARACTERS", "Problem", "problems_in", "require_short"]

_SPREADSHEET_ERROR = re.compile(r"#(?:[A-Z/0]+[!?]|N/A|#+)")
_ONE_WORD = re.compile(r"[!-~]{1,20}")
_JOINED = re.compile(r"(?<=[A-Za-z0-9])[A-Za-z0-9]|(?<=\d)[.,/:]\d|(?<=\d[.,/:])\d")  # at a point inside one word


@dataclass(frozen=True, slots=True)
class Problem:
    """A row of a question file. `Engine.solve` takes it as a question, and keeps its gold answer from the method.

    Attributes:
        id: Its id in the file, or its position from 0.
        text: The question.
        gold: The right answer, if it is known. With `choices`, this is an option's letter.
        choices: The options of a multiple-choice question.
        tolerance: The relative error that is allowed in a numeric answer.
        history: The earlier turns of the conversation that `text` continues.
        subject: Its subject, by which reports group questions.
        level: Its difficulty, by which reports group questions.
    """

    id: str
    text: str
    gold: str | None = None
    choices: tuple[str, ...] = ()
    tolerance: float = 0.0
    history: tuple[Turn, ...] = ()
    subject: str | None = None
    level: str | None = None


def problems_in(table: Table, settings: DataSettings, graded: bool = True) -> list[Problem]:
    """A problem a row. The id is empty where the row has none. If they are to be `graded`, golds in doubt are named."""
    if not table.rows:
        raise InputError(f"{table.name} holds no questions")
    columns = find_columns(table, settings)
    entries, problems = [], []
    try:
        for place, row in table.rows:
            entries.append(_entry(place, row, columns))
    except InputError as error:
        raise InputError(f"{table.name}, {place}: {error}") from None
    _read_golds(entries, table, columns, settings)
    try:
        for entry, (_, row) in zip(entries, table.rows, strict=True):
            if columns.golds == ["answer_number"] and not entry.choices:
                ask_in_plain_unit(entry, text_of(row.get("unit"), "unit"))
            text = _with_context(entry.text, row, columns.context)
            tolerance = entry.tolerance if settings.tolerance is None else settings.tolerance
            groups = {kind: _group(row.get(column)) for kind, column in columns.groups.items()}
            problems.append(
                Problem(entry.id, text, entry.gold or None, entry.choices, tolerance, entry.history, **groups)
            )
    except InputError as error:
        raise InputError(f"{table.name}, {entry.place}: {error}") from None
    if graded:
        report_golds(table.name, entries, columns.unread)
    return problems


def _entry(place: str, row: dict[str, Any], columns: Columns) -> Entry:
    text, history = question_in(row.get(columns.question), columns.question)
    if not text:
        raise InputError(f"{columns.question} is empty; write a question there, or remove the row")
    entry = Entry(place, text_of(row.get(columns.id), columns.id) if columns.id else "", text, "", history=history)
    value = columns.gold(row)
    if columns.options:
        cells = [row.get(column) for column in columns.options]
        values, labels = listed_options(cells[0], columns.options[0]) if len(cells) == 1 else (cells, [])
        entry.choices = option_texts(values)
        entry.labels = tuple(str(label).strip("().").upper() for label in labels)
        is_integer = value is not None and isinstance(as_list(value)[0], int)
        entry.typed_index = is_integer and not any(isinstance(it, int | float | Numeral) for it in values)
    if isinstance(value, list):
        golds = dict.fromkeys(filter(None, (text_of(item, columns.golds[0]) for item in value)))
        entry.gold = ", ".join(golds)
        if len(golds) > 1:
            entry.leave_ungraded(f"{value!r:.60} is a list; keep one, or pass --gold-column {columns.golds[0]}.0")
    elif value is not None:
        entry.gold = text_of(value, columns.golds[0])
    if _SPREADSHEET_ERROR.fullmatch(entry.gold):
        entry.leave_ungraded(f"is the spreadsheet error {entry.gold}; write it, or leave the cell empty", damaged=True)
    if columns.distractors:
        _shuffle_in(entry, [text_of(row.get(column), column) for column in columns.distractors])
    return entry


def _group(value: Any) -> str | None:
    """A subject or a level. It changes no answer, so a cell that is neither text nor a number is passed over."""
    if isinstance(value, int | float | str) and (text := " ".join(text_of(value, "a subject or level").split())):
        return re.sub(r"^(\d+)[.,]0+$", r"\1", text)  # a spreadsheet's 3.0
    return None


def _shuffle_in(entry: Entry, distractors: list[str]) -> None:
    """GPQA: the right answer and the wrong ones are the options, in an order that is the same in any subset."""
    options = [entry.gold, *distractors]
    if not all(options):
        raise InputError(entry.remark or "a correct or an incorrect answer is empty")
    order = sorted(range(len(options)), key=lambda index: random_key(entry.text, index))
    entry.choices, entry.gold = tuple(options[index] for index in order), ascii_uppercase[order.index(0)]


def _read_golds(entries: list[Entry], table: Table, columns: Columns, settings: DataSettings) -> None:
    if not columns.distractors:
        drop_labels(entries)
        read_open_golds(entries, table, settings)
        _split_off_options(entries, LETTER)
        if 2 * sum(bool(entry.choices) for entry in entries) > len(entries):
            _split_off_options(entries, SEVERAL_LETTERS)
        read_option_golds(entries, table.name, columns, settings.gold_format)
        if settings.gold_format != "text":
            check_lone_letters(entries, table.name, columns)
    for entry in entries if table.delimiter else ():
        if entry.choices and entry.gold and (date := next(filter(SHORT_DATE.fullmatch, entry.choices), None)):
            entry.remark = f"the option {date!r} {REWRITTEN}"


def _split_off_options(entries: list[Entry], gold: re.Pattern[str]) -> None:
    for entry in entries:
        if not entry.choices and gold.fullmatch(entry.gold):
            entry.text, entry.choices = inline_options(entry.text)


def _with_context(text: str, row: dict[str, Any], columns: list[str]) -> str:
    parts = [part for column in columns if (part := _context(row, column)) and not _quotes(text, part)]
    require_short(text := "\n\n".join([*parts, text]))
    return text


def _context(row: dict[str, Any], column: str) -> str:
    """A cell's text, or its list of paragraphs."""
    values = as_list(row.get(column))
    if any(isinstance(value, dict | list) for value in values):
        raise InputError(f"{column} is {values!r:.60}, not text; name the columns to read with --context-column, or ''")
    return "\n".join(text_of(value, column) for value in values).strip()


def _quotes(question: str, context: str) -> bool:
    """Whether the question holds its context already. One word or number may be there by chance."""
    if _ONE_WORD.fullmatch(context):
        return context in map(str.strip, question.splitlines())
    end = 0
    while (start := question.find(context, end)) >= 0:
        end = start + len(context)
        if not _JOINED.match(question, start) and not _JOINED.match(question, end):
            return True
    return False
