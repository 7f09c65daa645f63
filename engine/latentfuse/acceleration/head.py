"""The language-model head on a CPU, where logits for an unchanged prompt would cost more than the new rows' step."""

import torch
from torch import Tensor

from latentfuse.runtime.linear import Linear, project
from latentfuse_kernels import Ops


class Head:
    """Remembers the logits of recent rows, by the rows' values, within `budget` bytes."""

    def __init__(self, ops: Ops, weight: Tensor, budget: int) -> None:
        self._ops = ops
        self._capacity = budget // (len(weight) * weight.itemsize)
        self._known: dict[bytes, Tensor] = {}  # in order of last use
        # Any change to the weights shows in this row's logits.
        self._probe = torch.arange(1, weight.shape[1] + 1, dtype=torch.float32, device="cpu").sin()[None]
        self._probe_logits = self._probe[0, :0]

    def __call__(self, x: Tensor, weight: Tensor) -> Tensor:
        return Linear.apply(self._logits, x.reshape(-1, x.shape[-1]), weight).view(*x.shape[:-1], -1)

    def _logits(self, x: Tensor, weight: Tensor) -> Tensor:
        if len(x) == 1:
            return project(self._ops, x, weight).to(x.dtype)
        keys = [row.tobytes() for row in x.detach().contiguous().view(torch.uint8).numpy()]
        new = {key: row for row, key in enumerate(keys) if key not in self._known}
        computed = project(self._ops, torch.cat([self._probe, x[list(new.values())]]), weight)
        if not torch.equal(computed[0].view(torch.int32), self._probe_logits.view(torch.int32)):
            stale, self._known, self._probe_logits = self._known, {}, computed[0].clone()
            if any(key in stale for key in keys):
                return self._logits(x, weight)
        self._known.update(zip(new, (row.to(x.dtype, copy=True) for row in computed[1:]), strict=True))
        for key in reversed(keys):  # the earliest rows are the likeliest to come again
            self._known[key] = self._known.pop(key)
        logits = torch.stack([self._known[key] for key in keys])
        for key in list(self._known)[: max(len(self._known) - self._capacity, 0)]:
            del self._known[key]
        return logits
