"""Shows a method's progress on standard error: a bar on a terminal, and a line now and then in a log."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeElapsedColumn, TimeRemainingColumn

from latentfuse.console import console

_LOG_SECONDS = 10
_ERRORS_SHOWN = 5


@contextmanager
def progress(label: str, total: int, done: int) -> Iterator[Callable[[dict[str, Any]], None]]:
    """Yields the function to call with each record or failure."""
    bar = Progress(
        TextColumn("{task.description}", markup=False),
        BarColumn(),
        MofNCompleteColumn(),
        TimeElapsedColumn(),
        TimeRemainingColumn(),
        console=console,
        refresh_per_second=1,  # drawing takes the interpreter from the engine
        disable=not console.is_terminal,
    )
    task = bar.add_task(label, total=total, completed=done)
    failures, logged = 0, -float(_LOG_SECONDS)

    def log() -> None:
        nonlocal logged
        if bar.disable and (done == total or time.monotonic() - logged >= _LOG_SECONDS):
            logged = time.monotonic()
            console.print(f"{label}: {done:,}/{total:,} done")

    def advance(record: dict[str, Any]) -> None:
        nonlocal done, failures
        done += 1
        bar.advance(task)
        if "error" in record and (failures := failures + 1) <= _ERRORS_SHOWN:
            console.print(f"{label}: question {record['id']!r} failed: {record['error']}", style="red")
        log()

    log()
    with bar:
        yield advance
