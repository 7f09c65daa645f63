"""Draws the manual's two charts.

python bench/charts.py speed                   # docs/speed.svg, from the README's table
python bench/charts.py accuracy RUN ALONE      # docs/accuracy.svg, from a run and one with --concurrency 1
"""

import re
import sys
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

from latentfuse.evaluation.report.comparison import Report

ROOT = Path(__file__).parents[1]
STYLE = {"svg.fonttype": "none", "svg.hashsalt": "", "axes.spines.top": False, "axes.spines.right": False}


def speed(axes: Any) -> None:
    readme = (ROOT / "README.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (.+?) \| (.+?) \| (.+?) \| \**([\d.]+)x\** \|$", readme, re.MULTILINE)[::-1]
    labels = [f"{work}\n{hardware}, against {peer}" for work, hardware, peer, _ in rows]
    bars = axes.barh(labels, [float(row[3]) - 1 for row in rows], left=1, height=0.6)
    axes.bar_label(bars, [f"{row[3]}x" for row in rows], padding=3)
    axes.set(xscale="log", xlim=(1, None), xlabel="times the peer's speed")
    axes.set_xticks(ticks := [1, 2, 5, 10, 20, 50], map(str, ticks))
    axes.tick_params(axis="y", labelsize=8.5)
    axes.minorticks_off()


def accuracy(axes: Any, run: str, alone: str) -> None:
    latency = {tally.label: summary["latency_p50"] for tally, summary in Report([Path(alone)]).summaries.items()}
    for tally, summary in Report([Path(run)]).summaries.items():
        if tally.label in latency and summary["finished"] == summary["expected"]:
            share, (low, high) = summary["accuracy"], summary["accuracy_interval"]
            spread = [[100 * (share - low)], [100 * (high - share)]]
            axes.errorbar(latency[tally.label], 100 * share, spread, fmt="o", capsize=3, label=tally.label)
    axes.set(xlabel="median seconds a question, alone", ylabel="accuracy, %, with 95% intervals")
    axes.set(xlim=(0, 1.15 * max(latency.values())), ylim=(0, None))
    axes.legend(frameon=False, loc="lower left", ncols=3)


if __name__ == "__main__":
    name, *folders = sys.argv[1:]
    with rc_context(STYLE):
        figure = Figure((7.5, 3.4), layout="constrained")
        {"speed": speed, "accuracy": accuracy}[name](figure.subplots(), *folders)
        figure.savefig(ROOT / "docs" / f"{name}.svg", metadata={"Date": None, "Creator": None})
