"""The requests that differentiate: a forward pass over the cached context, the caller's torch, and a backward pass."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
from torch import Tensor

from latentfuse.console import plural
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.gradient import GradientRunner, Pass
from latentfuse.runtime.execute.modes import AUTOGRAD
from latentfuse.runtime.execute.pressure import is_out_of_memory
from latentfuse.runtime.execute.step import Step, to_device
from latentfuse.runtime.execute.walks import NONE, Walk
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.differentiable import Differentiable
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.schedule.score import Candidates, Scores
from latentfuse.runtime.sources import Source
from latentfuse_kernels.arguments import Ints

Result = TypeVar("Result")
Objective = Callable[[Scores], Tensor]


class _Differentiated(Request[Result]):
    """Its own rows are in no step. They have a pass once its context is computed."""

    phase = "gradient"

    def __init__(
        self, context: Context, candidates: Candidates, top_k: int, runner: GradientRunner, sources: list[Source]
    ) -> None:
        super().__init__(context)
        self._call, self._runner = Differentiable(candidates, len(context), top_k, sources, runner.runner), runner
        self.reserve = candidates.rows.shape[1]

    @property
    def lowest(self) -> int:
        """The point at which its backward pass ends."""
        return self._call.lowest

    def _forward(self, group: Sequence[_Differentiated[Any]], slots: Ints | None) -> Pass:
        """The group's rows have these `slots` of the pool or, with None, stand beside a copy of their contexts' KV."""
        tables, used, rows = [it._table for it in group], None, sum(it._call.rows for it in group)
        if slots is None:
            used = np.unique(np.concatenate(tables))
            tables = [used.searchsorted(table).astype(np.int32) for table in tables]
            slots = np.arange(len(used), len(used) + rows, dtype=np.int32)
        batch = Batch(rows, rows)
        for request, table in zip(group, tables, strict=True):
            request._call.first, candidates = len(batch), request._call.candidates
            request.rows_run += request._call.rows
            for number, inputs in enumerate(candidates.rows):
                own = np.concatenate([table, slots[len(batch) :][: len(inputs)]])
                request._add(batch, inputs, own, candidates.edits_of(number), len(inputs), advances=False)
            for site in candidates.reads:
                batch.taps.read(site.point)
        caches = None if used is None else self._copy_caches(np.pad(used, (0, rows)), batch.walks)
        return self._runner.run(batch, min(it._call.lowest for it in group), max(it.reserve for it in group), caches)

    def _copy_caches(self, slots: Ints, walks: list[Walk]) -> list[Tensor]:
        """Those slots of the pool, and the snapshots that the walks load, which are then numbered anew."""
        runner, loads = self._runner.runner, sorted({walk.load for walk in walks} - {NONE})
        for walk in walks:
            walk.load = NONE if walk.load == NONE else loads.index(walk.load)
        kv = runner.kv.index_select(3, to_device(slots, runner.device))
        return runner.by_layer(
            kv, runner.snapshots.index_select(1, to_device(np.array(loads, np.int32), runner.device))
        )


class DifferentiableScore(_Differentiated[Scores]):
    """Scores whose graph leads back to the caller's tensors. It has its own KV, so backward can run at any time."""

    def launched(self, step: Step | None) -> None:
        if self._is_computed():
            self.finish(AUTOGRAD.call(self._call.tracked_scores, self._forward([self], None)))


class Gradient(_Differentiated[tuple[Tensor, list[Tensor]]]):
    """An objective's values and gradients. The requests that are ready in one step share their passes."""

    _ready: ClassVar[WeakKeyDictionary[Batch, list[Gradient]]] = WeakKeyDictionary()

    def __init__(self, *given: Any, objective: Objective) -> None:
        super().__init__(*given)
        self._objective = objective
        self._peers: list[Gradient] = []

    def forget(self) -> Ints | list[int]:
        self._peers.clear()
        return super().forget()

    def _schedule_own(self, batch: Batch) -> bool:
        if self._catch_up(batch, self._table):
            self._peers = self._ready.setdefault(batch, [])
            self._peers.append(self)
        return True

    def launched(self, step: Step | None) -> None:
        groups = deque(self._groups())
        self._peers.clear()
        while groups:
            if not (group := [request for request in groups.popleft() if not request.done]):
                continue
            try:
                self._differentiate(group)
            except Exception as error:  # too little memory beside the pool for them all
                if len(group) > 1:
                    groups += group[::2], group[1::2]
                else:  # a traceback holds the activations
                    group[0].finish(error.with_traceback(None) if is_out_of_memory(error) else error)

    def _groups(self) -> Iterator[list[Gradient]]:
        group: list[Gradient] = []
        for request in sorted(self._peers, key=lambda it: it._call.lowest):
            if sum(it._call.rows for it in [*group, request]) > self._runner.forward_ops.graph_rows:
                yield group
                group = []
            group.append(request)
        yield group

    def _differentiate(self, group: list[Gradient]) -> None:
        slots = self.allocator.take(sum(it._call.rows for it in group))
        try:
            run, values = self._forward(group, slots), {}
            for request in group:
                try:
                    values[request], gradients = AUTOGRAD.call(request._evaluate, run)
                    request._call.seed(run, gradients)
                except Exception as error:
                    if is_out_of_memory(error):
                        raise
                    request.finish(error)
            found = run.backward() if values else {}
        finally:
            self.allocator.give([] if slots is None else slots)
        for request, value in values.items():
            request.finish((value, request._call.gradients(found)))

    def _evaluate(self, run: Pass) -> tuple[Tensor, Sequence[Tensor]]:
        """The objective's values, and their gradients at its outputs."""
        outputs = [it.detach().requires_grad_() for it in self._call.outputs(run)]
        values = self._objective(self._call.scores(run, *(it.clone() for it in outputs)))
        if not isinstance(values, Tensor) or not values.requires_grad:
            raise ValueError(
                "the objective has no gradient; compute it from the Scores with torch ops, without .item()"
            )
        if values.numel() != (count := len(outputs[0])):
            wanted, shape = plural(count, "value"), list(values.shape)
            raise ValueError(f"the objective must give {wanted}, one a candidate, not shape {shape}")
        return values.detach().float().reshape(-1), torch.autograd.grad(values.sum(), outputs, materialize_grads=True)
