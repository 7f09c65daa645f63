"""What the scheduler runs: the life cycle of every request, and the two that need no token back."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.batch import Batch
from latentfuse.runtime.cache import NO_SLOTS, Cache
from latentfuse.runtime.context import Context
from latentfuse.runtime.step import Step
from latentfuse_kernels.arguments import Ints

Result = TypeVar("Result")


class Request(Generic[Result]):
    """Work on top of a context. It is admitted, scheduled step by step, and released when done or preempted."""

    phase = ""
    label = ""  # its question, for profiles
    reserve = 0  # the slots beyond its context's that it needs to make progress

    def __init__(self, context: Context) -> None:
        self.context = context
        self.cache: Cache = context.cache
        self.on_done: Callable[[Any], None] | None = None
        self.done = False
        self._lineage = context.lineage()
        self._table = NO_SLOTS  # the context's slots, while admitted
        self._unfilled: list[tuple[Context, int]] = []

    def __await__(self) -> Generator[Self, Result, Result]:
        return (yield self)

    def finish(self, outcome: Result | Exception) -> None:
        self.done = True
        callback, self.on_done = self.on_done, None
        if callback:
            callback(outcome)

    def admit(self, headroom: int) -> bool:
        """Pin the context and give it slots, if `headroom` more are then left."""
        for node, _ in self._lineage:
            self.cache.pin(node.residence)
        missing = [max(used - len(node.residence.slots), 0) for node, used in self._lineage]
        if not self.cache.has_room(sum(missing) + self.reserve + headroom):
            self._unpin()
            return False
        for (node, _), count in zip(self._lineage, missing, strict=True):
            if count:
                node.residence.slots = np.concatenate([node.residence.slots, self._take(count)])
        self._table = np.concatenate([NO_SLOTS, *(node.residence.slots[:used] for node, used in self._lineage)])
        self._unfilled = [(node, used) for node, used in self._lineage if node.residence.computed < used]
        return True

    def release(self) -> None:
        """Give up the pool, keeping what is needed to go on later."""
        self.cache.give(self.forget())
        self._unpin()

    def forget(self) -> Ints | list[int]:
        """Stop using the slots that it took for its own rows, and return them."""
        return NO_SLOTS

    def rows_wanted(self) -> int:
        return sum(max(used - node.residence.computed, 0) for node, used in self._unfilled)

    def growth(self) -> int:
        """The slots to keep free for it when another request is admitted."""
        return self.reserve

    def schedule(self, batch: Batch) -> bool:
        """Add what fits to the batch. False if the pool has no slots for its next rows."""
        while self._unfilled:
            node, used = self._unfilled[0]
            first = node.residence.computed
            if first >= used:
                del self._unfilled[0]
            elif not batch.room:
                return True
            else:
                # A step writes all its KV before it attends, so later rows of the batch can read these.
                node.residence.computed = last = min(used, first + batch.room)
                self._filling(len(batch), node.start + first, last - first)
                batch.add(node.inputs[first:last], self._table[: node.start + last])
        return self._schedule_own(batch)

    def launched(self, step: Step | None) -> None:
        """Take what it needs from the step that it was scheduled for; None if that had no rows."""

    def _filling(self, row: int, position: int, count: int) -> None:
        pass

    def _schedule_own(self, batch: Batch) -> bool:
        return True

    def _take(self, count: int) -> Ints:
        slots = self.cache.take(count)
        assert slots is not None
        return slots

    def _unpin(self) -> None:
        for node, _ in self._lineage:
            node.residence.pins -= 1


class Prefill(Request[Result]):
    """Compute a context, then answer with `result(slots, hidden states from position hidden_from on)`."""

    phase = "prefill"

    def __init__(self, context: Context, result: Callable[[Ints, list[Tensor]], Result], hidden_from: int) -> None:
        super().__init__(context)
        self._result, self._hidden_from = result, hidden_from
        self._rows: list[tuple[int, int, int]] = []
        self._hidden: dict[int, Tensor] = {}  # by position; rows computed again after an eviction replace them

    def _filling(self, row: int, position: int, count: int) -> None:
        if position >= self._hidden_from:
            self._rows.append((row, position, count))

    def forget(self) -> Ints:
        self._rows.clear()
        return NO_SLOTS

    def launched(self, step: Step | None) -> None:
        for row, position, count in self._rows:
            assert step is not None
            self._hidden = {start: states for start, states in self._hidden.items() if start < position}
            self._hidden[position] = step.hidden[row : row + count].clone()
        self._rows.clear()
        if not self._unfilled:
            self.finish(self._result(self._table, list(self._hidden.values())))


@dataclass(frozen=True)
class Scores:
    """For G candidates of n rows. On a GPU these are still being computed: reading a value waits for them."""

    top_logprobs: Tensor  # [G, n, top_k], best first
    top_ids: Tensor  # [G, n, top_k]
    logits: Tensor | None = None  # [G, n, vocabulary], if asked for
    hidden_states: Tensor | None = None  # [G, n, hidden], if asked for

    @property
    def confidence(self) -> Tensor:
        """[G]: minus the mean of the top log-probabilities, over all n rows."""
        return -self.top_logprobs.mean((1, 2))


class Score(Request[Scores]):
    """Candidates continue one context side by side, each in slots of its own for as long as its rows run."""

    phase = "score"

    def __init__(self, context: Context, candidates: Tensor, top_k: int, logits: bool, hidden_states: bool) -> None:
        super().__init__(context)
        self._candidates, self._top_k = candidates, top_k
        self._wants = {"logits": logits, "hidden_states": hidden_states}
        self.reserve = candidates.shape[1]
        self._total = len(candidates) * self.reserve
        self._held: list[Ints] = []
        self.forget()

    def forget(self) -> Ints:
        slots, self._held = np.concatenate([NO_SLOTS, *self._held]), []
        self._scheduled = self._collected = 0  # rows, candidate by candidate
        self._parts: list[dict[str, Tensor]] = []
        return slots

    def rows_wanted(self) -> int:
        return super().rows_wanted() + self._total - self._scheduled

    def _schedule_own(self, batch: Batch) -> bool:
        self._first_row, self._first_output = len(batch), len(batch.outputs)
        while batch.output_room and self._scheduled < self._total:
            candidate, first = divmod(self._scheduled, self.reserve)
            if first == 0:
                if not self.cache.has_room(self.reserve):
                    return self._scheduled > self._collected
                self._held.append(self._take(self.reserve))
            last = min(self.reserve, first + batch.output_room)
            table = np.concatenate([self._table, self._held[-1][:last]])
            batch.add(self._candidates[candidate, first:last], table, outputs=last - first)
            self._scheduled += last - first
        return True

    def launched(self, step: Step | None) -> None:
        count, self._collected = self._scheduled - self._collected, self._scheduled
        if step is None or not count:
            return
        outputs = slice(self._first_output, self._first_output + count)
        logprobs, ids = step.top(self._top_k)
        part = {"top_logprobs": logprobs[outputs], "top_ids": ids[outputs]}
        if self._wants["logits"]:
            part["logits"] = step.logits[outputs].clone()
        if self._wants["hidden_states"]:
            part["hidden_states"] = step.hidden[self._first_row : self._first_row + count].to(torch.float32, copy=True)
        self._parts.append(part)
        # The device runs steps in order, so the next one can already have the finished candidates' slots.
        while len(self._held) > (self._scheduled % self.reserve > 0):
            self.cache.give(self._held.pop(0))
        if self._scheduled == self._total:
            if len(self._parts) > 1:
                part = {name: torch.cat([each[name] for each in self._parts]) for name in part}
            self.finish(Scores(**{name: rows.unflatten(0, (-1, self.reserve)) for name, rows in part.items()}))
