"""The rows that a generation adds to its context, and the slots that hold their KV."""

from itertools import groupby
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.kv.allocator import NO_SLOTS, SlotAllocator
from latentfuse.runtime.kv.context import Context, Inputs
from latentfuse.runtime.kv.edits import Edit
from latentfuse_kernels.arguments import Ints

SLOT_RUN = 16  # slots are taken in runs, so that a sequence's KV stays close together
Row = int | Tensor  # a token, or a [1, hidden] vector


class GrowingSequence:
    def __init__(self, allocator: SlotAllocator, start: int, first: Row) -> None:
        self._allocator, self.start = allocator, start  # the position of its first row
        self.inputs = [first]
        # Rows whose KV is computed. It runs one ahead of `inputs` while the next token is still on the GPU.
        self.computed = 0
        self._table = NO_SLOTS  # the context's slots, and then its own
        self._spare: list[int] = []  # taken from the pool, and not yet used

    @property
    def end(self) -> int:
        """The position of the next row to compute."""
        return self.start + self.computed

    @property
    def slots(self) -> Ints:
        """Those of every position before `end`."""
        return self._table[: self.end]

    def attach(self, context_slots: Ints, most_rows: int) -> None:
        self._table = np.concatenate([context_slots, np.zeros(most_rows, np.int32)])

    def take(self, count: int) -> list[int] | None:
        """Slots for rows to come, or None if the pool has none."""
        missing = count - len(self._spare)
        if missing > 0:
            roomy = self._allocator.free >= 4 * SLOT_RUN
            slots = self._allocator.take(max(missing, SLOT_RUN) if roomy else missing)
            if slots is None:
                return None
            self._spare += slots.tolist()
        taken, self._spare = self._spare[:count], self._spare[count:]
        return taken

    def put_back(self, slots: list[int]) -> None:
        self._spare[:0] = slots

    def extend(self, slots: list[int]) -> None:
        """The next rows' KV is in these slots."""
        self._table[self.end : self.end + len(slots)] = slots
        self.computed += len(slots)

    def forget(self) -> list[int]:
        """Stop using its slots, and return them."""
        slots = self.slots[self.start :].tolist() + self._spare
        self.computed, self._spare = 0, []
        return slots

    def hand_over(self, context: Context, count: int, edits: tuple[Edit, ...]) -> Context:
        """`context` followed by the first `count` rows. The result takes over the slots of those that are computed."""
        slots = self.slots[self.start :].copy()
        self._spare += slots[count:].tolist()
        self.computed = 0
        for offset, inputs in runs(self.inputs[:count]):
            context = Context(self._allocator, inputs, context, edits=edits)
            if offset < len(slots):
                self._allocator.adopt(context.allocation, slots[offset : offset + len(inputs)])
        return context


def runs(rows: list[Row]) -> list[tuple[int, Inputs]]:
    """Single rows joined into runs of tokens and runs of vectors, each with its offset."""
    if len(rows) == 1:
        return [(0, [rows[0]] if isinstance(rows[0], int) else rows[0])]
    joined: list[tuple[int, Inputs]] = []
    offset = 0
    for kind, group in groupby(rows, type):
        run: list[Any] = list(group)
        joined.append((offset, run if kind is int else torch.cat(run)))
        offset += len(run)
    return joined
