"""Contexts: immutable sequences of tokens and vectors that share their prefixes' KV."""

from __future__ import annotations

from operator import index
from typing import Any

from torch import Tensor

from latentfuse.console import plural
from latentfuse.runtime.kv.allocator import Allocation, SlotAllocator
from latentfuse.runtime.kv.edits import Edit

Inputs = list[int] | Tensor  # token ids, or [n, hidden] fp32 vectors that nothing else writes to


class Context:
    """A prompt of tokens and vectors that any number of calls can continue without computing it again.

    `prefill` makes one, and `len` gives its positions. It never changes: it is the first `start` positions of `parent`,
    followed by `inputs` under `edits`. Since it keeps those, its KV is only a cache, which is computed again if the
    pool had to drop it. The KV is freed with the context. An unpickled context belongs to no engine.

    Attributes:
        hidden_states: If `prefill` was asked for them, the `[n, hidden]` final hidden states of its new positions.
        readings: A `[positions, hidden]` tensor for each of `prefill`'s taps that reads.
    """

    hidden_states: Tensor | None = None
    readings: tuple[Tensor, ...] = ()
    twin: Context | None = None  # the same rows in the other rotation, once a request has needed them

    def __init__(
        self,
        allocator: SlotAllocator,
        inputs: Inputs,
        parent: Context | None = None,
        start: int | None = None,
        edits: tuple[Edit, ...] = (),
    ) -> None:
        self.allocator, self.allocation = allocator, Allocation()
        self.inputs, self.edits = inputs, edits
        self.long: bool = parent is not None and parent.long  # whether its keys have LongRoPE's long rotation
        self.start: int = (len(parent) if parent else 0) if start is None else start
        while parent is not None and self.start <= parent.start:
            parent = parent.parent
        self.parent: Context | None = parent

    def __len__(self) -> int:
        return self.start + len(self.inputs)

    def __repr__(self) -> str:
        return f"Context({plural(len(self), 'position')})"

    def __del__(self) -> None:
        if hasattr(self, "allocation") and len(self.allocation.slots):  # Ctrl-C can cut __init__ short
            self.allocator.abandoned.append(self.allocation)

    def __deepcopy__(self, memo: Any = None) -> Context:
        return self

    __copy__ = __deepcopy__

    def __reduce__(self) -> tuple[Any, ...]:
        """A pickle has its inputs and what was read, but no part in a pool. It is flat, as pickling recurses."""
        parts = [node.inputs[:used] for node, used in self.lineage()]
        return _unpickle, (parts,), {"hidden_states": self.hidden_states, "readings": self.readings}

    def cut(self, length: int) -> Context:
        """Return the first `length` positions as a context, which shares this one's KV."""
        if not 0 <= length <= len(self):
            raise ValueError(f"cannot cut a context of {plural(len(self), 'position')} at {length}")
        return Context(self.allocator, [], self, index(length))

    def lineage(self) -> list[tuple[Context, int]]:
        """The contexts whose rows make this one, from the root, each with the count of its rows that are used."""
        links = []
        node: Context | None = self
        end = len(self)
        while node is not None:
            if end > node.start:
                links.append((node, end - node.start))
            end, node = node.start, node.parent
        return links[::-1]

    def last_row(self) -> tuple[Inputs, tuple[Edit, ...]]:
        """The last position's input and its edits, for a request that computes that row again."""
        node, used = self.lineage()[-1]
        return node.inputs[used - 1 : used], tuple(part for edit in node.edits for part in edit.at(len(self) - 1))

    def token_ids(self) -> list[int]:
        """Return its tokens in order, leaving out the positions that hold vectors."""
        return [token for node, used in self.lineage() if isinstance(node.inputs, list) for token in node.inputs[:used]]

    def tokens_by_position(self) -> list[int]:
        """Its tokens, with -1 at each position that holds a vector."""
        parts = (node.inputs[:used] if isinstance(node.inputs, list) else [-1] * used for node, used in self.lineage())
        return [token for part in parts for token in part]

    def rotated(self, long: bool) -> Context:
        """The same rows, with keys in LongRoPE's long or short rotation. A sequence's length decides for all of it."""
        if long == self.long:
            return self
        twin = Context(self.allocator, [])
        twin.long = long
        for node, _ in self.lineage():
            if node.twin is None:
                node.twin = Context(self.allocator, node.inputs, twin, node.start, node.edits)
            twin = node.twin
        return twin.cut(len(self))

    def evict(self) -> None:
        """Drop the KV of its own rows, unless a request is reading them."""
        self.allocator.evict(self.allocation)
        if self.twin is not None:
            self.twin.evict()


def _unpickle(parts: list[Inputs]) -> Context:
    context = Context(SlotAllocator(0), [])
    for inputs in parts:
        context = Context(context.allocator, inputs, context)
    return context
