"""Where the time goes: NVTX ranges always, and a Perfetto timeline on request."""

import json
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import Any

import nvtx
import torch

from latentfuse.runtime.execute.step import Mark, Step
from latentfuse.runtime.schedule.request import Request

DOMAIN = "latentfuse"
NAMED_IN_A_STEP = 4


class Timeline:
    def __init__(self) -> None:
        self.phase_seconds: Counter[str] = Counter()  # of the last recording
        self._count = 0
        self._origin: Mark | None = None  # set while recording
        self._events: list[dict[str, Any]] = []
        self._steps: list[tuple[Mark, Mark, Counter[str], int]] = []
        self._tracks: dict[str, int] = {}

    @contextmanager
    def step(self, members: list[tuple[Request[Any], int]]) -> Iterator[Callable[[Step], None]]:
        """Surrounds a step's launch, so that a profiler ties its graph or kernels to these names."""
        self._count += 1
        names = ", ".join(f"{request.label} {request.phase}" for request, _ in members[:NAMED_IN_A_STEP])
        more = f" and {len(members) - NAMED_IN_A_STEP} more" if len(members) > NAMED_IN_A_STEP else ""

        def record(step: Step) -> None:
            if self._origin:
                rows: Counter[str] = Counter()
                for request, count in members:
                    rows[request.phase] += count
                self._steps.append((step.began, step.ended, +rows, self._count))

        with nvtx.annotate("step", domain=DOMAIN, payload=self._count), nvtx.annotate(names + more, domain=DOMAIN):
            yield record

    def span(self, track: str, name: str, start: float, end: float, **details: Any) -> None:
        """Add a bar, with times from `time.perf_counter`."""
        if self._origin:
            thread = self._tracks.setdefault(track, len(self._tracks) + 1)
            times = {"ts": (start - self._origin.host_time) * 1e6, "dur": (end - start) * 1e6}
            self._events.append({"ph": "X", "pid": 1, "tid": thread, "name": name, **times, "args": details})

    @contextmanager
    def record(
        self, path: Path, device: torch.device, turn: Callable[[], AbstractContextManager[None]]
    ) -> Iterator[None]:
        """`turn` keeps other threads' steps out, and makes the engine's GPU the current one."""
        if self._origin:
            raise RuntimeError("this engine is already being profiled; profiles cannot overlap")
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("w", encoding="utf-8") as file:  # fails before the work, not after it
            with turn():
                Mark(device).wait()
                self._origin = origin = Mark(device)
                self._events, self._steps, self._tracks = [], [], {"steps": 0}
            try:
                yield
            finally:
                with turn():
                    self._add_steps(origin)
                    events, self._origin, self._events, self._steps = self._events, None, [], []
                names = [
                    {"ph": "M", "pid": 1, "tid": thread, "name": "thread_name", "args": {"name": track}}
                    for track, thread in self._tracks.items()
                ]
                json.dump({"traceEvents": names + events}, file)

    def _add_steps(self, origin: Mark) -> None:
        """A step's time on the device is split among its phases by their rows."""
        self.phase_seconds = Counter()
        for began, ended, rows, number in self._steps:
            start, seconds = origin.host_time + began.since(origin), ended.since(began)
            self.span("steps", " + ".join(sorted(rows)), start, start + seconds, step=number, rows=dict(rows))
            self.phase_seconds.update({phase: seconds * count / rows.total() for phase, count in rows.items()})
        self.phase_seconds["between steps"] += time.perf_counter() - origin.host_time - self.phase_seconds.total()  # type: ignore[assignment]


class Clock:
    """One question's time, split by what it was last seen doing."""

    def __init__(self, timeline: Timeline, label: str) -> None:
        self.label = label
        self.seconds: dict[str, float] = {}
        self._timeline = timeline
        self._phase: str | None = None
        self._since = 0.0
        self._range: Any = None
        self._turns: Counter[str] = Counter()

    def switch(self, phase: str | None) -> None:
        if phase == self._phase:
            return
        now = time.perf_counter()
        if self._phase is not None:
            self.seconds[self._phase] = self.seconds.get(self._phase, 0.0) + now - self._since
            self._timeline.span(self.label, self._phase, self._since, now, step=self._turns[self._phase])
            nvtx.end_range(self._range)
        if phase is not None:
            self._turns[phase] += 1
            self._range = nvtx.start_range(f"{self.label} {phase} {self._turns[phase]}", domain=DOMAIN)
        self._phase, self._since = phase, now
