"""Reads a file's rows, each with its place in the file. Cells keep their spelling: `02` and `None` are text."""

from __future__ import annotations

import csv
import json
import logging
import re
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import lru_cache
from itertools import islice
from pathlib import Path
from string import ascii_lowercase
from typing import Any

from latentfuse.console import plural
from latentfuse.evaluation.settings import InputError

logger = logging.getLogger("latentfuse")

SUFFIXES = (".jsonl", ".json", ".ndjson", ".csv", ".tsv", ".parquet")
MOST_BYTES, MOST_ROWS = 512 << 20, 1_000_000  # in a file, or in a folder's files together
TWICE = object()  # the cell of a column whose name occurs twice, which is a fault only if that column is read
_SPACE = re.compile(r"\s*")
_HEAD = 30  # rows among which a header is looked for

Row = tuple[str, dict[str, Any]]  # a place such as "line 3", and the cells by column_name


class Numeral(str):
    """A JSON number with a fraction or an exponent, as it was spelled."""

    __slots__ = ()


@dataclass(frozen=True)
class Table:
    name: str
    rows: list[Row]
    delimiter: str | None = None


@lru_cache(maxsize=1024)
def column_name(name: str) -> str:
    return re.sub(r"[\s-]+", "_", name.strip().lower())


def cells(pairs: Iterable[tuple[str, Any]]) -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in pairs:
        name = column_name(name)
        row[name] = TWICE if name in row else value
    return row


def require_small(name: object, size: int = 0, rows: int = 0) -> None:
    if size > MOST_BYTES or rows > MOST_ROWS:
        limit = f"{MOST_BYTES >> 20} MiB" if size > MOST_BYTES else f"{MOST_ROWS:,} questions"
        raise InputError(f"{name} is over the limit of {limit}; save the rows that you need as a smaller file")


def from_records(name: str, records: Iterable[dict[str, Any]]) -> Table:
    return _table(name, ((f"row {number}", cells(record.items())) for number, record in enumerate(records, 1)))


def _table(name: object, rows: Iterable[Row], delimiter: str | None = None) -> Table:
    table = Table(str(name), list(islice(rows, MOST_ROWS + 1)), delimiter)
    require_small(name, rows=len(table.rows))
    return table


def read_table(path: Path, encoding: str, question_columns: Collection[str]) -> Table:
    """`question_columns` are the names by which a header is told from titles above it."""
    suffix = path.suffix.lower()
    if suffix not in SUFFIXES:
        raise InputError(f"{path}: cannot read a {suffix or 'nameless'} file; save it as {', '.join(SUFFIXES)}")
    require_small(path, size=path.stat().st_size)
    if suffix == ".parquet":
        return from_records(str(path), _parquet_records(path))
    try:
        text = path.read_text(encoding)
    except UnicodeError as error:
        raise InputError(f"{path}: {error}; save it as UTF-8, or pass --encoding, such as cp1252 or utf-16") from None
    if suffix in (".csv", ".tsv"):
        return _read_delimited(path, text, question_columns)
    return _table(path, _json_rows(path, text, question_columns))


def _parquet_records(path: Path) -> Iterator[dict[str, Any]]:
    import pyarrow
    import pyarrow.parquet

    try:
        with pyarrow.parquet.ParquetFile(path) as file:
            require_small(path, rows=file.metadata.num_rows)
            size = 0
            for batch in file.iter_batches(256):  # a small file can unpack to any size
                require_small(f"{path}, unpacked,", size=(size := size + batch.nbytes))
                yield from batch.to_pylist()
    except pyarrow.ArrowException as error:
        raise InputError(f"{path}: not a readable Parquet file: {error}") from None


def _json_rows(path: Path, text: str, question_columns: Collection[str]) -> Iterator[Row]:
    """Any run of JSON values: JSON Lines, one array, or an object around one array."""
    decoder = json.JSONDecoder(object_pairs_hook=cells, parse_float=Numeral, strict=False)
    line, counted, end = 1, 0, 0
    while (start := _SPACE.match(text, end).end()) < len(text):  # type: ignore[union-attr]
        line, counted = line + text.count("\n", counted, start), start
        try:
            value, end = decoder.raw_decode(text, start)
        except json.JSONDecodeError as error:
            begun = f" in the value that starts on line {line}" if 1 < line < error.lineno else ""
            found = text[error.pos : error.pos + 20].partition("\n")[0]
            hint = r"; JSON needs each backslash twice, as in \\sqrt" if "escape" in error.msg else ""
            raise InputError(f"{path}, line {error.lineno}: not JSON{begun}: {error.msg} at {found!r}{hint}") from None
        except RecursionError:
            raise InputError(f"{path}, line {line}: too deeply nested to be a question") from None
        if isinstance(value, dict) and not _is_question(value, question_columns):
            lists = [item for item in value.values() if _is_records(item)]
            value = lists[0] if len(lists) == 1 else value
        items = enumerate(value, 1) if isinstance(value, list) else [(0, value)]
        for number, item in items:
            place = f"row {number}" if number else f"line {line}"
            if not isinstance(item, dict):
                raise InputError(f'{path}, {place}: {item!r:.40} is not an object such as {{"question": "..."}}')
            yield place, item


