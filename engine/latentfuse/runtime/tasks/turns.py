"""Who may use an engine now: threads take turns, and nothing touches the scheduler in the middle of a step."""

import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from latentfuse.runtime.schedule.scheduler import Scheduler


class Turns:
    def __init__(self, scheduler: Scheduler) -> None:
        self.scheduler = scheduler
        device = scheduler.runner.device
        self._gpu = device.index if device.type == "cuda" else -1  # for which torch.cuda.device does nothing
        self._lock = threading.RLock()  # a method may make blocking calls of its own
        self._stepping = False
        self._postponed: list[Callable[[], None]] = []

    @contextmanager
    def turn(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self._gpu):
            yield

    def step(self) -> None:
        """Run one step, which serves every thread's requests. The caller must hold the turn."""
        if self._stepping:
            raise RuntimeError("an objective, `process` or `on_text` cannot call the engine that is running it")
        try:
            self._stepping = True
            self.scheduler.step()
        finally:
            self._stepping = False
            while self._postponed:
                self._postponed.pop(0)()

    def between_steps(self, action: Callable[[], None]) -> None:
        """For cleaning up after a stream, which the garbage collector can close at any moment."""
        with self.turn():
            if self._stepping:
                self._postponed.append(action)
            else:
                action()
