"""How a method learns from the questions of a run: in waves, each of which reads one snapshot of what it knows."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, Protocol, runtime_checkable

from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Engine
    from latentfuse.runtime.tasks.jobs import Method

Outcomes = Iterator[tuple[int, Solution | Exception]]


@runtime_checkable
class Learner(Protocol):
    def learning(self, folder: Path) -> Learning:
        """Open the state in `folder`, or create it. This needs no model."""


class Learning(ABC):
    """A learner's state, all of it in one folder: any process that sees the folder can take any of these steps.

    Questions are numbered from 0 over the folder's life. If `keep` precedes the writing of a question's record, a
    run killed at any moment resumes by answering those of `next_wave` that have no record, and committing it.
    """

    @property
    def frozen(self) -> bool:
        """Whether it learns nothing, so that a question of a committed wave can be answered again."""
        return False

    @property
    def blank(self) -> bool:
        """Whether the folder is known to hold nothing of value, so that a new run may delete it."""
        return False

    @property
    @abstractmethod
    def done(self) -> int:
        """Questions in the committed waves."""

    @abstractmethod
    def next_wave(self, total: int) -> range:
        """The questions from `done` on that share a snapshot, in a run of `total`. Empty at its end."""

    @abstractmethod
    def begin(self, engine: Engine, total: int) -> None:
        """Raise now whatever would stop a run of `total` questions on this engine later."""

    @abstractmethod
    def snapshot(self, engine: Engine) -> Method:
        """The method that answers the next wave, until `commit`. It loads only what is new since the last snapshot."""

    @abstractmethod
    def keep(self, index: int, solution: Solution) -> Solution:
        """Put on disk what a snapshot's solution teaches, for `commit`, and return the solution without it."""

    def require_kept(self, index: int, trace: dict[str, Any]) -> None:  # noqa: B027
        """Raise if what `keep` stored for this question of the next wave, whose solution had `trace`, is lost."""

    @abstractmethod
    def commit(self, engine: Engine, wave: range) -> None:
        """Learn, in order and in one atomic step, from what was kept of this wave. One process calls it, once."""

    def in_waves(
        self, engine: Engine, questions: Sequence[Question], stream: Callable[[range, Method], Outcomes]
    ) -> Outcomes:
        """What `Engine.stream` calls. `stream` answers some of `questions`, and yields their indices among all."""
        first = self.done
        total = first + len(questions)
        self.begin(engine, total)
        while wave := self.next_wave(total):
            for index, outcome in stream(range(wave.start - first, wave.stop - first), self.snapshot(engine)):
                yield index, outcome if isinstance(outcome, Exception) else self.keep(first + index, outcome)
            self.commit(engine, wave)
