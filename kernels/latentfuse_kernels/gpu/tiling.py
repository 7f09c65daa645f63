"""Divides a step's attention into work items, on the host.

Keys are cut into chunks at fixed positions. An item is one chunk for a few neighbouring rows that have the same
slots there: a sequence's own rows, or candidates, draft branches and rollouts on one prefix, which so read it once.
A row's chunks are then merged in order, so its result never depends on how rows were grouped.
The items that a sliding window reaches come first, and a layer with that window stops after them.
"""

from dataclasses import dataclass
from itertools import pairwise

import numpy as np
import triton

from latentfuse_kernels.arguments import Attention, Ints, Plan
from latentfuse_kernels.gpu.target import Target

MAX_PARTIALS = 1 << 14  # a longer step goes through the scratch memory in slabs of rows
LONG_RUN = 256
SCRATCH = 16 << 10  # bytes of shared memory left to the compiler, beside a kernel's tiles
_NO_KEYS = (0, 0, 0)  # a row of padding, or one of a long run


@dataclass(frozen=True)
class Tiling:
    queries: int  # query heads in an item, over all its rows
    keys: int  # in a chunk
    width: int  # of a head, padded for `tl.dot`
    warps: int = 4
    programs: int = 2  # for each multiprocessor

    @classmethod
    def of(cls, layer: Attention, target: Target) -> "Tiling":
        group, itemsize = layer.heads // layer.kv_heads, layer.dtype.itemsize
        queries, width = (max(16, triton.next_power_of_2(size)) for size in (group, layer.head_dim))
        keys = min(128 if itemsize == 2 else 32, (32 << 10) // (width * itemsize))
        # Shared memory holds the queries, a chunk's keys and values, and their scores.
        while keys > 16 and ((queries + 2 * keys) * width + queries * keys) * itemsize > target.shared_bytes - SCRATCH:
            keys //= 2
        return cls(queries, keys, width)


def plan(
    positions: Ints, starts: Ints, shared: Ints, rows_an_item: int, chunk: int, runs_apart: bool, window: int | None
) -> Plan:
    """In plain Python: a GPU waits for this in a step with drafts, and numpy is slower on so few rows."""
    rows = list(zip((positions + 1).tolist(), starts.tolist(), shared.tolist(), strict=True))
    long_runs = []
    if runs_apart:
        edges = [0, *(np.flatnonzero((np.diff(starts) != 0) | (np.diff(positions) != 1)) + 1).tolist(), len(rows)]
        for first, end in pairwise(edges):
            if end - first >= LONG_RUN:
                long_runs.append((first, end - first, rows[first][1], rows[end - 1][0]))
                rows[first:end] = [_NO_KEYS] * (end - first)
    words: list[int] = []
    slabs, first, total = [], 0, 0
    while first < len(rows):
        firsts, near, far, partials = _slab(rows[first:], rows_an_item, chunk, window)
        slabs.append((first, first + len(firsts), len(words)))
        words += [(len(near) + len(far)) // 4, len(near) // 4, *firsts, *near, *far]
        first, total = first + len(firsts), total + partials
    return Plan(np.array(words, np.int32), total, tuple(slabs), tuple(long_runs))


def _slab(
    rows: list[tuple[int, int, int]], rows_an_item: int, size: int, window: int | None
) -> tuple[list[int], list[int], list[int], int]:
    """Takes as many of the rows (keys, table start, shared keys) as fit the scratch memory.

    Returns each one's first partial, or -1; the items inside the window, and those before it; and the partials.
    An item is four words: its rows, its chunk, the table's start and the keys' end.
    """
    firsts: list[int] = []
    near: list[int] = []
    far: list[int] = []
    begins = [(keys - window) // size for keys, _, _ in rows] if window else []  # each row's first chunk in the window
    opened: list[int] = []  # by chunk: the first row of the item that the previous row is in
    partials = last_keys = last_start = 0
    for row, (keys, start, shared) in enumerate([*rows, _NO_KEYS]):
        chunks = -(-keys // size)
        ends = row == len(rows) or (row > 0 and partials + chunks > MAX_PARTIALS)
        joined = min(len(opened) if shared >= last_keys else shared // size, chunks)
        if ends or row % rows_an_item == 0:
            joined = 0
        for index in range(joined, len(opened)):  # an item's last row has the slots of all its rows
            items = far if window and index < min(begins[opened[index] : row]) else near
            items += (opened[index] | row << 16, index, last_start, last_keys)
        if ends:
            break
        opened[joined:] = [row] * (chunks - joined)
        firsts.append(partials if chunks else -1)
        partials, last_keys, last_start = partials + chunks, keys, start
    return firsts, near, far, partials
