"""Finds the question, its context, its options, the gold answer and the id among a table's columns."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain, islice, takewhile
from string import ascii_lowercase
from typing import Any

from latentfuse.evaluation.data.choices import listed_options, option_texts
from latentfuse.evaluation.data.tables import Table, column_name
from latentfuse.evaluation.data.values import is_filled, nested
from latentfuse.evaluation.settings import DataSettings, InputError
from latentfuse.methods.settings import suggestion

# In order of preference.
QUESTION_COLUMNS = (
    *("question.stem", "question", "problem", "problem_text", "question_text", "prompt", "query", "input"),
    *("questions", "question_stem", "stem", "messages", "ctx", "goal", "sentence", "conversation"),
)
GOLD_COLUMNS = (
    *("answer_number", "answer_idx", "correct_answer", "final_answer", "gold", "gold_answer", "answer", "answers"),
    *("ground_truth", "target", "label", "correct", "answerkey", "answer_key", "correct_option", "correct_choice"),
    *("reward_model.ground_truth", "solution", "answer_index", "correct_answer_num", "cop"),
)
# All that a file has go before the question, in this order.
CONTEXT_COLUMNS = (
    *("instruction", "background", "scenario", "context", "passage", "article", "paragraph", "story", "document"),
    *("vignette", "premise", "table", "body", "input", "flores_passage"),
)
ID_COLUMNS = ("id", "unique_id", "question_id", "problem_id", "problemid", "record_id")
GROUP_COLUMNS = {"subject": ("subject", "category", "topic", "subdomain", "type"), "level": ("level", "difficulty")}

_OPTION_LISTS = ("choices", "options", "question.choices")
_OPTION_SERIES = [
    [f"{prefix}{label}" for label in labels]
    for prefixes, labels in (
        (("", "op", "option", "option_", "choice", "choice_", "answer_"), ascii_lowercase),
        (("option", "option_", "choice", "choice_"), range(26)),
        (("option", "option_", "choice", "choice_"), range(1, 27)),
    )
    for prefix in prefixes
]
# Columns with these names may hold something else, such as other models' answers. The golds tell which.
_POSSIBLE_LISTS = ("answer_choices", "answer_options", "possible_answers", "endings", "candidates", "answers")
_POSSIBLE_SERIES = re.compile(
    r"((?:mc_|answer_|possible_)?(?:op|opt|option|choice|answer|ans|alternative|response|candidate|ending|sol)s?|)"
    r"[_.#]*[(\[]?([a-z]|\d\d?)[)\].:]?"
)
_SAMPLE = 200  # rows that show what such columns hold


@dataclass(frozen=True)
class Columns:
    question: str
    context: list[str]
    golds: list[str]  # a row fills at most one of them
    id: str | None
    options: list[str]  # one column of lists, or a column an option
    distractors: list[str]  # GPQA's wrong answers
    unread: list[str]
    groups: dict[str, str]  # the columns of "subject" and "level"

    def gold(self, row: dict[str, Any]) -> Any:
        return _gold(row, self.golds)


def question_columns(settings: DataSettings) -> Sequence[str]:
    """The names that a header or a row may have for the question."""
    if not settings.question_column:
        return QUESTION_COLUMNS
    name = column_name(settings.question_column)
    return list(dict.fromkeys([name, name.partition(".")[0]]))


def find_columns(table: Table, settings: DataSettings) -> Columns:
    """A dotted path that is read becomes a column of the table's rows."""
    rows = [row for _, row in table.rows]
    names = dict.fromkeys(chain.from_iterable(rows))

    def has(name: str) -> bool:
        column, *path = name.split(".")
        if name not in names and column in names:
            for row in rows:
                if (value := nested(row.get(column), path)) is not None:
                    row[name], names[name] = value, None
        return name in names

    def named(chosen: str) -> str:
        if not has(column_name(chosen)):
            raise InputError(f"{table.name} has no column {chosen!r}; {suggestion(chosen, _paths(names, rows[0]))}")
        return column_name(chosen)

    def filled(usual: Sequence[str]) -> Iterator[str]:
        return (name for name in usual if has(name) and any(is_filled(row.get(name)) for row in rows))

    if settings.question_column is not None:
        question = named(settings.question_column)
    elif not (question := next(chain(filled(QUESTION_COLUMNS), filter(has, QUESTION_COLUMNS)), "")):
        raise InputError(f"{table.name} has no question column among {', '.join(names)}; pass --question-column")
    golds = list(filled(GOLD_COLUMNS)) if settings.gold_column is None else [named(settings.gold_column)]
    distractors = sorted(name for name in names if re.fullmatch(r"incorrect_answer_\d", name))
    if settings.choices_column:
        options = [named(name) for name in settings.choices_column.split(",")]
    elif not (options := list(islice(filled(_OPTION_LISTS), 1))):
        options = max((list(takewhile(names.__contains__, series)) for series in _OPTION_SERIES), key=len)
        if len(options) < 2 or {question, *golds[:1]} & set(options):
            possible = chain(([name] for name in filled(_POSSIBLE_LISTS)), _series(list(names)))
            options = next((it for it in possible if question not in it and _golds_name(it, golds, rows)), [])
    golds = _complementary([name for name in golds if name not in options] or golds, rows)
    identifier = next(filter(has, ID_COLUMNS), None) if settings.id_column is None else named(settings.id_column)
    read = {question, identifier, *golds, *options}
    if settings.context_column is None:
        context = [name for name in CONTEXT_COLUMNS if name in names and name not in read]
    else:
        context = [named(name) for name in settings.context_column.split(",") if name]
    unread = [name for name in names if name and name not in {*read, *context}]
    groups = {}
    for kind, usual in GROUP_COLUMNS.items():
        chosen = getattr(settings, f"{kind}_column")
        if column := next(filled(usual), "") if chosen is None else chosen and named(chosen):
            groups[kind] = column
    return Columns(question, context, golds, identifier, options, [] if options else distractors, unread, groups)


