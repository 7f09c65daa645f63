"""Writes the report as one HTML file that loads nothing else."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from latentfuse.durable import replace_file
from latentfuse.evaluation.report.charts import charts
from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.run.folder import question_key

_SHOWN = ("response", "answer", "correct", "status", "output_tokens", "seconds")


def write_page(report: Report, path: Path) -> None:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    pieces = template.generate(report=report, charts=charts(report), rows=_rows(report), nonce=secrets.token_hex(16))
    replace_file(path, pieces)


def _rows(report: Report) -> Iterator[list[Any]]:
    """A question where it first occurs, then each answer to it, so that no response is held in memory."""
    numbers: dict[int, int] = {}
    for column, tally in enumerate(report.tallies):
        for record in tally.folders[0].records():  # the first seed's
            if (key := question_key(record)) not in numbers:
                numbers[key] = len(numbers)
                yield [{name: record[name] for name in ("id", "index", "question", "choices", "gold")}]
            yield [numbers[key], column, {name: record[name] for name in _SHOWN}]
