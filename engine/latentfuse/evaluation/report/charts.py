"""The report's charts, which the page shows and `--figures` saves."""

from __future__ import annotations

import io
import re
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import cycle as in_turn
from pathlib import Path
from textwrap import fill

from latentfuse.durable import replace_file
from latentfuse.evaluation.report.comparison import Report
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.report.tables import one_line

Point = tuple[float, ...]  # x, y, and perhaps the ends of y's interval

_ACCURACY = "accuracy, %"
_COLOURS = ("#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#8c6d31", "#7b5cc9", "#888888")
# A label is text, never mathematics. The same chart gives the same file, and a PDF's fonts are those journals ask for.
_STYLE = {"text.parse_math": False, "svg.fonttype": "none", "svg.hashsalt": "latentfuse", "pdf.fonttype": 42}
_STYLE |= {"font.size": 9, "axes.spines.top": False, "axes.spines.right": False}
_UNDATED = {"svg": dict.fromkeys(("Date", "Creator", "Format", "Type")), "pdf": {"CreationDate": None}}


@dataclass(frozen=True)
class Chart:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[Point]]
    counts: bool = True  # x counts steps or cycles; otherwise it is a size, and starts at zero

    def draw(self, kind: str) -> bytes:
        """As "svg" or "pdf". It has no title, which is a caption's job."""
        from matplotlib import style
        from matplotlib.figure import Figure

        with style.context(["default", _STYLE]):
            axes, handles = (figure := Figure((4.8, 3.0))).subplots(), []
            for points, colour, marker in zip(self.series.values(), in_turn(_COLOURS), in_turn("osD^v"), strict=False):
                x, y, *ends = zip(*points, strict=True)
                handles += axes.plot(x, y, color=colour, marker=marker, markersize=6 if len(x) == 1 else 3)
                if ends:
                    axes.vlines(x, *ends, color=colour, alpha=0.5)
            if self.counts:
                axes.locator_params("x", integer=True, min_n_ticks=1)
            else:
                axes.set_xlim(0, 1.05 * max(point[0] for it in self.series.values() for point in it) or 1)
            if self.y_label == _ACCURACY:
                low, high = axes.get_ylim()
                axes.set_ylim(max(min(low, high - 5), -1), min(max(high, low + 5), 101))
            axes.set(xlabel=self.x_label, ylabel=self.y_label)
            axes.grid(axis="y", alpha=0.3)
            labels = [fill(one_line(name), 40) for name in self.series]
            axes.legend(handles, labels, loc="upper center", bbox_to_anchor=(0.5, -0.18), ncols=2, frameon=False)
            figure.savefig(file := io.BytesIO(), format=kind, bbox_inches="tight", metadata=_UNDATED[kind])
        return file.getvalue()


def save_figures(report: Report, folder: Path) -> list[Path]:
    folder.mkdir(parents=True, exist_ok=True)
    paths: list[Path] = []
    for number, chart in enumerate(charts(report), 1):
        name = "-".join(re.findall(r"[a-z0-9]+", chart.title.lower()))[:100]
        name += f"-{number}" if folder / f"{name}.svg" in paths else ""
        for kind in ("svg", "pdf"):
            paths.append(folder / f"{name}.{kind}")
            replace_file(paths[-1], [chart.draw(kind)])
    return paths


def _mark(tally: Tally) -> list[float]:
    accuracy, interval = tally.accuracy(tally.scores)
    return [100 * y for y in (accuracy, *interval)]


def against_compute(tallies: dict[str, Tally], suffix: str = "") -> Chart:
    """A point for each of these graded methods, by its name, and a curve for a vote over each count of its samples."""
    series: dict[str, list[Point]] = {}
    for name, tally in tallies.items():
        if counted := tally.totals["counted"]:
            series[name] = [(tally.totals["flops"] / counted / 1e9, *_mark(tally))]
        if curve := tally.by_samples.values():
            series[f"{name}, maj@k"] = [(it["flops"] / 1e9, 100 * it["maj"]) for it in curve]
    return Chart(f"Accuracy against compute{suffix}", "GFLOPs per question", _ACCURACY, series, counts=False)


def _accuracy_charts(report: Report, tallies: list[Tally], suffix: str) -> Iterator[Chart]:
    scored = {tally: report.summaries[tally] for tally in tallies if tally.scores}
    if (chart := against_compute({report.names[it]: it for it in scored}, suffix)).series:
        yield chart
    for mode in dict.fromkeys(summary["latency"] for summary in scored.values()):  # they must not share an axis
        series: dict[str, list[Point]] = {
            report.names[it]: [(own["latency_p50"], *_mark(it))] for it, own in scored.items() if own["latency"] == mode
        }
        yield Chart(f"Accuracy against latency{suffix}", f"median seconds, {mode}", _ACCURACY, series, counts=False)


def charts(report: Report) -> Iterator[Chart]:
    for benchmark, tallies in report.benchmarks.items():
        yield from _accuracy_charts(report, tallies, f": {benchmark}" if len(report.benchmarks) > 1 else "")
    series: dict[str, list[Point]]
    for tally in report.tallies:  # a chart each, since the methods' rewards have different scales
        if rewards := tally.reward_by_step:
            yield Chart(
                f"Reward by step: {tally.label}", "step", "mean reward", {tally.label: list(enumerate(rewards, 1))}
            )
        if curve := tally.by_samples.items():
            series = {f"{name}@k": [(k, 100 * it[name]) for k, it in curve] for name in ("pass", "maj")}
            yield Chart(f"Accuracy by samples: {tally.label}", "samples, k", _ACCURACY, series)
        series = {}
        for cycle, means in tally.cycles.items():
            for name, mean in means.items():
                series.setdefault(name, []).append((cycle, mean))
        if series:
            yield Chart(f"Progress by cycle: {tally.label}", "cycle", "mean over the cycle's questions", series)
