"""One call's rows in a pass, as autograd sees them: from the pass's outputs to Scores, and back to the sources."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.decoder import INPUTS
from latentfuse.runtime.execute.gradient import Pass
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.kv.edits import select_rows
from latentfuse.runtime.schedule.score import Candidates, Scores
from latentfuse.runtime.sources import Source
from latentfuse_kernels import Ops


class Differentiable:
    """Candidates that follow `start` positions. Their rows in a pass begin at `first`."""

    def __init__(self, candidates: Candidates, start: int, top_k: int, sources: list[Source], runner: Runner) -> None:
        self.candidates, self._start, self._top_k, self._sources = candidates, start, top_k, sources
        self._ops, self._input_scale = runner.ops, runner.decoder.spec.input_scale
        self.first, self.rows = 0, candidates.rows.shape[:2].numel()
        self.lowest = min(candidates.edits[it.edits[0]].point if it.edits else INPUTS for it in sources)

    def outputs(self, run: Pass) -> list[Tensor]:
        """Views of its part of the logits, and of each stream."""
        return [self._own(it) for it in (run.logits, *run.streams.values())]

    def scores(self, run: Pass, logits: Tensor, *streams: Tensor) -> Scores:
        """From copies of `outputs`."""
        at = dict(zip(run.streams, streams, strict=True))
        readings = tuple(select_rows(at[it.point], it.positions, -self._start) for it in self.candidates.reads)
        logprobs, ids = _TopK.apply(logits, self._ops, self._top_k)
        return Scores(logprobs, ids, logits, at[max(at)], readings)

    def tracked_scores(self, run: Pass) -> Scores:
        """Their graph leads back to the sources' tensors. The pass must be its own, on KV of its own."""
        return self.scores(run, *_Outputs.apply(self, run, *(it.tensor.to(run.logits) for it in self._sources)))

    def seed(self, run: Pass, gradients: Sequence[Tensor]) -> None:
        """Give the pass the gradients at `outputs`."""
        for output, gradient in zip(self.outputs(run), gradients, strict=True):
            output.copy_(gradient)

    def gradients(self, found: dict[int, Tensor]) -> list[Tensor]:
        """Each source's, from what `Pass.backward` found."""
        at_edits = {}
        for index, edit in reversed(list(enumerate(self.candidates.edits))):
            if edit.point >= self.lowest:
                stream = self._own(found[edit.point])
                places = to_device(np.array(edit.positions) - self._start, stream.device)
                at_edits[index] = _sum_to(stream[:, places], edit.vectors[None].shape[-3:])
                if edit.replaces:  # which undid the earlier edits there
                    stream.index_fill_(1, places, 0.0)
        return [
            torch.stack([at_edits[index] for index in source.edits]).sum(0).reshape(source.tensor.shape)
            if source.edits
            else self._own(found[INPUTS]) * self._input_scale
            for source in self._sources
        ]

    def _own(self, rows: Tensor) -> Tensor:
        return rows[self.first : self.first + self.rows].unflatten(0, self.candidates.rows.shape[:2])


def _sum_to(gradient: Tensor, shape: Sequence[int]) -> Tensor:
    """Over the positions and candidates that share a vector. Unlike `sum`, it rounds alike on any count of threads."""
    for axis in (1, 0):
        gradient = gradient.cumsum(axis).narrow(axis, -1, 1) if shape[axis] == 1 else gradient
    return gradient


class _TopK(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, logits: Tensor, ops: Ops, k: int) -> tuple[Tensor, Tensor]:
        logprobs, ids = (it.view(*logits.shape[:2], k).clone() for it in ops.top_k(logits.flatten(0, 1), k))
        ctx.save_for_backward(logits, ids)
        return logprobs, ids

    @staticmethod
    def backward(ctx: Any, gradient: Tensor, _: Any) -> tuple[Tensor, None, None]:
        logits, ids = ctx.saved_tensors
        spread = logits.softmax(-1) * -gradient.sum(-1, keepdim=True)
        return spread.scatter_add_(-1, ids.long().clamp(min=0), gradient), None, None


class _Outputs(torch.autograd.Function):
    """Joins a pass to autograd's graph, which then owns its activations, and frees them as it does any others."""

    @staticmethod
    def forward(ctx: Any, call: Differentiable, run: Pass, *tensors: Tensor) -> tuple[Tensor, ...]:
        ctx.call, ctx.run = call, run
        ctx.save_for_backward(*run.kept)
        run.kept.clear()
        return tuple(it.clone() for it in call.outputs(run))

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        try:
            ctx.run.kept[:] = ctx.saved_tensors
            ctx.call.seed(ctx.run, gradients)
            return None, None, *ctx.call.gradients(ctx.run.backward())
        finally:
            ctx.run.kept.clear()
