"""Keeps each position's hidden states beside its KV, in the same slot, so that they are cached and evicted together."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latentfuse.model.weights import Weights
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Layout, Norm
from latentfuse_kernels.reference import Result


class RecordingOps:
    """Stands in for `ops`. `states` holds the outputs of every layer but the last if asked, then the final state."""

    def __init__(self, ops: Ops, weights: Weights, slots: int, every_layer: bool) -> None:
        self._ops, self._table = ops, weights.embedding
        norms = [layer.attention_norm for layer in weights.layers[1:]] if every_layer else []
        self._final = weights.final_norm
        self._index = {id(norm): index for index, norm in enumerate([*norms, self._final])}
        # Padding rows have the slot -1, and so write to the spare one at the end.
        shape = (len(self._index), slots + 1, self._table.shape[1])
        self.states = torch.empty(shape, dtype=self._table.dtype, device=self._table.device)
        self._deferred: list[Tensor] | None = None

    def __getattr__(self, name: str) -> Any:
        return getattr(self._ops, name)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        self._slots = layout.slots
        return self._ops.qkv(x, layer, cache, layout)

    def add_norm(
        self, x: Tensor, weight: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        x, residual = self._ops.add_norm(x, weight, before_add, residual, norm)
        if id(norm) in self._index:
            rows = x if norm is self._final else residual
            if self._deferred is None:
                self.states[self._index[id(norm)], self._slots] = rows.to(self.states.dtype)
            else:  # `embed` is the op that copies rows
                self._deferred.append(self._ops.embed(self._own_rows[: len(rows)], self._table, 1.0, rows))
        return x, residual

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        """A CUDA graph replays torch's writes too. The CPU's replays only its own ops, so the writes follow it."""
        if self.states.is_cuda:
            return self._ops.capture(step)
        self._own_rows = -1 - torch.arange(self._ops.graph_rows, dtype=torch.int32, device="cpu")
        copies: list[Tensor] = []
        self._deferred = copies
        try:
            replay = self._ops.capture(step)
        finally:
            self._deferred = None
        states, slots = self.states, self._slots

        def replay_and_record() -> Result:
            result = replay()
            states[:, slots] = torch.stack(copies).to(states.dtype)
            return result

        return replay_and_record
