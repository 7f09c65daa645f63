"""Runs coroutines over the scheduler. Not asyncio: batches form deterministically, and it works in a notebook."""

from __future__ import annotations

from collections import deque
from collections.abc import Awaitable, Coroutine, Generator, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, CancelledError, Future, wait
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

import nvtx

from latentfuse.runtime.execute.modes import Modes
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.tasks.timeline import DOMAIN, Clock
from latentfuse.runtime.tasks.turns import Turns


@dataclass(frozen=True)
class Wait:
    """Suspends a coroutine until a future is done, or until some awaitables have all run side by side."""

    target: Future[Any] | Sequence[Awaitable[Any]]

    def __await__(self) -> Generator[Wait, Any, Any]:
        return (yield self)


class Place:
    """Awaiting it gives numbers that no other await of this job gets, and that do not depend on timing."""

    def __await__(self) -> Generator[Place, tuple[int, ...], tuple[int, ...]]:
        return (yield self)


class _Cancelled(BaseException):
    pass


@dataclass(eq=False)
class _Task:
    coroutine: Coroutine[Any, Any, Any]
    clock: Clock
    index: int  # among the jobs, or among its parent's children
    modes: Modes  # as it left them at its last await
    parent: _Task | None = None
    path: tuple[int, ...] = ()  # tells it from the job's other coroutines: one number for each level of `gather`
    places: int = 0  # how many numbers it has given to `Place` awaits and to children
    request: Request[Any] | None = None
    children: list[_Task] = field(default_factory=list)
    results: dict[int, Any] = field(default_factory=dict)
    closed: bool = False

    def next_place(self) -> tuple[int, ...]:
        self.places += 1
        return (*self.path, self.places)

    def advance(self, value: Any) -> Any:
        awaited = self.coroutine.throw(value) if isinstance(value, Exception) else self.coroutine.send(value)
        while isinstance(awaited, Place):
            awaited = self.coroutine.send(self.next_place())
        self.modes = Modes.current()
        return awaited

    def cancel(self) -> None:
        # Not close() alone, which does not reach into a suspended async generator.
        with suppress(_Cancelled, Exception):
            self.coroutine.throw(_Cancelled())
        self.coroutine.close()


async def _coroutine(awaitable: Awaitable[Any]) -> Any:
    return await awaitable


class Driver:
    """One blocking call's coroutines. Several drivers, nested or on other threads, can share a scheduler."""

    def __init__(self, turns: Turns) -> None:
        self._scheduler, self._turns = turns.scheduler, turns
        self._roots: dict[_Task, None] = {}
        self._ready: deque[tuple[_Task, Any]] = deque()
        self._futures: dict[_Task, Future[Any]] = {}
        self._finished: deque[tuple[int, Any]] = deque()

    def run(
        self, jobs: Iterator[tuple[Coroutine[Any, Any, Any], Clock]], concurrency: int
    ) -> Iterator[tuple[int, Any]]:
        """Yield each job's index and its result or exception, as it finishes."""
        numbered, running = enumerate(jobs), nvtx.start_range("run", domain=DOMAIN)
        try:
            while True:
                while len(self._roots) < concurrency and (job := next(numbered, None)):
                    task = _Task(*job[1], index=job[0], modes=Modes.current())
                    self._roots[task] = None
                    self._ready.append((task, None))
                if not self._roots:
                    return
                with self._turns.turn():
                    idle = not self._advance()
                if idle:
                    wait(self._futures.values(), return_when=FIRST_COMPLETED)
                while self._finished:
                    yield self._finished.popleft()
        finally:
            self._turns.between_steps(self._close_all)
            nvtx.end_range(running)

    def _advance(self) -> bool:
        """Resume every coroutine that can go on, or else run a step. False if there is nothing to do but wait."""
        for task in [task for task, future in self._futures.items() if future.done()]:
            future = self._futures.pop(task)
            failure = CancelledError() if future.cancelled() else future.exception()
            self._ready.append((task, failure or future.result()))
        if self._ready:
            while self._ready:
                self._resume(*self._ready.popleft())
        elif self._scheduler.busy:
            self._turns.step()
        else:
            return False
        return True

    def _resume(self, task: _Task, value: Any) -> None:
        if task.closed:
            return
        task.request = None
        task.clock.switch("method")
        try:
            awaited = task.modes.call(task.advance, value)
        except StopIteration as stop:
            self._finish(task, stop.value)
        except Exception as error:
            self._finish(task, error)
        else:
            self._suspend(task, awaited)

    def _suspend(self, task: _Task, awaited: Any) -> None:
        if isinstance(awaited, Request):
            task.request, awaited.label = awaited, task.clock.label
            awaited.on_done = lambda outcome: self._ready.append((task, outcome))
            self._scheduler.submit(awaited)
        elif not isinstance(awaited, Wait):
            self._ready.append((task, TypeError(f"a method can only await its `model`'s calls, not {awaited!r}")))
        elif isinstance(awaited.target, Future):
            self._futures[task] = awaited.target
        else:
            task.results = {}
            task.children = [
                _Task(_coroutine(it), task.clock, index, task.modes, task, task.next_place())
                for index, it in enumerate(awaited.target)
            ]
            self._ready += [(child, None) for child in task.children] or [(task, [])]
        if not task.children or self._phase(task):  # children that are about to start will say what it waits for
            task.clock.switch(self._phase(task) or "wait")

    def _phase(self, task: _Task) -> str | None:
        return task.request.phase if task.request else next(filter(None, map(self._phase, task.children)), None)

    def _finish(self, task: _Task, outcome: Any) -> None:
        self._close(task)
        parent = task.parent
        if parent is None:
            self._finished.append((task.index, outcome))
            return
        parent.results[task.index] = outcome
        if isinstance(outcome, Exception) or len(parent.results) == len(parent.children):
            children, parent.children = parent.children, []
            for child in children:
                self._close(child)
            results, parent.results = [result for _, result in sorted(parent.results.items())], {}
            self._ready.append((parent, outcome if isinstance(outcome, Exception) else results))
        else:
            task.clock.switch(self._phase(parent) or "wait")

    def _close_all(self) -> None:
        for task in list(self._roots):
            self._close(task)
        self._ready.clear()

    def _close(self, task: _Task) -> None:
        task.closed = True
        for child in task.children:
            self._close(child)
        if task.request:
            self._scheduler.cancel(task.request)
        task.request, task.children = None, []
        self._futures.pop(task, None)
        task.modes.call(task.cancel)
        if task in self._roots:
            del self._roots[task]
            task.clock.switch(None)
