"""A span of layers in autograd's graph. Most outputs are never differentiated, so the work waits for `backward`."""

import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor

from latentfuse.acceleration.replay import Replay
from latentfuse.acceleration.rows import Rows
from latentfuse.acceleration.session import Session
from latentfuse.runtime.given_kv import Columns


class Differentiation:
    """What one model's calls know of each other's gradients."""

    def __init__(self, lock: Any) -> None:
        self.lock = lock
        self.replayed = False  # backward has needed transformers' graph since the last call that carried a gradient

    def expects_replay(self) -> bool:
        """A loop that needs transformers' graph had better get it at once, for as long as `watch` sees it go on."""
        expected, self.replayed = self.replayed, False
        return expected

    def watch(self, output: Tensor) -> None:
        if output.requires_grad:
            output.register_hook(lambda _: setattr(self, "replayed", True))


class Span:
    """Its backward pass runs on the engine if only the rows need a gradient, and otherwise on a replay."""

    def __init__(
        self, session: Session, layers: range, columns: Columns, replay: Replay, differentiation: Differentiation
    ) -> None:
        self._session, self._layers, self._columns = weakref.ref(session), layers, columns
        self._replay, self._differentiation = replay, differentiation
        self.built: list[Tensor] = []  # what the replay returned

    def attach(
        self, rows: Tensor, past: Sequence[Tensor], states: list[Tensor], new: list[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """A stage for each of the `states`, fed by the one before, so that a gradient can be taken at any of them."""
        self._rows = Rows(rows)
        # Copies, as scripts edit their embeddings and caches in place after the call.
        self.inputs, self._new = [it.clone() for it in (rows, *past)], new
        learning, count = self._replay.learning(), len(self._layers)
        owners = [*(place // 2 for place in range(len(past))), *(owner for owner, _ in learning)]
        tensors = dict(enumerate([*self.inputs, *(it for _, it in learning)]))
        # By their places in `built`, where each layer's output is followed by its keys and values.
        first, size, source, attached = len(tensors), count // len(states), 0, list[Tensor]()
        for start, state in zip(range(0, count, size), states, strict=True):
            own = range(start, start + size)
            sources = [source, *(i for i, owner in enumerate(owners, 1) if owner in own)]
            results = [source := first + 3 * own[-1], *(first + 3 * it + half for it in own for half in (1, 2))]
            outputs = [state, *new[2 * own.start : 2 * own.stop]]
            tensors[source], *kv = _Stage.apply(self, sources, results, outputs, *(tensors[i] for i in sources))
            attached += kv
        return [tensors[first + 3 * it] for it in range(size - 1, count, size)], attached

    def build(self) -> list[Tensor]:
        if not self.built:
            self._differentiation.replayed = True
            self.built = self._replay(self.inputs[0], self.inputs[1:])
        return self.built

    def on_engine(self, gradient: Tensor) -> Tensor | None:
        """The gradient at the rows, from that at the last layer's output. None if the engine cannot give it."""
        session, columns, lock = self._session(), self._columns, self._differentiation.lock
        if session is None or any(columns.cuts(session.windows[index]) for index in self._layers):
            return None
        padded = ~columns.visible[:, columns.past :]
        if padded.any() and gradient[torch.from_numpy(padded)].any():
            return None
        # On a GPU backward has a thread of its own, which a hook that holds the lock may be waiting for.
        if not self._replay.is_untouched() or not lock.acquire(blocking=session.device.type == "cpu"):
            return None
        try:
            with suppress(torch.OutOfMemoryError, MemoryError):
                first, (rows, *known) = 0, self.inputs
                if not session.has_states:  # which are known only before the first row
                    first, past = self._rows.first_needed(), known
                    known = [it[:, :, :first] for it in self._new]
                    known = [torch.cat(pair, 2) for pair in zip(past, known, strict=True)] if past else known
                later = Columns(columns.visible, columns.positions[:, first:])
                found = session.differentiated(self._layers).backward(
                    rows[:, first:], known, later, gradient[:, first:]
                )
                return torch.nn.functional.pad(found, (0, 0, first, 0))
        finally:
            lock.release()
        return None


class _Stage(torch.autograd.Function):
    """The part of a Span between two sets of its tensors, given by their places in `built`."""

    @staticmethod
    def forward(
        ctx: Any, span: Span, sources: list[int], results: list[int], outputs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.span, ctx.sources, ctx.results = span, sources, results
        ctx.whole = len(outputs) == 1 + len(span._new)
        ctx.save_for_backward(span.inputs[0])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)  # not views, which could not be edited in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises, as autograd does, if an earlier backward pass has freed the graph
        needed, (at_output, *at_kv) = ctx.needs_input_grad[4:], gradients
        rows_alone = not any(needed[1:]) and all(it is None for it in at_kv) and not torch.is_grad_enabled()
        if (
            ctx.whole
            and rows_alone
            and at_output is not None
            and (at_rows := ctx.span.on_engine(at_output)) is not None
        ):
            return None, None, None, None, at_rows, *[None] * len(needed[1:])
        built, pairs = ctx.span.build(), zip(ctx.results, gradients, strict=True)
        used = {i: gradient for i, gradient in pairs if gradient is not None and built[i].requires_grad}
        found = iter(
            torch.autograd.grad(
                [built[i] for i in used],
                [built[i] for i, need in zip(ctx.sources, needed, strict=True) if need],
                list(used.values()),
                allow_unused=True,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
            )
        )
        if ctx.sources[0] == 0:  # the last stage of a backward pass
            ctx.span.built = []
        return None, None, None, None, *(next(found) if need else None for need in needed)
