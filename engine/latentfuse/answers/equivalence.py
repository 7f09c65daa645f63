"""Decides whether two answers are the same. Algebra runs in a child process, since nothing else can stop it."""

from __future__ import annotations

import atexit
import json
import os
import queue
import re
import subprocess
import sys
from contextlib import suppress
from functools import lru_cache

from latentfuse.answers.numerals import close, number, scale, wording

CPU_SECONDS = 2.5  # for one comparison; processor time, so that a busy machine gives the same verdicts


def equivalent(gold: str, answer: str, tolerance: float = 0.0) -> bool | None:
    """Whether `answer` equals `gold`, or None if that took too long. `tolerance` is relative. Safe on any thread."""
    if wording(gold) == wording(answer):
        return True
    if all(re.fullmatch(r"[^\W\d]{4,}(?: [^\W\d]+)*", wording(text)) for text in (gold, answer)):
        return False  # as products of letters, anagrams would be equal
    expected, given = number(gold, any_unit=tolerance > 0), number(answer, any_unit=tolerance > 0)
    if expected is None or given is None:
        return _by_algebra(gold, answer, tolerance)
    # 35% is right for both 35 and 0.35, and 2 million for both 2 and 2,000,000.
    scaled = close(expected.scaleb(scale(gold)), given.scaleb(scale(answer)), tolerance)
    return scaled or (not (scale(gold) and scale(answer)) and close(expected, given, tolerance))


class _Child:
    """A math-verify process, started at first use and again after each time limit."""

    def __init__(self) -> None:
        self.process: subprocess.Popen[str] | None = None

    def ask(self, *request: object) -> bool | None:
        try:
            if self.process is None or self.process.poll() is not None:
                self.start()
            assert self.process and self.process.stdin and self.process.stdout
            print(json.dumps(request), file=self.process.stdin, flush=True)
            line = self.process.stdout.readline()
        except BaseException:  # an interrupted exchange would answer the next request
            self.stop()
            raise
        if not line:
            self.stop()
        return json.loads(line) if line else None

    def start(self) -> None:
        self.stop()
        # Not multiprocessing, which would import the user's script again. Its own session keeps Ctrl-C away.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "latentfuse.answers.algebra", str(CPU_SECONDS)],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(str(path) for path in sys.path if path)},
            start_new_session=True,
        )
        assert self.process.stdout
        if not self.process.stdout.readline():
            raise RuntimeError("the math-verify process did not start; its error is printed above")

    def stop(self) -> None:
        if self.process is not None:
            with suppress(BrokenPipeError), self.process as process:
                process.kill()
            self.process = None


def _make_children() -> None:
    """Two, so that a vote never waits for a slow grade. A forked process needs its own."""
    global _idle
    _idle = queue.LifoQueue()
    for child in (_Child(), _Child()):
        _idle.put(child)


@atexit.register
def _stop_children() -> None:
    for child in list(_idle.queue):
        child.stop()


@lru_cache(maxsize=4096)
def _by_algebra(gold: str, answer: str, tolerance: float) -> bool | None:
    child = _idle.get()
    try:
        return child.ask(gold, answer, tolerance)
    finally:
        _idle.put(child)


_idle: queue.LifoQueue[_Child]
_make_children()
os.register_at_fork(after_in_child=_make_children)
