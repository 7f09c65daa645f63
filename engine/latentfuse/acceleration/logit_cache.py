"""The language-model head on a CPU, where logits for an unchanged prompt would cost more than the new rows' step."""

import torch
from torch import Tensor

from latentfuse.acceleration.checksums import Checksums
from latentfuse.runtime.execute.linear import Linear
from latentfuse_kernels import Ops
from latentfuse_kernels.matrix import Matrix

PARTS = 16  # in which the weights are hashed, so that threads can share the work
FEW_ROWS = 8  # whose product takes no longer than hashing the weights


class LogitCache:
    """Remembers the logits of recent rows, by the rows' values, within `budget` bytes."""

    def __init__(self, ops: Ops, weight: Tensor, budget: int) -> None:
        self._ops = ops
        self._capacity = budget // (len(weight) * weight.itemsize)
        self._known: dict[bytes, Tensor] = {}  # in order of last use
        self._checksums = Checksums(list(weight.chunk(PARTS)))
        self._sums: list[int] = []  # of the weights that gave those logits

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        weight = weight.view_as(weight)  # as torch saves it: backward then ignores any new `.data`
        return Linear.apply(self._logits, x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)

    def _logits(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) <= FEW_ROWS:
            return self._ops.project(x, Matrix(weight)).to(x.dtype)
        keys = [row.tobytes() for row in x.detach().contiguous().view(torch.uint8).numpy()]
        if (sums := self._checksums()) != self._sums:
            self._known, self._sums = {}, sums
        if new := {key: row for row, key in enumerate(keys) if key not in self._known}:
            computed = self._ops.project(x[list(new.values())], Matrix(weight))
            self._known.update(zip(new, (row.to(x.dtype, copy=True) for row in computed), strict=True))
        for key in reversed(keys):  # the earliest rows are the likeliest to come again
            self._known[key] = self._known.pop(key)
        logits = torch.stack([self._known[key] for key in keys])
        for key in list(self._known)[: max(len(self._known) - self._capacity, 0)]:
            del self._known[key]
        return logits
