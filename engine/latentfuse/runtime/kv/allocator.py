"""Who holds which slots of the KV pool. Bookkeeping only: the tensors are the runner's."""

from collections import OrderedDict, deque
from dataclasses import dataclass, field

import numpy as np

from latentfuse.runtime.kv.snapshots import Snapshots, snapshot_count
from latentfuse_kernels.arguments import Ints

NO_SLOTS: Ints = np.zeros(0, np.int32)


@dataclass(eq=False)
class Allocation:
    """The KV of one context's own rows."""

    slots: Ints = field(default_factory=NO_SLOTS.copy)
    computed: int = 0  # leading slots whose rows have been put in a step
    pins: int = 0  # running requests that read it


class SlotAllocator:
    """A pool of slots in which any context that no request is reading can be evicted, least recently used first."""

    def __init__(self, size: int, state_slots: int = 0) -> None:
        """`state_slots` is the size of a sequence's recurrent states, in slots, if the model has any."""
        self.size, self._state_slots = size, state_slots
        # All that have slots, in order of last use. `clear` relies on that at every moment when Ctrl-C can come.
        self._resident: OrderedDict[Allocation, None] = OrderedDict()
        # Filled by the garbage collector, at any moment and on any thread.
        self.abandoned: deque[Allocation] = deque()
        self.clear()

    def resize(self, size: int) -> None:
        self.size = size
        self.clear()

    def clear(self) -> None:
        """Start again from an empty pool, whatever state an interruption left."""
        for allocation in self._resident:
            allocation.slots, allocation.computed, allocation.pins = NO_SLOTS, 0, 0
        self._resident.clear()
        # A stack with the lowest slots on top, so that a lazily committed pool touches few pages.
        self._stack = np.arange(self.size - 1, -1, -1, dtype=np.int32)
        self._free = self.size
        self.snapshots = Snapshots(snapshot_count(self.size, self._state_slots)) if self._state_slots else None

    @property
    def free(self) -> int:
        while self.abandoned:
            self.evict(self.abandoned.popleft())
        return self._free

    def has_room(self, count: int) -> bool:
        """Whether `take(count)` would succeed."""
        return count <= self.free or count <= self._free + sum(len(r.slots) for r in self._resident if not r.pins)

    def is_free_from(self, first: int) -> bool:
        """Whether nothing holds a slot from `first` on. The highest slots are the last to be taken."""
        return np.count_nonzero(self._stack[: self.free] >= first) == self.size - first

    def take(self, count: int) -> Ints | None:
        if not self.has_room(count):
            return None
        if count > self._free:
            for allocation in list(self._resident):
                self.evict(allocation)
                if count <= self._free:
                    break
        self._free -= count
        return self._stack[self._free : self._free + count][::-1].copy()

    def give(self, slots: Ints | list[int]) -> None:
        self._stack[self._free : self._free + len(slots)] = slots[::-1]
        self._free += len(slots)
        if self.snapshots and len(slots):
            self.snapshots.drop(slots)

    def pin(self, allocation: Allocation) -> None:
        self._resident[allocation] = None
        self._resident.move_to_end(allocation)
        allocation.pins += 1

    def adopt(self, allocation: Allocation, slots: Ints) -> None:
        """Give a new context the slots that a request has computed."""
        self._resident[allocation] = None
        allocation.slots, allocation.computed = slots, len(slots)

    def evict(self, allocation: Allocation) -> None:
        """Free its slots, unless a request is reading them."""
        if not allocation.pins and allocation in self._resident:
            slots, allocation.slots, allocation.computed = allocation.slots, NO_SLOTS, 0
            del self._resident[allocation]
            self.give(slots)

    def evict_all(self) -> None:
        for allocation in list(self._resident):
            self.evict(allocation)
