"""A run as a sequence of waves. An ordinary method has one; a learner's each read what the earlier ones taught."""

from __future__ import annotations

import shutil
from collections.abc import Callable, Iterator

from latentfuse.console import console
from latentfuse.evaluation.cluster import Cluster
from latentfuse.evaluation.folder import RunFolder
from latentfuse.evaluation.settings import InputError
from latentfuse.evaluation.worker import Worker
from latentfuse.methods.learning import Learner


def learning_is_due(method: object, folder: RunFolder, total: int) -> bool:
    """Opens a learner's state, before the model loads. It may have a wave to commit though every answer is stored."""
    if not isinstance(method, Learner):
        return False
    if folder.memory.exists() and next(folder.records(), None) is None:
        if method.learning(folder.memory).done:
            raise InputError(f"{folder.memory} is from a run whose answers are gone; move it away to start again")
        shutil.rmtree(folder.memory)  # it has learned nothing, and may be from other settings
    folder.path.mkdir(parents=True, exist_ok=True)
    return bool(method.learning(folder.memory).next_wave(total))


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
