"""Who may use an engine now: threads take turns, and nothing touches the scheduler in the middle of a step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from latentfuse.runtime.scheduler import Scheduler


class _Thread(threading.local):
    inside = False  # it holds the lock, or is about to
    stepping = False


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        device = scheduler.runner.device
        self._gpu = device.index if device.type == "cuda" else -1  # for which torch.cuda.device does nothing
        self._lock, self._next = threading.RLock(), threading.Lock()
        self._thread = _Thread()
        self._postponed: list[Callable[[], None]] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        """A lock alone would go straight back to the thread that dropped it, and the others' calls would wait."""
        thread, outer = self._thread, self._thread.inside
        try:
            thread.inside = True
            if not outer:
                with self._next, self._lock:  # the thread that just left now stands behind the one that waits
                    pass
            with self._lock, torch.cuda.device(self._gpu):
                yield
        finally:
            thread.inside = outer

    def step(self) -> None:
        if self._thread.stepping:
            raise RuntimeError("an objective, `process` or `on_text` cannot call the engine that is running it")
        try:
            self._thread.stepping = True
            self.scheduler.step()
        finally:
            self._thread.stepping = False
            while self._postponed:
                self._postponed.pop()()

    def between_steps(self, action: Callable[[], None]) -> None:
        """For cleaning up after a stream, which the garbage collector can close at any moment."""
        if self._thread.stepping:
            self._postponed.append(action)
        else:
            with self.turn():
                action()
