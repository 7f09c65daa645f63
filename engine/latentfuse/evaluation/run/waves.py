"""A run as waves of questions. An ordinary method has one wave. A method that learns reads what earlier ones taught."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator
from itertools import count

from latentfuse.console import console
from latentfuse.evaluation.run.cluster import Cluster
from latentfuse.evaluation.run.folder import RunFolder
from latentfuse.evaluation.run.worker import Worker
from latentfuse.evaluation.settings import InputError
from latentfuse.methods.shared.learning import Learner, Learning

_AFRESH = "or start again with another --output-dir"


def learning_is_due(method: object, folder: RunFolder, total: int) -> bool:
    """Opens a learner's state, before the model loads. It may have a wave to commit though every answer is stored."""
    if not isinstance(method, Learner):
        return False
    answered = {record["index"] for record in folder.records()}
    if not answered:
        _clear_memory(method, folder)
    elif not folder.memory.exists():
        if len(answered) == total:
            console.print(f"{folder.memory} is gone. Every answer is stored, so the run does not need it.")
            return False
        raise InputError(f"{folder.memory} is gone, and the remaining answers depend on it; restore it, {_AFRESH}")
    folder.path.mkdir(parents=True, exist_ok=True)
    learning = method.learning(folder.memory)
    if answered and not learning.frozen:
        _require_in_step(learning, folder, answered, total)
    return bool(learning.next_wave(total))


def _clear_memory(method: Learner, folder: RunFolder) -> None:
    """Makes way for a new run. A memory that no answer was stored from may have been made under other settings."""
    if not folder.memory.exists():
        return
    learning = method.learning(folder.memory)
    if learning.done:
        raise InputError(
            f"{folder.memory} is from a run whose answers are gone; restore {folder.samples.name}, "
            "or move the memory away to start again"
        )
    if learning.blank:
        shutil.rmtree(folder.memory)
    else:
        aside = next(path for number in count(1) if not (path := folder.path / f"unused-memory-{number}").exists())
        folder.memory.rename(aside)
        console.print(f"An earlier attempt left a memory and no answers. That memory is now in {aside}")


def _require_in_step(learning: Learning, folder: RunFolder, answered: set[int], total: int) -> None:
    """Refuses unless the memory has learned from just these records, so that resuming equals an unbroken run."""
    done, wave = learning.done, learning.next_wave(total)
    if done > total or max(answered) >= max(done, wave.stop):
        raise InputError(
            f"{folder.memory} has learned from {done:,} questions, which does not fit the {len(answered):,} answers in "
            f"{folder.samples.name}; restore the memory that belongs to them, {_AFRESH}"
        )
    # A question that failed twice was passed over, and taught nothing. Any other gap is a lost record.
    gaps, noted = set(range(done)) - answered, set(folder.results().get("passed_over", ()))
    if lost := sorted(gaps - noted - folder.failures()):
        raise InputError(
            f"{folder.samples} lacks {len(lost):,} of the answers that the memory has learned from, first at index "
            f"{lost[0]}, and those questions would now find their own answers in it; restore the file, {_AFRESH}"
        )
    if gaps - noted:  # the next attempt replaces errors.jsonl
        folder.update_results(passed_over=sorted(gaps | noted))
    for record in folder.records():
        if record["index"] in wave:
            learning.require_kept(record["index"], record["trace"])


def waves(
    method: object, worker: Worker | Cluster, total: int, missing: list[int], new_failures: Callable[[], set[int]]
) -> Iterator[list[int]]:
    """The questions to answer next. The caller stores all their records before it asks for more."""
    if isinstance(method, Learner):
        waiting = set(missing)
        wave = worker.next_wave(total, None)
        while wave:
            if unanswered := [index for index in wave if index in waiting]:
                yield unanswered
            if new_failures():  # committing now would let a passing fault change every later answer
                console.print(
                    "Stopped, as later answers depend on this wave. A question that fails twice is passed over."
                )
                return
            waiting.difference_update(wave)
            wave = worker.next_wave(total, wave)
        missing = sorted(waiting)  # passed over in an earlier attempt
    if missing:
        yield missing
