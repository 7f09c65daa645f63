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

from latentfuse.answers.numerals import COMMAND, FRACTION, close, has_factors, number, scale, wording
from latentfuse.answers.phrases import counted, in_figures, without_notes
from latentfuse.answers.shapes import brackets, items, truth, unconditional

CPU_SECONDS = 2.5  # for one comparison; processor time, so that a busy machine gives the same verdicts
_LONGEST_PHRASE = 400  # characters; the words of a longer answer are not interpreted
_DECIMAL = re.compile(r"-?\d+(?:\.\d+)?")
_ASKED_UNIT = re.compile(r"\nGive the answer in \$([^$\n]+)\$\.\Z")  # as the loader ends a SciBench question
_NAMED_UNIT = re.compile(r"\\(?:text|mathrm|mbox|rm|mu|circ|Omega|AA|%)")


def equivalent(gold: str, answer: str, tolerance: float = 0.0, question: str = "") -> bool | None:
    """Whether `answer` equals `gold`, or None if that took too long. `tolerance` is relative. Safe on any thread.

    The `question` may name the unit: quarters, dozens, or a product of symbols such as `m l^2`.
    """
    if wording(gold) == wording(answer):
        return True
    if _DECIMAL.fullmatch(gold) and _DECIMAL.fullmatch(answer):  # most pairs
        return _same_number(gold, answer, tolerance)
    if truth(gold) is not None or truth(answer) is not None:
        return truth(gold) == truth(answer)
    if brackets(gold) and brackets(answer):
        return brackets(gold) == brackets(answer)
    if max(len(gold), len(answer)) <= _LONGEST_PHRASE:
        if (unconditional(gold) == gold) != (unconditional(answer) == answer):  # two conditions may differ
            gold, answer = unconditional(gold), unconditional(answer)
        units = f"{question} {gold if '(' in gold else ''}"
        gold, answer = (without_notes(counted(text, units)) for text in (gold, answer))
        if not re.search(r"[,;] ", gold + answer):  # beside a list, "3 and 1/2" is a list
            expected, given = in_figures(gold), in_figures(answer)
            if expected is None or given is None:
                return False
            gold, answer = expected, given
    if all(re.fullmatch(r"[^\W\d]{4,}(?: [^\W\d]+)*", wording(text)) for text in (gold, answer)):
        return wording(gold) == wording(answer)  # as products of letters, anagrams would be equal
    asked = _ASKED_UNIT.search(question)
    return _same_value(gold, answer, tolerance, asked[1] if asked else "")


def _same_value(gold: str, answer: str, tolerance: float, unit: str) -> bool | None:
    if re.match(rf"-?(?:{FRACTION})", gold) and number(gold) is None and has_factors(gold) and not unit:
        return _by_algebra(gold, answer, 0.0, "")  # the x of `1/2 x` is no unit
    symbols = "" if _NAMED_UNIT.search(unit) else unit
    letters = re.findall(r"[a-zA-Z]+", re.sub(rf"{COMMAND}|\d[eE][-+]?\d|x ?10", " ", f"{gold} {answer}"))
    if symbols and letters and all(len(word) <= 3 or word in symbols for word in letters):
        return _by_algebra(gold, answer, tolerance, symbols)
    ordered = re.fullmatch(r"\((.*)\)", gold)
    golds, answers = items(ordered[1] if ordered else gold), items(answer)
    named = "=" in gold and "=" in answer  # the names pair the values, which is left to algebra
    if len(golds) == len(answers) > 1 and not named and _all_numbers(golds + answers, bool(tolerance)):
        if not ordered and len(set(re.findall(r"(\w) ?=", gold))) < 2:
            golds, answers = (sorted(it, key=lambda text: number(text, True) or 0) for it in (golds, answers))
        return all(_same_number(*pair, tolerance) for pair in zip(golds, answers, strict=True))
    if _all_numbers([gold, answer], bool(tolerance or unit)):
        return _same_number(gold, answer, tolerance)
    return _by_algebra(gold, answer, tolerance, symbols)


def _all_numbers(texts: list[str], any_unit: bool) -> bool:
    return all(number(text, any_unit) is not None for text in texts)


def _same_number(gold: str, answer: str, tolerance: float) -> bool:
    expected, given = number(gold, any_unit=True), number(answer, any_unit=True)
    assert expected is not None and given is not None
    # 35% is right for both 35 and 0.35, and 2 million for both 2 and 2,000,000.
    shift = scale(answer) - scale(gold)
    readings = [(expected, given)] if not (shift and scale(gold) and scale(answer)) else []
    if shift:
        readings.append((expected.scaleb(scale(gold)), given.scaleb(scale(answer))))
    rounded = tolerance or re.search(r"\.\d", f"{gold} {answer}")  # 2007/2008 is not 2008/2009
    return any(close(*pair, tolerance) if rounded else pair[0] == pair[1] for pair in readings)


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
def _by_algebra(gold: str, answer: str, tolerance: float, unit: str) -> bool | None:
    child = _idle.get()
    try:
        return child.ask(gold, answer, tolerance, unit)
    finally:
        _idle.put(child)


_idle: queue.LifoQueue[_Child]
_make_children()
os.register_at_fork(after_in_child=_make_children)
