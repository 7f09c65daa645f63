"""An engine as a cache of prompts, for callers that send whole inputs again and want KV and states back as tensors."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.engine import Engine
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.kv.prefix_tree import PrefixTree
from latentfuse.runtime.schedule.prefill import Prefill


class PrefixCache:
    def __init__(self, engine: Engine, points: Sequence[int]) -> None:
        """The engine must be new. It then keeps each position's residual stream at these points beside its KV."""
        self._engine, self._scheduler, self._runner = engine, engine.scheduler, engine.scheduler.runner
        self._runner.keep_states(points)
        self._tree = PrefixTree(self._scheduler.allocator)

    def find(self, rows: Tensor) -> tuple[Context, int]:
        """The context of [n, hidden] fp32 rows, on the KV of their longest known prefix, and that prefix's length."""
        context = self._tree.context(rows)
        for node, used in reversed(context.lineage()):
            if node.allocation.computed:
                return context, node.start + min(node.allocation.computed, used)
        return context, 0

    def forget(self) -> None:
        self._tree.clear()
        self._scheduler.drop_kv()

    @torch.inference_mode(False)
    def compute(self, contexts: list[Context]) -> Tensor:
        """[B, longest]: the contexts' slots, padded on the left, and valid until the engine next runs."""
        self._engine.run(lambda model: model.gather(map(Prefill, contexts)))
        lineages = [context.lineage() for context in contexts]
        if any(node.allocation.computed < used for lineage in lineages for node, used in lineage):
            # Rows that they do not use crowded one of them out. Alone, they fit.
            self._scheduler.allocator.evict_all()
            return self.compute(contexts)
        padded = np.empty((len(contexts), max(map(len, contexts))), np.int64)
        for row, lineage in zip(padded, lineages, strict=True):
            table = np.concatenate([node.allocation.slots[:used] for node, used in lineage])
            row[: -len(table)], row[-len(table) :] = table[0], table
        return to_device(padded, self._engine.device)

    def states(self, slots: Tensor, point: int) -> Tensor:
        """[B, n, hidden] for [B, n] slots."""
        return self._runner.states[point].index_select(0, slots.flatten()).unflatten(0, slots.shape)

    def keys_and_values(self, slots: Tensor) -> list[Tensor]:
        """[B, kv_heads, n, head_dim] each: the first layer's keys, its values, the second's keys and so on."""
        heads, pool, width = self._runner.kv.shape[2:]
        rows = (slots[:, None] + torch.arange(0, heads * pool, pool, device=slots.device)[:, None]).flatten()
        planes = self._runner.kv.view(-1, heads * pool, width)
        return [plane.index_select(0, rows).view(len(slots), heads, -1, width) for plane in planes]