def _is_records(value: Any) -> bool:
    return isinstance(value, list) and bool(value) and isinstance(value[0], dict)


def _is_question(value: dict[str, Any], question_columns: Collection[str]) -> bool:
    """Whether an object is one row. The list in `{"questions": [{...}]}` holds rows, and a chat's holds turns."""
    found = [value[name] for name in question_columns if name in value]
    return any(not _is_records(it) or it[0].keys().isdisjoint(question_columns) for it in found)


def _split(path: Path, text: str, delimiter: str) -> Iterator[tuple[int, list[str]]]:
    """The rows that hold something, each with its first line."""
    csv.field_size_limit(2**31 - 1)
    lines = (line[0] for line in re.finditer(r".*\n|.+", text))  # StringIO would copy it at four bytes a character
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            if any(row := [cell.strip() for cell in row]):
                yield line, row
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(f'{path}, line {line}: {error}; close each quoted cell, and write a " in it as ""') from None


def _filled(row: list[str]) -> int:
    """A row's width without the empty cells at its end."""
    return max(index for index, cell in enumerate(row, 1) if cell)


def _find_header(head: list[tuple[int, list[str]]], question_columns: Collection[str]) -> tuple[int, list[str]] | None:
    """How many rows come before the data, and the columns' names."""
    for index, (_, row) in enumerate(head):
        if (width := _filled(row)) > 2:  # the first row that is no title
            # MMLU's own files have no header: a question, its options and a letter.
            names, letters = set(map(column_name, row)), list(ascii_lowercase[: width - 2])
            is_header = {"a", "b"} <= names and not names.isdisjoint(question_columns)
            golds = re.findall(r"[^\s,]", row[width - 1].lower())
            if width > 3 and len({*golds} & {*letters}) == len(golds) > 0 and not is_header:
                return index, ["question", *letters, "answer"]
            break
    candidates = [(index, list(map(column_name, row))) for index, (_, row) in enumerate(head, 1)]
    headers = [header for header in candidates if not set(header[1]).isdisjoint(question_columns)]
    # A title may say "Question" too, but it is narrower than the header.
    return next((header for header in headers if _filled(header[1]) > 1), headers[0] if headers else None)


def _read_delimited(path: Path, text: str, question_columns: Collection[str]) -> Table:
    layouts = []
    for delimiter in ",;\t|":
        head: list[tuple[int, list[str]]] = []
        with suppress(InputError):  # under the wrong delimiter, quotes look broken
            head.extend(islice(_split(path, text, delimiter), _HEAD))
        if header := _find_header(head, question_columns):
            layouts.append((delimiter, *header))
    if not layouts:
        if not text.strip():
            return Table(str(path), [])
        start = text.strip().partition("\n")[0][:100]
        raise InputError(
            f"{path}: no header names a question column ({', '.join(question_columns)}); it starts with {start!r}. "
            "Add a header, or name the column with --question-column"
        )
    usual = "\t" if path.suffix.lower() == ".tsv" else ","
    delimiter, skipped, names = max(layouts, key=lambda layout: (len(layout[2]), layout[0] == usual))
    return _table(path, _delimited_rows(path, text, delimiter, skipped, names), delimiter)


def _delimited_rows(path: Path, text: str, delimiter: str, skipped: int, names: list[str]) -> Iterator[Row]:
    width = _filled(names)
    for line, row in islice(_split(path, text, delimiter), skipped, None):
        if len(row) < width or _filled(row) > len(names):
            raise InputError(
                f"{path}, line {line}: {plural(len(row), 'cell')} for the {width} columns {', '.join(names)}; "
                f"give each row a cell for every column, and put quotes around a cell that holds {delimiter!r}"
            )
        if "\n" in (joined := delimiter.join(row)):
            _check_quotes(f"{path}, line {line}", joined, delimiter, range(width, len(names) + 1))
        if column_name(row[0]) != names[0] or list(map(column_name, row)) != names:  # joined files repeat the header
            yield f"line {line}", cells(zip(names, row, strict=False))


def _check_quotes(place: str, row: str, delimiter: str, widths: range) -> None:
    """A stray quote that a later one closes, such as an inch mark, makes one row of several. Each line then fits."""
    lines = [line.split(delimiter) for line in row.split("\n") if line.strip()]
    if len(lines) < 2 or not all(len(line) in widths and line[0].strip() for line in lines):
        return
    message = (
        f"{place}: a cell opens a quote that closes {len(lines) - 1:,} line(s) later, but each of these lines looks "
        'like a row; if so, put the cell in quotes and write its own " as ""'
    )
    if delimiter == "\t":
        raise InputError(f"{message}; if not, save the file as CSV or JSON Lines")
    if not any(cell.startswith(" ") for line in lines for cell in line[1:]):  # prose has a space after a comma
        logger.warning("%s", message)
