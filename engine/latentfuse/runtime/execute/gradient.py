"""Runs a batch forward, keeping its activations, and later backward. Short batches do both as captured graphs."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

from latentfuse.model.decoder import INPUTS
from latentfuse.model.spec import Spec
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.runner import Runner, Shape, Staged
from latentfuse_kernels.backward import gradient_ops_for


@dataclass(frozen=True)
class Pass:
    """A forward pass. Overwrite `streams` and `logits` with the gradients at them, and then call `backward`."""

    streams: dict[int, Tensor]  # fp32 [rows, hidden], at the final point and at each that is tapped
    logits: Tensor
    kept: list[Tensor]  # what `backward` reads, unless it is captured
    backward: Callable[[], dict[int, Tensor]]  # the gradient at each tapped point that it reaches, and at INPUTS


def backward_bytes(spec: Spec, count: int, rows: int, prompt: int) -> int:
    """About the most that `count` candidates of `rows` rows hold while they are differentiated."""
    layer = 2 * spec.intermediate + 4 * spec.hidden + 3 * spec.heads * spec.head_dim
    layer += max(it.delta_net.outputs if it.delta_net else 0 for it in spec.layers)
    row = len(spec.layers) * layer + 2 * spec.kv_values + 2 * spec.vocabulary + 2 * rows * spec.heads
    # Four bytes a number, and half as much again for what the allocator holds.
    return 6 * (count * rows * row + prompt * spec.kv_values + math.prod(spec.state_shape))


class GradientRunner:
    """Its passes can come between a step and the readers of its results, so its ops share no memory with a step's."""

    def __init__(self, runner: Runner) -> None:
        self.runner = runner
        self.forward_ops, self.backward_ops = gradient_ops_for(runner.ops), gradient_ops_for(runner.ops)
        self._static = _constants(runner.graph_rows, runner.static)

    def run(self, batch: Batch, lowest: int, longest: int, caches: list[Tensor] | None = None) -> Pass:
        """Every row is an output, and a sequence has at most `longest`. Backward stops at the point `lowest`.

        A pass on the pool lasts until the next pass. One on its own `caches` is not captured, and lasts while held.
        """
        final = len(self.runner.decoder.spec.layers)
        points = *((point, True) for point, _ in batch.taps.points(final) if point < final), (final, True)
        most = min(self.runner.graph_rows, self.forward_ops.graph_rows) if caches is None else 0
        staged, shape = self.runner.stage(batch, points, most)
        if staged is self.runner.static:
            return self.runner.graph((shape, lowest), partial(self._capture, shape, lowest))()
        streams, logits, kept = self._forward(staged, shape, caches or self.runner.caches)
        given = staged, shape, lowest, longest, _constants(shape.rows, staged), streams, logits, kept
        return Pass(streams, logits, kept, partial(self._backward, *given))

    def _capture(self, shape: Shape, lowest: int) -> Callable[[], Pass]:
        made: dict[str, Any] = {}  # what the captured call gave, without running it
        step = partial(self._forward, self.runner.static, shape, self.runner.caches)
        forward = self.forward_ops.capture(lambda: made.update(outputs=step()))
        streams, logits, kept = made["outputs"]
        given = self.runner.static, shape, lowest, shape.rows, self._static, streams, logits, kept
        captured = Pass(streams, logits, [], self.backward_ops.capture(partial(self._backward, *given)))
        kept.clear()  # so that other passes' graphs can have the same memory
        return lambda: (forward(), captured)[1]

    def _forward(
        self, staged: Staged, shape: Shape, caches: list[Tensor]
    ) -> tuple[dict[int, Tensor], Tensor, list[Tensor]]:
        try:
            self.forward_ops.kept = []
            return *self.runner.forward(staged, shape, self.forward_ops, caches), self.forward_ops.kept
        finally:
            del self.forward_ops.kept

    def _backward(
        self,
        staged: Staged,
        shape: Shape,
        lowest: int,
        longest: int,
        constants: tuple[Tensor, Tensor],
        streams: dict[int, Tensor],
        logits: Tensor,
        kept: list[Tensor],
    ) -> dict[int, Tensor]:
        ops, decoder, (own_rows, zeros) = self.backward_ops, self.runner.decoder, constants
        found: dict[int, Any] = {}
        layout, lines = self.runner.unpack(staged, shape)

        def tap(point: int, gradient: Tensor) -> None:
            if point in lines:  # it gains the gradient at the reading. Then the forward codes clear the replaced rows
                found[point] = ops.tap(gradient, own_rows[: shape.rows], streams[point], True, None, gradient)
                ops.tap(gradient, lines[point], zeros, False, None, gradient)

        at_inputs = decoder.backward(logits, ops, kept.copy(), layout, longest, lowest, tap)
        return found if at_inputs is None else found | {INPUTS: at_inputs}


def _constants(rows: int, staged: Staged) -> tuple[Tensor, Tensor]:
    """For `Ops.tap`: codes that give each row its own vector, and a zero for each of the taps' vectors."""
    return torch.arange(1, rows + 1, dtype=torch.int32, device=staged.codes.device), torch.zeros_like(
        staged.tap_vectors
    )
