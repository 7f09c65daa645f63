"""The taps of one step: which rows are edited at which points of the residual stream, and which points are read."""

from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from torch import Tensor

from latentfuse.runtime.kv.edits import Edit
from latentfuse_kernels.arguments import Ints

Points = tuple[tuple[int, bool], ...]  # in order, each with whether it is read


class StepTaps:
    def __init__(self) -> None:
        self.vectors: list[Tensor] = []  # [n, hidden] each; the codes count their rows from 1
        self._count = 0
        self._firsts: dict[int, int] = {}  # by id: the code of a vector that serves many rows
        self._codes: defaultdict[int, dict[int, int]] = defaultdict(dict)  # by point and row, as `Ops.tap` takes them
        self._read: set[int] = set()

    def __len__(self) -> int:
        """The rows of `vectors`."""
        return self._count

    def read(self, point: int) -> None:
        self._read.add(point)

    def edit(self, edits: Sequence[Edit], row: int, first: int, end: int) -> None:
        """Apply them to the positions from `first` up to `end`, which are the step's rows from `row` on."""
        for edit in edits:
            if end - first == 1 and edit.broadcasts:  # decoding, where the host's time counts most
                if first in edit.positions:
                    self._set(edit, row, self._shared(edit.vectors))
            elif positions := edit.positions[span := edit.within(first, end)]:
                code = self._shared(edit.vectors) if edit.broadcasts else self._append(edit.vectors[span])
                for number, position in enumerate(positions):
                    self._set(edit, row + position - first, code if edit.broadcasts else code + number)

    def points(self, final: int) -> Points:
        """Those that need a kernel. The `final` point is always there to read."""
        read = self._read - {final}
        return tuple((point, point in read) for point in sorted(read | self._codes.keys()))

    def reach(self, point: int) -> bool:
        """Whether this point or a later one is read or edited."""
        return any(tapped >= point for tapped in (*self._read, *self._codes))

    def pack(self, points: Points, rows: int) -> Ints:
        """[points, rows] codes."""
        packed = np.zeros((len(points), rows), np.int32)
        for line, (point, _) in zip(packed, points, strict=True):
            if codes := self._codes.get(point):
                line[list(codes)] = list(codes.values())
        return packed

    def _set(self, edit: Edit, row: int, code: int) -> None:
        codes = self._codes[edit.point]
        if not edit.replaces and (earlier := codes.get(row)):  # the kernel takes one vector for a row
            code = self._append(self._vector(abs(earlier)) + self._vector(code)) * (1 if earlier > 0 else -1)
        codes[row] = -code if edit.replaces else code

    def _shared(self, vector: Tensor) -> int:
        if (code := self._firsts.get(id(vector))) is None:
            self.vectors.append(vector)
            code = self._firsts[id(vector)] = self._count = self._count + 1
        return code

    def _append(self, vectors: Tensor) -> int:
        self.vectors.append(vectors)
        self._count += len(vectors)
        return self._count - len(vectors) + 1

    def _vector(self, code: int) -> Tensor:
        first = self._count + 1
        for vectors in reversed(self.vectors):  # a row's edits are among the latest
            if code >= (first := first - len(vectors)):
                return vectors[code - first, None]
        raise IndexError(code)
