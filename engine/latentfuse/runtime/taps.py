"""Taps: reading and editing the residual stream after any layer, and after the last norm."""

from __future__ import annotations

import reprlib
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from numbers import Integral
from operator import index
from typing import Any, Literal

import torch
from torch import Tensor

from latentfuse.model.spec import Spec
from latentfuse.runtime.kv.edits import Edit, Site

Positions = int | slice | Sequence[int] | None


@dataclass(frozen=True, eq=False)
class Tap:
    """Reads or edits the residual stream for one call. Make one with `Tap.read`, `Tap.add` or `Tap.replace`.

    Attributes:
        layer: The index of the layer whose output is tapped, or `"final"` for the output of the last norm.
        positions: An integer, a slice or an increasing list, which indexes the call's own positions. None is all.
        vectors: `[hidden]` for the same vector at each position, or `[positions, hidden]`. In `score` and `gradient`,
            `[G, positions or 1, hidden]` gives each candidate its own.
    """

    action: Literal["read", "add", "replace"]
    layer: int | Literal["final"]
    vectors: Tensor | None
    positions: Positions
    copied: bool = False  # its vectors are the engine's own copy, which several requests can share

    @classmethod
    def read(cls, layer: int | Literal["final"], positions: Positions = None) -> Tap:
        """Copy the stream, in fp32 and after any edits there, into the result's `readings`."""
        return cls("read", layer, None, positions)

    @classmethod
    def add(cls, layer: int | Literal["final"], vectors: Any, positions: Positions = None) -> Tap:
        """Add vectors to the stream."""
        return cls("add", layer, torch.as_tensor(vectors), positions)

    @classmethod
    def replace(cls, layer: int | Literal["final"], vectors: Any, positions: Positions = None) -> Tap:
        """Put vectors in the stream's place."""
        return cls("replace", layer, torch.as_tensor(vectors), positions)


Taps = Tap | Iterable[Tap]


@dataclass(frozen=True)
class OwnRows:
    """The positions that a call computes: `given` of them from `start` on, and then up to `generated` more."""

    start: int
    given: int
    generated: int = 0
    candidates: int | None = None


def as_taps(taps: Any) -> list[Tap]:
    listed = list(taps) if isinstance(taps, Iterable) else [taps]
    if not all(isinstance(tap, Tap) for tap in listed):
        raise TypeError(f"taps must be made with Tap.read, Tap.add or Tap.replace, not {reprlib.repr(taps)}")
    return listed


def copied_taps(taps: Taps, keep: Callable[[Tensor], Tensor]) -> list[Tap]:
    """For many requests with the same taps: their vectors are then copied, checked and sent to a step only once."""
    return [
        tap if tap.vectors is None else replace(tap, vectors=keep(torch.atleast_2d(tap.vectors)), copied=True)
        for tap in as_taps(taps)
    ]


def place_taps(
    taps: Taps, spec: Spec, rows: OwnRows, keep: Callable[[Tensor], Tensor]
) -> tuple[tuple[Edit, ...], tuple[Site, ...]]:
    """The edits and the sites to read, each in the order given. `keep` makes the engine's own copy of vectors."""
    edits, reads = [], []
    for tap in as_taps(taps):
        point, positions = _point(tap.layer, len(spec.layers)), _positions(tap.positions, rows)
        if tap.vectors is None:
            reads.append(Site(point, positions))
        else:
            vectors = _shaped(tap.vectors, len(positions), spec.hidden, rows.candidates)
            edits.append(Edit(point, positions, vectors if tap.copied else keep(vectors), tap.action == "replace"))
    return tuple(edits), tuple(reads)


def _point(layer: Any, layers: int) -> int:
    if isinstance(layer, str) and layer == "final":
        return layers
    if isinstance(layer, bool) or not isinstance(layer, Integral) or not -layers <= int(layer) < layers:
        raise ValueError(f'a tap\'s layer must be from 0 to {layers - 1}, or "final" for the last norm, not {layer!r}')
    return int(layer) % layers


def _positions(positions: Any, rows: OwnRows) -> Sequence[int]:
    """Negative ones count back from the end of the given rows, so generated rows follow -1."""
    total = rows.given + rows.generated
    if not rows.given:
        raise ValueError("a tap needs new tokens or vectors after the context")
    try:
        if positions is None or isinstance(positions, slice):
            span = positions or slice(None)
            first, end = (
                it if it is None or index(it) >= 0 else max(it + rows.given, 0) for it in (span.start, span.stop)
            )
            own: Sequence[int] = range(total)[first : end : span.step]
        else:
            listed = positions.tolist() if hasattr(positions, "tolist") else positions
            listed = list(listed) if isinstance(listed, Iterable) else [listed]
            if any(isinstance(it, bool) for it in listed):  # a mask would pass for the positions 0 and 1
                raise TypeError
            own = [it + rows.given if it < 0 else it for it in map(index, listed)]
    except TypeError:
        raise TypeError(f"a tap's positions are an integer, a slice or a list, not {reprlib.repr(positions)}") from None
    if (
        not own
        or own[0] < 0
        or own[-1] >= total
        or any(a >= b for a, b in pairwise(own[:2] if isinstance(own, range) else own))
    ):
        raise ValueError(
            f"a tap's positions must increase, and lie among the call's {total:,} own rows: {reprlib.repr(positions)}"
        )
    if isinstance(own, range):
        return range(own.start + rows.start, own.stop + rows.start, own.step)
    return [position + rows.start for position in own]


def _shaped(vectors: Tensor, positions: int, hidden: int, candidates: int | None) -> Tensor:
    """[1 or positions, hidden], or with a first axis of `candidates`."""
    shaped = vectors[None] if vectors.ndim == 1 else vectors[0] if vectors.shape[:-2] == (1,) else vectors
    fits = shaped.ndim > 1 and shaped.shape[-2:] in ((1, hidden), (positions, hidden))
    if not (fits and shaped.shape[:-2] in ((), (candidates,)) and vectors.is_floating_point()):
        each = f" or [{candidates}, 1 or {positions}, {hidden}]" if candidates else ""
        raise ValueError(
            f"a tap at {positions:,} positions takes floating-point vectors of shape [{hidden}] or "
            f"[{positions}, {hidden}]{each}, not {vectors.dtype} {list(vectors.shape)}"
        )
    return shaped
