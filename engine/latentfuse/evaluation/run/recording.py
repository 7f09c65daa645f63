"""Grades and writes each answer as it arrives, on a thread of its own, so that the engine never waits."""

from __future__ import annotations

import time
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

from latentfuse.answers import vote
from latentfuse.durable import append, replace_file, sync
from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.grading import grade
from latentfuse.evaluation.report.summary import write_summary
from latentfuse.evaluation.run.folder import RunFolder, json_line, locked, stored_methods, stored_runs

Outcome = dict[str, Any]  # a record's fields from `response` on; or `error` and `traceback`

_GRADE = ("answer", "correct", "status")
_BACKLOG = 4096  # answers that may wait to be graded: bounds the memory, and what a kill can cost


def graded(problem: Problem, outcome: Outcome) -> dict[str, Any]:
    """The fields that grading gives. A sample's `vote` is the first sample that has an equivalent answer."""
    fields = vars(grade(problem, outcome["response"], outcome["finish_reason"]))
    if not (samples := outcome.get("samples")):
        return fields
    texts, cut_off = [it["response"] for it in samples], [it["finish_reason"] == "length" for it in samples]
    votes = zip(samples, vote(texts, problem.choices, cut_off, problem.text).result().groups, strict=True)
    return fields | {"samples": [it | graded(problem, it) | {"vote": group} for it, group in votes]}


class Recorder:
    """Failures go to errors.jsonl, so that the next attempt runs them again."""

    def __init__(
        self, folder: RunFolder, problems: Sequence[Problem], on_record: Callable[[dict[str, Any]], None]
    ) -> None:
        self.folder, self.problems, self.on_record = folder, problems, on_record
        self.failed: set[int] = set()
        folder.prepare_to_append()
        self._last = time.perf_counter()
        self._broken = False

    def record(self, outcomes: Iterable[tuple[int, Outcome]]) -> None:
        """Returns when all are on disk."""
        writes: deque[Future[None]] = deque()
        # Leaving the pool waits for it, so Ctrl-C keeps the answers that are still being graded.
        with ThreadPoolExecutor(1, "latentfuse-record") as pool:
            for index, outcome in outcomes:
                # `elapsed` adds up to the run's wall time, over any number of attempts.
                self._last, previous = time.perf_counter(), self._last
                outcome = outcome | {"elapsed": round(self._last - previous, 6)}
                writes.append(pool.submit(self._write, index, outcome))
                while writes and (writes[0].done() or len(writes) > _BACKLOG):
                    writes.popleft().result()
            for pending in writes:
                pending.result()
        sync(self.folder.samples)

    def _write(self, index: int, outcome: Outcome) -> None:
        if self._broken:  # nothing may follow half a line
            return
        self._broken, problem = True, self.problems[index]
        record = {"id": problem.id, "index": index, "question": problem.text}
        if "error" in outcome:
            record |= outcome
            self.failed.add(index)
            append(self.folder.errors, json_line(record))
        else:
            record |= {"choices": problem.choices, "gold": problem.gold, "tolerance": problem.tolerance}
            record |= {name: value for name in ("history", "subject", "level") if (value := getattr(problem, name))}
            if vectors := outcome.pop("safetensors", None):  # first, so that no record lacks its file
                self.folder.latents(index).parent.mkdir(exist_ok=True)
                replace_file(self.folder.latents(index), [vectors])
            grades = graded(problem, outcome)
            record |= {name: grades[name] for name in _GRADE} | outcome | grades
            append(self.folder.samples, json_line(record))
        self._broken = False
        self.on_record(record)


def grade_again(directory: Path) -> int:
    """Grades a stored run's responses with this release's grader. Returns how many grades changed."""
    changed = 0

    def regraded(record: dict[str, Any]) -> dict[str, Any]:
        nonlocal changed
        problem = Problem(record["id"], record["question"], record["gold"], record["choices"], record["tolerance"])
        new = record | graded(problem, record)
        changed += any(new[name] != record[name] for name in _GRADE)
        return new

    for run in stored_runs(directory):
        folders = [folder for seeds in stored_methods(run) for folder in seeds]
        root = folders[0].path.parent  # where `run` holds its lock
        with locked(root.parent if (root / "results.json").exists() else root):
            for folder in folders:
                folder.results()  # refuses a newer format before anything is rewritten
                folder.rewrite(regraded)
                write_summary(folder)
    return changed
