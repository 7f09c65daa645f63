"""Draws docs/speed.svg from the README's table: python bench/charts.py"""

import re
from pathlib import Path
from typing import Any

from matplotlib import rc_context
from matplotlib.figure import Figure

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


if __name__ == "__main__":
    with rc_context(STYLE):
        figure = Figure((7.5, 3.4), layout="constrained")
        speed(figure.subplots())
        figure.savefig(ROOT / "docs" / "speed.svg", metadata={"Date": None, "Creator": None})
