"""Taps as the runtime holds them: at one point of the residual stream, and at positions in a whole sequence.

Point i is the output of layer i. The last point, numbered as one more layer, is the output of the final norm.
"""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Site:
    point: int
    positions: Sequence[int]  # increasing

    def within(self, first: int, end: int) -> slice:
        """The part of `positions` from position `first` up to `end`."""
        return slice(bisect_left(self.positions, first), bisect_left(self.positions, end))


@dataclass(frozen=True, eq=False)
class Edit(Site):
    vectors: Tensor  # fp32: [1, hidden] for all positions, or [len(positions), hidden]
    replaces: bool  # otherwise it adds

    @cached_property
    def broadcasts(self) -> bool:
        return len(self.vectors) == 1

    def at(self, position: int) -> list[Edit]:
        """Its part at one position, if it has any."""
        span = self.within(position, position + 1)
        vectors = self.vectors if self.broadcasts else self.vectors[span]
        return [replace(self, positions=[position], vectors=vectors)] if span.stop > span.start else []

    def repeats(self, other: Edit) -> bool:
        return (self.point, self.replaces) == (other.point, other.replaces) and torch.equal(self.vectors, other.vectors)

    def before(self, end: int) -> Edit:
        if not self.positions or self.positions[-1] < end:
            return self
        return replace(self, positions=self.positions[self.within(0, end)])


class Reading:
    """Collects the stream at a site as a sequence's rows are computed. A row that is computed twice counts once."""

    def __init__(self, site: Site, hidden: int, device: torch.device) -> None:
        self.site, self._count = site, 0
        self._parts = [torch.empty(0, hidden, dtype=torch.float32, device=device)]

    def wants(self, first: int, end: int) -> bool:
        span = self.site.within(first, end)
        return span.stop > max(span.start, self._count)

    def take(self, stream: Tensor, row: int, first: int, end: int) -> None:
        """From a step's `stream`, in which the positions from `first` up to `end` are the rows from `row` on."""
        positions = self.site.positions[self._count : self.site.within(first, end).stop]
        self._parts.append(select_rows(stream, positions, row - first).to(torch.float32, copy=True))
        self._count += len(positions)

    def values(self, end: int) -> Tensor:
        """[positions, hidden] fp32, for those before `end`."""
        return torch.cat(self._parts)[self.site.within(0, end)]


def select_rows(rows: Tensor, positions: Sequence[int], offset: int) -> Tensor:
    """The rows at `positions` plus `offset`, along the axis before the last. No indices go to the device."""
    if isinstance(positions, range):
        return rows[..., positions.start + offset : positions.stop + offset : positions.step, :]
    return torch.stack([rows[..., position + offset, :] for position in positions], -2)
