"""A worker in another process: the calls that it takes, the replies that it gives, and what carries them."""

from __future__ import annotations

import pickle
import traceback
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, Protocol

from latentfuse.evaluation.run.worker import Worker, disk_is_full, message

Call = tuple[Any, ...]  # "start", "begin", "next_wave" or "solve", and then its arguments

_KINDS = (KeyboardInterrupt, ValueError, OSError, MemoryError, FloatingPointError)  # the command tells these apart


class Reply(NamedTuple):
    """A call has any number of answers, and then one other reply, which ends it."""

    kind: Literal["answer", "returned", "raised", "lost"]
    value: Any  # a question's index and outcome; the call's result; a Raised; or how the worker was lost


class Transport(Protocol):
    """Keeps a `Host` in each of its seats, which are numbered from 0. A host takes one call at a time."""

    device: str  # cpu or cuda
    neighbours: int  # the most workers that share one machine's memory

    def start(self, seat: int) -> None: ...

    def send(self, seat: int, call: Call) -> None:
        """A dead host raises nothing here. Its reply is "lost"."""

    def receive(self, seats: Collection[int]) -> Iterator[tuple[int, Reply]]:
        """The next reply of each seat that has one. It waits a second at most."""

    def stop(self, seat: int) -> None:
        """Kills the host, and frees what it held."""


@dataclass(frozen=True)
class Raised:
    """An exception as text, since a user's own need not survive pickling."""

    kind: type[BaseException]
    text: str
    notes: list[str]
    traceback: str

    @classmethod
    def of(cls, error: BaseException) -> Raised:
        kind = next((kind for kind in _KINDS if isinstance(error, kind)), RuntimeError)
        text = message(error, named=not isinstance(error, kind))
        return cls(kind, text, list(getattr(error, "__notes__", ())), "".join(traceback.format_exception(error)))

    def error(self) -> BaseException:
        error = self.kind(self.text)
        error.__notes__, error.__cause__ = self.notes, Exception(f"in a worker:\n{self.traceback}")
        return error


class Host:
    def serve(self, call: Call) -> Iterator[Reply]:
        name, *arguments = call
        try:
            if name == "solve":
                yield from (Reply("answer", answer) for answer in self.worker.solve(*arguments))
            last = Reply("returned", None if name == "solve" else getattr(self, name)(*arguments))
        except (Exception, KeyboardInterrupt) as error:
            # `solve` keeps a question's errors to that question, so any other means that the engine is broken.
            broken = name == "solve" and isinstance(error, Exception) and not disk_is_full(error)
            last = Reply("lost", message(error)) if broken else Reply("raised", Raised.of(error))
        yield last

    def start(self, *arguments: Any) -> dict[str, Any]:
        self.worker = Worker(*arguments)
        return self.worker.describe()

    def begin(self, pickled: bytes) -> None:
        try:
            arguments = pickle.loads(pickled)
        except ImportError as error:
            raise ValueError(f"a worker cannot import the method: {error}; install it on every node") from error
        self.worker.begin(*arguments)

    def next_wave(self, *arguments: Any) -> range:
        return self.worker.next_wave(*arguments)
