"""Divides a step's attention into work items, on the host.

Keys are cut into chunks at fixed positions. An item is one chunk for a few neighbouring rows that have the same
slots there: a sequence's own rows, or candidates, draft branches and rollouts on one prefix, which so read it once.
A row's chunks are then merged in order, so its result never depends on how rows were grouped.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import triton

from latentfuse_kernels.arguments import Ints, Plan

MAX_PARTIALS = 1 << 14  # a longer step goes through the scratch memory in slabs of rows
FLASH_ROWS = 256


@dataclass(frozen=True)
class Tiling:
    queries: int  # query heads in an item, over all its rows
    keys: int  # in a chunk
    warps: int = 4
    programs: int = 2  # for each multiprocessor

    @classmethod
    def of(cls, group: int, head_dim: int, itemsize: int) -> "Tiling":
        keys = min(128, (32 << 10) // (triton.next_power_of_2(head_dim) * itemsize))
        return cls(max(16, triton.next_power_of_2(group)), keys if itemsize == 2 else min(keys, 32))


def plan(positions: Ints, starts: Ints, shared: Ints, rows_an_item: int, chunk: int, flash: bool) -> Plan:
    chunks = (positions + chunk) // chunk  # 0 for padding
    long_runs = []
    if flash:
        edges = [0, *(np.flatnonzero((np.diff(starts) != 0) | (np.diff(positions) != 1)) + 1).tolist(), len(starts)]
        for first, end in pairwise(edges):
            if end - first >= FLASH_ROWS:
                long_runs.append((first, end - first, int(starts[first]), int(positions[end - 1]) + 1))
                chunks[first:end] = 0
    ends = np.cumsum(chunks)
    words: list[Ints] = []
    slabs, first = [], 0
    while first < len(ends):
        end = max(int(ends.searchsorted(ends[first] - chunks[first] + MAX_PARTIALS, "right")), first + 1)
        slabs.append((first, end, sum(map(len, words))))
        rows = slice(first, end)
        words += _slab(chunks[rows], positions[rows], starts[rows], shared[rows], rows_an_item, chunk)
        first = end
    return Plan(np.concatenate(words, dtype=np.int32), int(ends[-1]), tuple(slabs), tuple(long_runs))


def _slab(chunks: Ints, positions: Ints, starts: Ints, shared: Ints, rows_an_item: int, size: int) -> list[Ints]:
    """The count of items; each row's first partial, or -1; then for each item: rows, chunk, table start, keys' end."""
    chunk, row = np.nonzero(np.arange(chunks.max())[:, None] < chunks)
    follows = (row % rows_an_item != 0) & (chunk < chunks[row - 1])
    follows &= shared[row] >= np.minimum((chunk + 1) * size, positions[row - 1] + 1)
    heads = np.flatnonzero(~follows)
    items = np.empty((len(heads), 4), np.int32)
    last = row[np.append(heads[1:], len(row))[: len(heads)] - 1]  # its table holds the slots of all the item's rows
    items[:, 0], items[:, 1] = row[heads] | (last + 1) << 16, chunk[heads]
    items[:, 2], items[:, 3] = starts[last], positions[last] + 1
    return [np.array([len(heads)], np.int32), np.where(chunks > 0, np.cumsum(chunks) - chunks, -1), items.ravel()]