def _paths(names: dict[str, None], row: dict[str, Any]) -> list[str]:
    return [*names, *(f"{name}.{key}" for name, value in row.items() if isinstance(value, dict) for key in value)]


def _gold(row: dict[str, Any], golds: list[str]) -> Any:
    for name in golds:
        if is_filled(value := row.get(name)):
            return value
    return None


def _complementary(golds: list[str], rows: list[dict[str, Any]]) -> list[str]:
    """The best gold column, and those filled only where it is empty, as in files of several layouts joined into one."""
    while len(golds) > 1 and all(row.get(golds[0]) in ("None", "null", "NULL", "nan", "NaN", "") for row in rows):
        golds = golds[1:]  # nulls, as a CSV writer printed them
    kept = golds[:1]
    for name in golds[1:]:
        if not any(is_filled(row.get(name)) and _gold(row, kept) is not None for row in rows):
            kept.append(name)
    return kept


def _series(names: list[str]) -> list[list[str]]:
    """Runs of columns such as `Answer 1`, `Answer 2`... or `Option (A)`, `Option (B)`..., the longest first."""
    groups: dict[str, dict[str, str]] = {}
    for match in filter(None, map(_POSSIBLE_SERIES.fullmatch, names)):
        groups.setdefault(match[1], {})[match[2]] = match[0]
    runs = [
        [group[label] for label in takewhile(group.__contains__, map(str, labels))]
        for group in groups.values()
        for labels in (ascii_lowercase, range(26), range(1, 27))
    ]
    return sorted((run for run in runs if len(run) > 1), key=len, reverse=True)


def _golds_name(options: list[str], golds: list[str], rows: list[dict[str, Any]]) -> bool:
    """Whether most golds are a letter, a position or the text of one of these columns' options."""
    others = [name for name in golds if name not in options]
    sample = list(islice((row for row in rows if _gold(row, others) is not None), _SAMPLE))
    if not sample:
        return bool(re.search("option|choice|ending", options[0]))
    fitting = 0
    for row in sample:
        with suppress(InputError):
            values = [row.get(name) for name in options]
            texts = option_texts(listed_options(values[0], options[0])[0] if len(options) == 1 else values)
            gold = str(_gold(row, others)).strip()
            ways = {*ascii_lowercase[: len(texts)], *map(str, range(len(texts) + 1)), *options}
            key = column_name(gold).removeprefix("option_").strip("().")
            by_text = gold in texts and len(set(texts)) == len(texts) > 2 and options != ["answers"]
            fitting += len(texts) > 1 and (key in ways or column_name(gold) in options or by_text)
    return 2 * fitting > len(sample)
