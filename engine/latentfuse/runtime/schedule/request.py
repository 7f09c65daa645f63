"""The life cycle of everything that the scheduler runs."""

from collections.abc import Callable, Generator, Iterator, Sequence
from typing import Any, Generic, TypeVar

import numpy as np
from typing_extensions import Self

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.kv.allocator import NO_SLOTS
from latentfuse.runtime.kv.context import Context, Inputs
from latentfuse.runtime.kv.edits import Edit, Reading
from latentfuse.runtime.kv.snapshots import Cursor
from latentfuse_kernels.arguments import Ints

Result = TypeVar("Result")


class Request(Generic[Result]):
    """Work on top of a context. It is admitted, scheduled step by step, and released when done or preempted."""

    phase = ""
    label = ""  # its question, for profiles
    reserve = 0  # the slots beyond its context's that it needs to make progress
    rows_run = 0  # in steps, drafts and recomputed rows included
    outgrown = False  # it has passed LongRoPE's short length, and must be admitted again to change its rotation

    def __init__(self, context: Context, readings: Sequence[Reading] = ()) -> None:
        self.context, self.allocator, self.readings = context, context.allocator, readings
        self.on_done: Callable[[Any], None] | None = None
        self.done = False
        self._lineage = context.lineage()
        self._table = NO_SLOTS  # the context's slots, while admitted
        self._unfilled: list[tuple[Context, int]] = []  # the part of the lineage that has rows to compute
        self._state: Cursor | None = None  # while admitted, in a model with recurrent states
        self._due: list[tuple[Reading, int, int, int]] = []  # what the next step gives them: row, first, end position

    def __await__(self) -> Generator[Self, Result, Result]:
        return (yield self)

    def finish(self, outcome: Result | Exception) -> None:
        self.done = True
        callback, self.on_done = self.on_done, None
        if callback:
            callback(outcome)

    @property
    def length(self) -> int:
        """Of the sequences that it computes."""
        return len(self.context) + self.reserve

    def choose_rotation(self, short_length: int) -> None:
        """Before it is admitted, in a model whose sequences rotate differently once they pass `short_length`."""
        self.context = self.context.rotated(self.length > short_length)
        self._lineage = self.context.lineage()

    def admit(self, headroom: int) -> bool:
        """Pin the context and give it slots, if `headroom` more are then left."""
        if (snapshots := self.allocator.snapshots) and not snapshots.has_room:
            return False
        for node, _ in self._lineage:
            self.allocator.pin(node.allocation)
        missing = [max(used - len(node.allocation.slots), 0) for node, used in self._lineage]
        if not self.allocator.has_room(sum(missing) + self.reserve + headroom):
            self._unpin()
            return False
        for (node, _), count in zip(self._lineage, missing, strict=True):
            if count:
                node.allocation.slots = np.concatenate([node.allocation.slots, self._take(count)])
        self._table = np.concatenate([NO_SLOTS, *(node.allocation.slots[:used] for node, used in self._lineage)])
        self._unfilled = [(node, used) for node, used in self._lineage if node.allocation.computed < used]
        self._state = Cursor(snapshots, self._forks()) if snapshots else None
        return True

    def release(self) -> None:
        """Give up the pool, keeping what is needed to go on later."""
        if self._state:
            self._state.release()
        self.allocator.give(self.forget())
        self._unpin()

    def forget(self) -> Ints | list[int]:
        """Stop using the slots that it took for its own rows, and return them."""
        self._due.clear()
        return NO_SLOTS

    def abandon_steps(self) -> None:
        """Fall back to what is known on the host, after a step broke off."""

    def rows_wanted(self) -> int:
        return sum(max(used - node.allocation.computed, 0) for node, used in self._unfilled)

    def growth(self) -> int:
        """The slots to keep free for it when another request is admitted."""
        return self.reserve

    def schedule(self, batch: Batch) -> bool:
        """Add what fits to the batch. False if the pool has no slots for its next rows."""
        while self._unfilled:
            node, used = self._unfilled[0]
            first = node.allocation.computed
            if first >= used:
                del self._unfilled[0]
            elif not self._catch_up(batch, self._table[: node.start + first]) or not batch.room:
                return True
            else:
                # A step writes all its KV before it attends, so later rows of the batch can read these.
                node.allocation.computed = last = min(used, first + batch.room)
                self._add(batch, node.inputs[first:last], self._table[: node.start + last], node.edits)
        return self._schedule_own(batch)

    def launched(self, step: Step | None) -> None:
        """Take what it needs from the step that it was scheduled for; None if that had no rows."""
        while self._due and step:
            reading, *place = self._due.pop(0)
            reading.take(step.stream(reading.site.point), *place)

    def _schedule_own(self, batch: Batch) -> bool:
        self._catch_up(batch, self._table)
        return True

    def _is_computed(self) -> bool:
        """Whether its whole context has been put in steps, states included."""
        return not self._unfilled and self._has_state(self._table)

    def _forks(self) -> set[int]:
        """The positions from which other requests are likely to go on."""
        return {node.start + used for node, used in self._lineage}

    def _pieces(self, first: int) -> Iterator[tuple[int, Inputs, Sequence[Edit]]]:
        """The runs of its sequence's inputs from position `first` on, each with its position and its edits."""
        for node, used in self._lineage:
            if (skipped := max(first - node.start, 0)) < used:
                yield node.start + skipped, node.inputs[skipped:used], node.edits

    def _has_state(self, table: Ints) -> bool:
        """Whether rows can follow the computed slots `table` at once. With no recurrent states, they always can."""
        return self._state is None or self._state.seek(table)

    def _catch_up(self, batch: Batch, table: Ints) -> bool:
        """As `_has_state`, after adding again as many of the rows since the nearest snapshot as fit."""
        if self._state is None or self._state.seek(table):
            return True
        for start, inputs, edits in self._pieces(self._state.position):
            if (count := min(len(inputs), len(table) - start, batch.room)) <= 0:
                break
            batch.repeated += (rows := range(len(batch), len(batch) + count))
            batch.add(inputs[:count], table[: start + count], edits=edits, long=self.context.long)
            self._state.advance(batch.walks, rows, table[: start + count])
        return self._state.position == len(table)

    def _walk(self, batch: Batch, count: int, table: Ints, advances: bool) -> None:
        """Take the state through the batch's last rows. Unless it `advances`, they leave no mark on it."""
        if self._state:
            walk = self._state.advance if advances else self._state.branch
            walk(batch.walks, range(len(batch) - count, len(batch)), table)

    def _add(
        self, batch: Batch, inputs: Inputs, table: Ints, edits: Sequence[Edit], outputs: int = 0, advances: bool = True
    ) -> None:
        """Add the last rows of the sequence whose slots are `table`, and note which of them are to be read."""
        first, end = len(table) - len(inputs), len(table)
        for reading in self.readings:
            if reading.wants(first, end):
                self._due.append((reading, len(batch), first, end))
                batch.taps.read(reading.site.point)
        batch.add(inputs, table, outputs, edits=edits, long=self.context.long)
        self._walk(batch, len(inputs), table, advances)

    def _take(self, count: int) -> Ints:
        slots = self.allocator.take(count)
        assert slots is not None
        return slots

    def _unpin(self) -> None:
        for node, _ in self._lineage:
            node.allocation.pins -= 1
