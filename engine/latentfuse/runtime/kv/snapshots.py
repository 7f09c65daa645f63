"""Which positions' recurrent states are kept. Bookkeeping only: the tensors are the runner's.

A state cannot be cut as KV can, so it is kept at a few positions, and the rows after the nearest are computed again.
A snapshot belongs to the slot of the last row that it has taken in, and goes when that slot does. It so follows its
context through forks, hand-overs and evictions.
"""

from __future__ import annotations

from collections import Counter, OrderedDict
from collections.abc import Collection, Sequence

import numpy as np

from latentfuse.runtime.execute.walks import NONE, Walk
from latentfuse_kernels.arguments import Ints

INTERVAL = 512  # positions between the snapshots that are kept for cuts


def snapshot_count(slots: int, state_slots: int) -> int:
    """A pool gives its snapshots as much memory as its KV."""
    return max(slots // state_slots, 1) if slots and state_slots else 0


class Snapshots:
    """Each cursor pins one, so there are never more cursors than snapshots. The others go least recently used first."""

    def __init__(self, size: int) -> None:
        self.size = size
        self.by_slot: OrderedDict[int, int] = OrderedDict()
        self.pins: Counter[int] = Counter()  # by slot. Cursors at position 0 count under NONE
        self._free = list(range(size - 1, -1, -1))

    @property
    def has_room(self) -> bool:
        """For another cursor."""
        return self.pins.total() < self.size

    def drop(self, slots: Ints | list[int]) -> None:
        for slot in self.by_slot.keys() & (slots if isinstance(slots, list) else slots.tolist()):
            self._free.append(self.by_slot.pop(slot))

    def vacate(self, first: int) -> None:
        """Drop those from the index `first` on, while no request runs. They are the last to be taken."""
        self._free[:0] = [self.by_slot.pop(slot) for slot, index in list(self.by_slot.items()) if index >= first]

    def take(self) -> int | None:
        if self._free:
            return self._free.pop()
        return next((self.by_slot.pop(slot) for slot in self.by_slot if slot not in self.pins), None)


class Cursor:
    """A running request's state: that after the first `position` rows of its sequence."""

    def __init__(self, snapshots: Snapshots, kept: Collection[int]) -> None:
        """It leaves a snapshot behind at each of the positions `kept` that it passes."""
        self._snapshots, self._kept = snapshots, kept
        self.position, self._slot = 0, NONE
        self._passing = False  # whether its snapshot is only its own, and so can be updated in place
        self._rows: dict[int, int] = {}  # by slot: the rows of this step that go on from it without moving it
        snapshots.pins[NONE] += 1

    def release(self) -> None:
        pins = self._snapshots.pins
        pins[self._slot] -= 1
        if not pins[self._slot]:
            del pins[self._slot]

    def seek(self, table: Ints) -> bool:
        """Move to the last snapshot of the sequence whose slots are `table`. Returns whether that is at its end."""
        by_slot, position = self._snapshots.by_slot, len(table)
        if position and table[-1] not in by_slot:
            nearest = self.position if self.position <= position and self._slot in by_slot else 0
            nearest = nearest if nearest and table[nearest - 1] == self._slot else 0
            position = nearest + int(np.flatnonzero([True, *map(by_slot.__contains__, table[nearest:].tolist())])[-1])
        slot = int(table[position - 1]) if position else NONE
        self._move(position, slot, self._passing and slot == self._slot)
        return position == len(table)

    def advance(self, walks: list[Walk], rows: range, table: Ints) -> None:
        """Take in the batch's `rows`, which follow its position and end the sequence whose slots are `table`."""
        assert self.position + len(rows) == len(table)
        for end in range(self.position + 1, len(table) + 1):
            keeps = end in self._kept or end % INTERVAL == 0
            if keeps or end == len(table):
                taken, rows = rows[: end - self.position], rows[end - self.position :]
                self._save(walks, taken, end, int(table[end - 1]), keeps)

    def branch(self, walks: list[Walk], rows: range, table: Ints) -> None:
        """As `advance`, but it stays where it is. Any rows between it and these must be this step's branches too."""
        between = [self._rows[slot] for slot in table[self.position : -len(rows)].tolist()]
        self._rows.update(zip(table[-len(rows) :].tolist(), rows, strict=True))
        walks.append(Walk(self._index, NONE, [*between, *rows]))

    @property
    def _index(self) -> int:
        return self._snapshots.by_slot[self._slot] if self.position else NONE

    def _save(self, walks: list[Walk], rows: Sequence[int], position: int, slot: int, keeps: bool) -> None:
        snapshots, load = self._snapshots, self._index
        save = None if self._passing and snapshots.pins[self._slot] == 1 else snapshots.take()
        if save is None:  # if every snapshot is pinned, no two cursors share one
            save = snapshots.by_slot.pop(self._slot)
        if save == load and walks and walks[-1].save == load:
            walks[-1].rows = [*walks[-1].rows, *rows]
        else:
            walks.append(Walk(load, save, rows))
        assert slot not in snapshots.by_slot
        snapshots.by_slot[slot] = save
        self._move(position, slot, not keeps)

    def _move(self, position: int, slot: int, passing: bool) -> None:
        self.release()
        self.position, self._slot, self._passing = position, slot, passing
        self._snapshots.pins[slot] += 1
        self._rows.clear()
        if position:
            self._snapshots.by_slot.move_to_end(slot)
