"""A row on its way to being a problem, and what the user is told about rows whose gold answer is in doubt."""

from __future__ import annotations

import logging
from dataclasses import dataclass

from latentfuse.evaluation.settings import InputError
from latentfuse.question import Turn

logger = logging.getLogger("latentfuse")

_MOST_DAMAGED = 0.25  # of a file's golds. More than that is a fault of the file, or of how it is read
_MOST_EXPLAINED, _MOST_NAMED = 10, 100  # rows in one notice


@dataclass(slots=True)
class Entry:
    place: str
    id: str
    text: str
    gold: str
    choices: tuple[str, ...] = ()
    labels: tuple[str, ...] = ()  # the file's own names for the choices, in capitals, if it has any
    tolerance: float = 0.0
    typed_index: bool = False  # the gold is an integer and the choices are strings, so it is not one of them
    remark: str = ""  # for the user: why there is no gold, or what is odd about it
    damaged: bool = False
    history: tuple[Turn, ...] = ()

    def leave_ungraded(self, why: str, *, damaged: bool = False) -> None:
        """A `damaged` gold is no answer at all. Any other is an answer that no response can be compared with."""
        self.remark, self.gold, self.damaged = f"the answer {why}", "", damaged


def report_golds(name: str, entries: list[Entry], unread_columns: list[str]) -> None:
    """Names the rows that will not be graded and those in doubt. Stops if the file's golds are of no use."""
    graded = sum(bool(entry.gold) for entry in entries)
    ungraded = [entry for entry in entries if not entry.gold]
    unusable = [entry for entry in ungraded if entry.remark]
    damaged = [entry for entry in unusable if entry.damaged]
    if len(damaged) > _MOST_DAMAGED * (graded + len(unusable)):
        raise InputError(f"{name}, {damaged[0].place}: {damaged[0].remark}")
    if unusable and not graded:
        raise InputError(f"{name}, {unusable[0].place}: {unusable[0].remark}")
    if graded:
        _notice(f"{name}: {len(ungraded):,} of {len(entries):,} questions will be answered but not graded", ungraded)
    elif unread_columns:
        found = f"{', '.join(unread_columns):.300}"
        logger.warning("%s: no question will be graded; if one of %s holds answers, pass --gold-column", name, found)
    _notice(f"{name}: check these questions, which will be graded", [it for it in entries if it.gold and it.remark])


def _notice(heading: str, entries: list[Entry]) -> None:
    if not entries:
        return
    entries = sorted(entries, key=lambda entry: not entry.remark)
    lines = [f"{entry.place}: {entry.remark or 'the answer is empty'}" for entry in entries[:_MOST_EXPLAINED]]
    if places := [entry.place for entry in entries[_MOST_EXPLAINED:_MOST_NAMED]]:
        more = f" and {len(entries) - _MOST_NAMED:,} more" if len(entries) > _MOST_NAMED else ""
        lines.append(f"also {', '.join(places)}{more}")
    logger.warning("%s:\n  %s", heading, "\n  ".join(lines))
