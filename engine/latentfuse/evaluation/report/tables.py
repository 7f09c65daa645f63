"""A table of a report, how its figures are written, and how a terminal shows it."""

from __future__ import annotations

import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from rich.console import Console


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[dict[str, str]]  # by column
    caption: str = ""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in sorted(self.rows, key=len, reverse=True) for name in row))

    @property
    def cells(self) -> list[list[str]]:
        """The header, and then each row, with a cell for every column."""
        names = self.columns
        return [names, *([row.get(name, "") for name in names] for row in self.rows)]


def percent(value: float, interval: tuple[float, float], sign: str = "") -> str:
    middle, low, high = (f"{100 * share:{sign}.1f}" for share in (value, *interval))
    return f"{middle} [{low}, {high}]"


def figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def gigaflops(flops: float) -> str:
    return figure(flops / 1e9)


def one_line(text: str) -> str:
    """With a space for each line break or control character, which would end a row or spoil a file."""
    return "".join(" " if unicodedata.category(it) in ("Cc", "Cs", "Zl", "Zp") else it for it in text)


def print_sections(console: Console, sections: Iterable[Section]) -> None:
    from rich import box
    from rich.table import Column, Table

    for section in sections:
        names, *rows = ([one_line(cell) for cell in row] for row in section.cells)
        columns = [Column(name, justify="right" if at else "left", overflow="fold") for at, name in enumerate(names)]
        table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
        for row in rows:
            table.add_row(*row)
        console.print(f"\n{one_line(section.title)}", style="bold cyan")
        console.print(table)
        if section.caption:
            console.print(section.caption, style="dim")
