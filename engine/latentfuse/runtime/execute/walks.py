"""The order in which a step's rows update recurrent states, packed on the host as `Layout.walks`."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

from latentfuse_kernels.arguments import Ints

NONE = -1  # in a snapshot's place: start from zeros, or save nothing


@dataclass(slots=True)
class Walk:
    load: int
    save: int
    rows: Sequence[int]


def pack_walks(walks: Sequence[Walk]) -> Ints:
    """They take effect in the order given: those that meet at a snapshot which one of them saves form a group."""
    leader = {walk.save: walk.save for walk in walks if walk.save != NONE}  # a union-find over those snapshots

    def find(snapshot: int) -> int:
        while leader[snapshot] != snapshot:
            snapshot = leader[snapshot]
        return snapshot

    for walk in walks:
        if walk.load != walk.save != NONE and walk.load in leader:
            leader[find(walk.save)] = find(walk.load)
    groups: dict[int, list[int]] = {}
    for number, walk in enumerate(walks):
        key = find(walk.save) if walk.save != NONE else find(walk.load) if walk.load in leader else -1 - number
        groups.setdefault(key, []).extend((walk.load, walk.save, len(walk.rows), *walk.rows))
    starts = accumulate(map(len, groups.values()), initial=len(groups) + 2)
    return np.array([len(groups), *starts, *(word for group in groups.values() for word in group)], np.int32)
