"""An engine as a cache of prompts, for callers that send whole inputs again and want KV and states back as tensors."""

from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from copy import copy
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from latentfuse.runtime.engine import Engine
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.given_states import with_states
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.kv.prefix_tree import PrefixTree
from latentfuse.runtime.schedule.prefill import Prefill
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.tasks.turns import Turns


class PrefixCache:
    def __init__(self, engine: Engine, points: Sequence[int]) -> None:
        """The engine must be new. It then keeps each position's residual stream at these points beside its KV."""
        self._scheduler, self._runner = engine.scheduler, engine.scheduler.runner
        self._turns = Turns(self._scheduler)  # a part has its own, but the pool is always that of `_scheduler`
        self._runner.keep_states(points)
        self._tree = PrefixTree(self._scheduler.allocator)
        self._layers: range | None = None
        self._held: dict[Context, Tensor] = {}  # with their KV, laid out as the pool's

    def part(self, layers: range) -> "PrefixCache":
        """A cache in the same pool, whose rows enter the first of those layers and go through no others."""
        part, whole = copy(self), self._scheduler
        part._layers, part._runner = layers, self._runner.part(layers, with_states=True)
        part._turns = Turns(Scheduler(part._runner, whole.allocator, None, whole.timeline))
        return part

    def find(self, rows: Tensor) -> tuple[Context, int]:
        """The context of [n, hidden] fp32 rows, on the KV of their longest known prefix, and that prefix's length."""
        context = self._tree.context(rows, self._layers)
        for node, used in reversed(context.lineage()):
            if node.allocation.computed:
                return context, node.start + min(node.allocation.computed, used)
        return context, 0

    def forget(self) -> None:
        self._tree.clear()
        self._scheduler.drop_kv()

    @contextmanager
    def holding(self, keys_and_values: Sequence[Tensor], visible: NDArray[np.bool_]) -> Iterator[list[Context]]:
        """Contexts on the caller's KV, given as `keys_and_values` returns it, at the [B, n] columns that are `visible`.

        They cannot be computed, so they stay pinned, and are written again whenever the pool has been dropped.
        """
        allocator, held = self._scheduler.allocator, {}
        for row, columns in enumerate(visible):
            kept = to_device(columns.nonzero()[0], self._runner.device)
            planes = torch.stack([it[row].index_select(1, kept) for it in keys_and_values])
            held[Context(allocator, [0] * len(kept))] = planes.unflatten(0, (-1, 2))
        try:
            self._held.update(held)
            yield list(held)
        finally:
            for context in held:
                self._held.pop(context, None)
                context.allocation.pins = 0
                context.evict()

    def _write_held(self) -> None:
        allocator = self._scheduler.allocator
        for context, kv in self._held.items():
            if not context.allocation.pins:
                if (slots := allocator.take(len(context))) is None:
                    raise MemoryError("the pool has no room for the caller's cache")
                allocator.adopt(context.allocation, slots)
                allocator.pin(context.allocation)
                self._runner.kv[:, :, :, to_device(slots.astype(np.int64), kv.device)] = kv

    def steps(self, requests: Sequence[Request[Any]]) -> Generator[None, None, None]:
        """Run them, and pause after each step. The first error is raised, and closing it cancels the rest."""
        scheduler, outcomes = self._turns.scheduler, list[Any]()
        try:
            for request in requests:
                request.on_done = outcomes.append
                scheduler.submit(request)
            while not all(request.done for request in requests):
                with self._turns.turn():
                    if self._layers is None:
                        self._write_held()
                    self._turns.step()
                if error := next((it for it in outcomes if isinstance(it, Exception)), None):
                    raise error
                yield
        finally:
            for request in requests:
                scheduler.cancel(request)

    @torch.inference_mode(False)
    def compute(self, contexts: list[Context]) -> Tensor:
        """[B, longest]: the contexts' slots, padded on the left, and valid until the engine next runs."""
        with closing(self.steps([Prefill(context) for context in contexts])) as steps:
            list(steps)
        lineages = [context.lineage() for context in contexts]
        if any(node.allocation.computed < used for lineage in lineages for node, used in lineage):
            # Rows that they do not use crowded one of them out. Alone, they fit.
            self._scheduler.allocator.evict_all()
            return self.compute(contexts)
        padded = np.empty((len(contexts), max(map(len, contexts))), np.int64)
        for row, lineage in zip(padded, lineages, strict=True):
            table = np.concatenate([node.allocation.slots[:used] for node, used in lineage])
            row[: -len(table)], row[-len(table) :] = table[0], table
        return to_device(padded, self._runner.device)

    def states(self, slots: Tensor, point: int) -> Tensor:
        """[B, n, hidden] for [B, n] slots. It is not a view, so autograd lets it be edited in place."""
        return self._runner.states[point].index_select(0, slots.flatten()).unflatten(0, slots.shape).detach()

    def keys_and_values(self, contexts: list[Context], slots: Tensor) -> list[Tensor]:
        """[B, kv_heads, n, head_dim] each: the first layer's keys, its values, the second's keys and so on.

        A layer with a recurrent state has that in their place, as it is at the ends of the computed `contexts`.
        """
        heads, pool, width = self._runner.kv.shape[2:]
        rows = (slots[:, None] + torch.arange(0, heads * pool, pool, device=slots.device)[:, None]).flatten()
        planes = self._runner.kv.flatten(0, 1).flatten(1, 2)
        tensors = [plane.index_select(0, rows).view(len(slots), heads, -1, width) for plane in planes]
        if not len(self._runner.snapshots):
            return tensors
        return with_states(self._runner.decoder, tensors, torch.stack([self._snapshot(it) for it in contexts], 1))

    def _snapshot(self, context: Context) -> Tensor:
        """A later context may have taken its place. It is then computed again, which takes no slots."""
        slot = int(self.compute([context])[0, -1])
        assert self._scheduler.allocator.snapshots
        return self._runner.snapshots[:, self._scheduler.allocator.snapshots.by_slot[slot]].clone()
