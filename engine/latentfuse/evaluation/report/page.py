"""Writes the report as one HTML file that loads nothing else."""

from __future__ import annotations

import json
import secrets
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import jinja2

from latentfuse.durable import replace_file
from latentfuse.evaluation.report.charts import charts
from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.run.folder import question_key

_SHOWN = ("response", "answer", "correct", "status", "output_tokens", "seconds", "flops", "latents")
_ASKED = ("id", "index", "question", "choices", "gold", "history", "subject", "level")


def write_page(report: Report, path: Path) -> None:
    source = Path(__file__).with_name("page.html").read_text("utf-8")
    template = jinja2.Template(source, autoescape=True, trim_blocks=True, lstrip_blocks=True)
    drawn = ((chart.title, "<svg" + chart.draw("svg").decode().partition("<svg")[2]) for chart in charts(report))
    methods = [
        {"label": it.label, "benchmark": it.benchmark, "baseline": _baseline(report, it)} for it in report.tallies
    ]
    parts = {"charts": drawn, "methods": methods, "rows": _rows(report), "nonce": secrets.token_hex(16)}
    replace_file(path, template.generate(report=report, **parts))


def _baseline(report: Report, tally: Tally) -> int:
    """The column that its fixed and broken questions are counted from."""
    return report.tallies.index(report.baselines[tally] or report.benchmarks[tally.benchmark][0])


def _short(value: Any) -> Any:
    if isinstance(value, dict):
        return {name: _short(item) for name, item in value.items()}
    if isinstance(value, list):
        return [_short(item) for item in value]
    return float(f"{value:.5g}") if isinstance(value, float) else value


def _rows(report: Report) -> Iterator[list[Any]]:
    """A question where it first occurs, then each answer to it, so that no response is held in memory."""
    numbers: dict[int, int] = {}
    for column, tally in enumerate(report.tallies):
        for record in tally.folders[0].records():  # the first seed's
            if (key := question_key(record)) not in numbers:
                numbers[key] = len(numbers)
                yield [{name: record[name] for name in _ASKED if name in record} | {"benchmark": tally.benchmark}]
            shown = {name: record[name] for name in _SHOWN if name in record}
            # As text, since a trace may hold NaN, which a browser does not read as JSON.
            shown["trace"] = {name: json.dumps(_short(it), ensure_ascii=False) for name, it in record["trace"].items()}
            shown["samples"] = [[it["answer"], it["correct"], it["response"]] for it in record.get("samples", ())]
            yield [numbers[key], column, shown]
