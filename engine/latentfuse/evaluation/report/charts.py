"""Lays out the report's charts. The page's template draws them as SVG."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

from latentfuse.evaluation.report.comparison import Report

Point = tuple[float, ...]  # x, y, and perhaps the ends of y's interval


@dataclass
class Axis:
    """Maps values to pixels between round ticks."""

    label: str
    ticks: list[float]
    pixels: tuple[int, int]

    @classmethod
    def over(cls, label: str, values: Sequence[float], pixels: tuple[int, int], whole: bool = False) -> Axis:
        low, high = min(values), max(values)
        rough = (high - low or abs(high) or 1) / 5
        power = 10 ** math.floor(math.log10(rough))
        step = max(next(size * power for size in (1, 2, 5, 10) if size * power >= rough), 1 if whole else 0)
        first, last = math.floor(low / step), math.ceil(high / step)
        return cls(label, [tick * step for tick in range(first, max(last, first + 1) + 1)], pixels)

    def __call__(self, value: float) -> float:
        share = (value - self.ticks[0]) / (self.ticks[-1] - self.ticks[0])
        return round(self.pixels[0] + share * (self.pixels[1] - self.pixels[0]), 1)


@dataclass
class Chart:
    title: str
    x_label: str
    y_label: str
    series: dict[str, list[Point]]
    counts: bool = True  # x counts steps or cycles; otherwise it is a size, and starts at zero
    x: Axis = field(init=False)
    y: Axis = field(init=False)

    def __post_init__(self) -> None:
        points = [point for points in self.series.values() for point in points]
        xs = [point[0] for point in points] + ([] if self.counts else [0])
        self.x = Axis.over(self.x_label, xs, (60, 440), whole=self.counts)
        self.y = Axis.over(self.y_label, [y for point in points for y in point[1:]], (230, 14))


def charts(report: Report) -> Iterator[Chart]:
    scored = {tally.label: summary for tally, summary in report.summaries.items() if summary["accuracy"] is not None}
    for mode in dict.fromkeys(summary["latency"] for summary in scored.values()):  # they must not share an axis
        series: dict[str, list[Point]] = {
            label: [(summary["latency_p50"], *(100 * y for y in (summary["accuracy"], *summary["accuracy_interval"])))]
            for label, summary in scored.items()
            if summary["latency"] == mode
        }
        yield Chart("Accuracy against latency", f"median seconds, {mode}", "accuracy, %", series, counts=False)
    for tally in report.tallies:  # a chart each, since the methods' rewards have different scales
        if rewards := tally.reward_by_step:
            yield Chart("Reward by step", "step", "mean reward", {tally.label: list(enumerate(rewards, 1))})
        series = {}
        for cycle, means in tally.cycles.items():
            for name, mean in means.items():
                series.setdefault(name, []).append((cycle, mean))
        if series:
            yield Chart(f"Progress by cycle: {tally.label}", "cycle", "mean over the cycle's questions", series)
