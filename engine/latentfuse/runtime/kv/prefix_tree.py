"""Finds how much of an input has been seen before, by its values: a tree of the recent inputs' rows."""

from collections.abc import Hashable

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.context import Context

Branch = tuple[Context | None, int, bytes, Hashable]  # the context that it leaves, the position, its first row and kind
DEEPEST, SHALLOW = 32, 8  # each branch on a path costs a comparison, so a deep path's later ones are joined


class PrefixTree:
    """It holds as many rows as the pool does, and forgets the least recently used first."""

    def __init__(self, allocator: SlotAllocator) -> None:
        self._allocator = allocator
        self._branches: dict[Branch, Context] = {}  # in order of last use
        self._rows = 0

    def clear(self) -> None:
        self._branches.clear()
        self._rows = 0

    def context(self, rows: Tensor, kind: Hashable = None) -> Context:
        """The context of [n, hidden] fp32 `rows`, on the KV of their longest known prefix among those of that kind."""
        node: Context | None = None
        done, path = 0, []
        while done < len(rows):
            rest = rows[done:]
            key = (node, done, rest[0].cpu().numpy().tobytes(), kind)
            if key in self._branches:
                node = self._branches[key]
                assert isinstance(node.inputs, Tensor)
                done += _common_rows(node.inputs, rest)
                path.append(key)
                continue
            if node is not None and done == len(node):  # a sequence that grows a token a call stays one context
                assert isinstance(node.inputs, Tensor)
                node.inputs = torch.cat([node.inputs, rest])
            else:
                node = self._branches[key] = Context(self._allocator, rest.clone(), node, done)
                path.append(key)
            done, self._rows = len(rows), self._rows + len(rest)
        assert node is not None
        if len(path) > DEEPEST:
            node, path = self._join(node.cut(done), rows, path[SHALLOW]), path[: SHALLOW + 1]
        for key in reversed(path):  # a parent is then never older than its branches, so the oldest is a leaf
            self._branches[key] = self._branches.pop(key)
        while self._rows > self._allocator.size and self._branches:
            self._rows -= len(self._branches.pop(next(iter(self._branches))).inputs)
        return node.cut(done)

    def _join(self, context: Context, rows: Tensor, key: Branch) -> Context:
        """Make the context's rows from that branch on one context, which takes over their slots."""
        parent, start, *_ = key
        joined, slots = Context(self._allocator, rows[start:].clone(), parent, start), []
        for node, used in context.lineage()[SHALLOW:]:
            taken, node.allocation.slots = np.split(node.allocation.slots, [min(node.allocation.computed, used)])
            slots.append(taken)
            self._allocator.evict(node.allocation)
            if len(taken) < used:
                break
        self._allocator.adopt(joined.allocation, np.concatenate(slots))
        self._rows += len(joined.inputs) - len(self._branches[key].inputs)
        self._branches[key] = joined
        return joined


def _common_rows(a: Tensor, b: Tensor) -> int:
    """Compared as bits, so that NaN equals itself."""
    length = min(len(a), len(b))
    a, b = a[:length].view(torch.int32), b[:length].view(torch.int32)
    differs = (a != b).any(1) if a.is_cuda else torch.from_numpy((a.numpy() != b.numpy()).any(1))
    first = differs.nonzero()[:1].tolist()
    return first[0][0] if first else length
