"""A report's results as CSV, Markdown or LaTeX. Whatever a user's files say stays text in each."""

from __future__ import annotations

import csv
import io
import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.report.tables import Section, one_line
from latentfuse.evaluation.run.folder import COMPUTE

COLUMNS = (
    *("method", "benchmark", "model", "subject", "level", "n", "accuracy", "accuracy_low", "accuracy_high"),
    *("difference", "difference_low", "difference_high", *COMPUTE, "k", "pass_at_k", "maj_at_k"),
    *("equal_samples", "equal_accuracy", "equal_difference", "equal_difference_low", "equal_difference_high"),
    "reward",
)
_LATEX_ROWS = 36  # in one table, which must fit on a page
_LATEX = {it: "\\" + it for it in "&%$#_{}"} | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}"}
_LATEX |= {"~": r"\textasciitilde{}", "<": r"\textless{}", ">": r"\textgreater{}", "|": r"\textbar{}"}
_LATEX |= {"`": r"\textasciigrave{}", '"': r"\texttt{\char34}"}


def as_csv(report: Report) -> str:
    """A row for each method and benchmark, and then one for each of its subjects and levels."""
    text = io.StringIO()
    writer = csv.DictWriter(text, COLUMNS, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC)
    writer.writeheader()
    for tally in report.tallies:
        names = {
            "method": report.names[tally],
            "benchmark": tally.benchmark,
            "model": tally.results["settings"]["model"],
            "reward": tally.reward,
        }
        writer.writerows({name: _cell(it) for name, it in (names | row).items()} for row in _rows(report, tally))
    return text.getvalue()


def _rows(report: Report, tally: Tally) -> Iterator[dict[str, Any]]:
    def scores(questions: Any) -> dict[str, Any]:
        row = {"n": len(questions)} | (_share("accuracy", *tally.accuracy(questions)) if questions else {})
        if (
            (baseline := report.baselines[tally])
            and baseline is not tally
            and (gain := tally.against(baseline, questions))
        ):
            row |= _share("difference", gain["difference"], gain["interval"])
        return row

    whole = scores(tally.scores) | {name: report.summaries[tally].get(name) for name in COMPUTE}
    if k := max(tally.by_samples, default=0):
        whole |= {"k": k} | {f"{name}_at_k": 100 * tally.by_samples[k][name] for name in ("pass", "maj")}
    if match := report.matches.get(tally):
        whole["equal_samples"] = match["samples"]
        if "vote" in match:
            whole |= {"equal_accuracy": 100 * match["vote"]} | _share(
                "equal_difference", match["difference"], match["interval"]
            )
    yield whole
    for kind in ("subject", "level"):
        for name in report.groups(tally.benchmark, kind):
            yield {kind: name} | scores(tally.groups.get((kind, name), ()))


def _share(name: str, value: float, interval: tuple[float, float]) -> dict[str, float]:
    return {name: 100 * value, f"{name}_low": 100 * interval[0], f"{name}_high": 100 * interval[1]}


def _cell(value: Any) -> Any:
    """An apostrophe goes before whatever a spreadsheet would take for a formula, also where it splits at semicolons."""
    if isinstance(value, str):
        return re.sub(r"(?:^|(?<=;))(?=[\s\"]*[-=+@\uff0d\uff1d\uff0b\uff20])", "'", one_line(value))
    return round(value, 3) if isinstance(value, float) else value


def _sections(report: Report) -> list[Section]:
    return [report.overview(), *report.findings(paper=True)]


def as_markdown(report: Report) -> str:
    def text(words: str) -> str:
        # An interval's brackets stay bare: with "(" escaped after them, they make no link.
        return re.sub(
            r"[\\`*_<>|&~$#!]|(?<=\])[(\[:]|\[(?=[\^\[])|(?<=www)\.|:(?=//)|@(?!k\b)", r"\\\g<0>", one_line(words)
        )

    parts = []
    for section in _sections(report):
        names, *rows = (f"| {' | '.join(map(text, row))} |" for row in section.cells)
        rule = "|:---|" + "---:|" * (len(section.columns) - 1)
        parts += [f"### {text(section.title)}", "\n".join([names, rule, *rows]), text(section.caption)]
    return "\n\n".join(parts) + "\n"


def as_latex(report: Report) -> str:
    def text(words: str) -> str:
        escaped = one_line(words).translate(str.maketrans(_LATEX))
        escaped = re.sub(r"(?<![^ \[])-(?=\d)", "$-$", escaped).replace("--", "-{}-")
        return "{}" + escaped if escaped.lstrip().startswith(("[", "*", "(")) else escaped  # or the row before takes it

    lines = [r"% These tables need \usepackage{booktabs,graphicx}."]
    pages = (
        replace(it, rows=it.rows[at : at + _LATEX_ROWS])
        for it in _sections(report)
        for at in range(0, len(it.rows), _LATEX_ROWS)
    )
    for section in pages:
        names, *rows = (" & ".join(map(text, row)) + r" \\" for row in section.cells)
        lines += [r"\begin{table}[htbp]", r"\centering", rf"\caption{{{text(section.title)}. {text(section.caption)}}}"]
        lines += [r"\resizebox{\ifdim\width>\linewidth\linewidth\else\width\fi}{!}{%"]  # shrinks a wide one
        lines += [rf"\begin{{tabular}}{{l{'r' * (len(section.columns) - 1)}}}", r"\toprule", names, r"\midrule", *rows]
        lines += [r"\bottomrule", r"\end{tabular}}", r"\end{table}"]
    return "\n".join(lines) + "\n"


FORMATS: dict[str, Callable[[Report], str]] = {"csv": as_csv, "markdown": as_markdown, "latex": as_latex}
