"""Scores that autograd can differentiate: the decoder on the reference ops, over the prompt's cached KV."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import nullcontext
from typing import Any, ClassVar, TypeVar
from weakref import WeakKeyDictionary

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils.checkpoint import checkpoint

from latentfuse.model.decoder import Decoder
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.linear import Linear
from latentfuse.runtime.execute.modes import AUTOGRAD
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import Step, to_device
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.schedule.score import Scores
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Ints
from latentfuse_kernels.matrix import Matrix
from latentfuse_kernels.reference import rotated_qkv

Result = TypeVar("Result")
Objective = Callable[[Scores], Tensor]

# What one backward pass may keep alive, beside the pool: rows' activations, and copies of their prompts' KV.
PASS_ROWS, PASS_SLOTS = 256, 8192


class _KernelProducts(TorchFunctionMode):
    """Gives the reference ops' products in fp32, and keeps their activations out of float16.

    On a CPU the products go to the kernels, which for a few rows are far faster than torch. Autograd holds a gradient
    in its tensor's dtype, and small ones vanish in float16, so a cast to it only rounds the values and stays in fp32.
    """

    def __init__(self, ops: Ops) -> None:
        super().__init__()
        self._ops = ops

    def _project(self, x: Tensor, weight: Tensor) -> Tensor:
        return (
            self._ops.project(x, Matrix(weight)) if x.is_cpu else torch.mm(x.to(weight.dtype), weight.T, torch.float32)
        )

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.to and args[-1] is torch.float16:
            x = args[0].float()
            return x + (x.half() - x).detach()
        if function is not F.linear:
            return function(*args, **kwargs or {})
        x, weight, bias = (*args, None)[:3]
        product = Linear.apply(self._project, x, weight)
        return product if bias is None else product + bias


class _Softmax(torch.autograd.Function):
    """Over the last axis. On a CPU, torch's own gradient of it rounds differently with the count of threads."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(shares := x.softmax(-1))
        return shares

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        [shares] = ctx.saved_tensors
        return (gradient - (gradient * shares).sum(-1, keepdim=True)).mul_(shares)


def backward_bytes(decoder: Decoder, count: int, rows: int, prompt: int) -> int:
    """About the most that `count` candidates of `rows` rows hold while they are differentiated."""
    spec, inner = decoder.spec, decoder.spec.intermediate
    layers, keys = len(spec.layers), prompt + rows
    activations = rows * (layers * (3 * inner + 5 * spec.hidden) + 2 * spec.vocabulary)
    attention = keys * (2 * spec.kv_heads * spec.head_dim + rows * spec.heads)
    # Four bytes a number, and half as much again that the allocator was measured to hold.
    return 6 * count * (activations + attention * (3 if _recomputes(count, rows, prompt) else layers))


def _recomputes(count: int, rows: int, prompt: int) -> bool:
    """Whether attention runs again in backward, in place of keeping each candidate's KV and weights in each layer."""
    return count * prompt > PASS_SLOTS or count * rows > PASS_ROWS


def differentiable_scores(runner: Runner, tables: list[Ints], candidates: Tensor) -> tuple[Tensor, Tensor]:
    """Logits and final hidden states, in fp32, of [B, n, hidden] candidates, after one table's slots or B tables'."""
    count, rows, _ = candidates.shape
    longest = max(map(len, tables))
    padded = np.stack([np.pad(table, (longest - len(table), 0), constant_values=-1) for table in tables])
    slots = to_device(padded.astype(np.int64), runner.device)
    present = torch.cat([slots >= 0, slots.new_ones(len(slots), rows, dtype=torch.bool)], 1)
    positions = (present.cumsum(1) - 1)[:, longest:].expand(count, -1).flatten()
    columns = torch.arange(longest + rows, device=runner.device)
    distance = columns[longest:, None] - columns
    masks = {
        window: (present[:, None] & (distance >= 0) & (distance < (window or len(columns))))[:, None, None]
        for window in {layer.window for layer in runner.decoder.spec.layers}
    }
    stored, unset = slots.clamp(min=0), slots[:, :, None] < 0

    def attend(index: int, layer: Attention, x: Tensor) -> Tensor:
        q, k, v = (
            part.unflatten(0, (count, rows)).transpose(1, 2).float() for part in rotated_qkv(x, layer, positions)
        )
        past = runner.kv[index][:, :, stored].masked_fill(unset, 0).transpose(1, 2)
        if _recomputes(count, rows, longest):
            return checkpoint(mix, layer, q, k, v, past, use_reentrant=False, preserve_rng_state=False)
        return mix(layer, q, k, v, past)

    def mix(layer: Attention, q: Tensor, k: Tensor, v: Tensor, past: Tensor) -> Tensor:
        past_k, past_v = past.expand(-1, count, -1, -1, -1)
        # A group's queries stand in a row, so that its keys are never copied for each of them.
        grouped = q.reshape(count, layer.kv_heads, -1, layer.head_dim) * layer.scale
        weights = (grouped @ torch.cat([past_k, k], 2).mT).unflatten(2, (-1, rows))
        weights = weights.where(masks[layer.window], -torch.inf)
        weights = (_Softmax.apply(weights) if weights.is_cpu else weights.softmax(-1)).flatten(2, 3)
        mixed = (weights @ torch.cat([past_v, v], 2)).view(q.shape)
        return mixed.transpose(1, 2).reshape(count * rows, -1)

    head, scale = runner.decoder.weights.head.data, runner.decoder.spec.input_scale
    with _KernelProducts(runner.ops) if head.is_cpu or head.dtype == torch.float16 else nullcontext():
        hidden = runner.decoder.forward(candidates.flatten(0, 1).to(head.dtype).float() * scale, Ops(), attend)
    logits = Linear.apply(lambda x, weight: runner.ops.project(x, Matrix(weight)), hidden, head)
    logits = logits * runner.decoder.weights.head.scale
    return logits.unflatten(0, (count, rows)), hidden.float().unflatten(0, (count, rows))


def _scores(logits: Tensor, hidden: Tensor, top_k: int) -> Scores:
    values, ids = logits.topk(top_k)
    return Scores(values - logits.logsumexp(-1, keepdim=True), ids.int(), logits, hidden)


class _Differentiated(Request[Result]):
    phase = "gradient"

    def __init__(self, context: Context, candidates: Tensor, top_k: int, runner: Runner) -> None:
        super().__init__(context)
        self._candidates, self._top_k, self._runner = candidates, top_k, runner


class DifferentiableScore(_Differentiated[Scores]):
    """Scores whose graph leads back to the caller's candidates."""

    def launched(self, step: Step | None) -> None:
        if not self._unfilled:
            self.finish(AUTOGRAD.call(self._score))

    def _score(self) -> Scores:
        return _scores(*differentiable_scores(self._runner, [self._table], self._candidates), self._top_k)


class Gradient(_Differentiated[tuple[Tensor, Tensor]]):
    """An objective's values and gradients. The requests that are ready in one step can share their passes."""

    _ready: ClassVar[WeakKeyDictionary[Batch, list[Gradient]]] = WeakKeyDictionary()

    def __init__(self, context: Context, candidates: Tensor, top_k: int, runner: Runner, objective: Objective) -> None:
        super().__init__(context, candidates, top_k, runner)
        self._objective = objective
        self._peers: list[Gradient] = []

    def forget(self) -> Ints | list[int]:
        self._peers.clear()
        return super().forget()

    def _schedule_own(self, batch: Batch) -> bool:
        self._peers = self._ready.setdefault(batch, [])
        self._peers.append(self)
        return True

    def launched(self, step: Step | None) -> None:
        peers = self._peers.copy()
        self._peers.clear()
        # torch's rounding depends on a pass's shape, so where results must not depend on the batch, each runs alone.
        alone = getattr(self._runner.ops, "batch_invariant", True)
        groups = deque([[peer] for peer in peers] if alone else self._passes(peers))
        while groups:
            group = groups.popleft()
            try:
                AUTOGRAD.call(self._differentiate, group)
            except Exception as error:  # one request's objective, or too little memory beside the pool for them all
                if len(group) > 1:
                    groups += group[::2], group[1::2]
                else:  # a traceback holds the activations
                    group[0].finish(error.with_traceback(None) if isinstance(error, torch.OutOfMemoryError) else error)

    @staticmethod
    def _passes(requests: list[Gradient]) -> Iterator[list[Gradient]]:
        group: list[Gradient] = []
        for request in sorted(requests, key=lambda it: (it._candidates.shape[1], len(it.context))):
            count, rows = sum(len(it._candidates) for it in [*group, request]), request._candidates.shape[1]
            fits = count * rows <= PASS_ROWS and count * len(request.context) <= PASS_SLOTS
            if group and not (fits and rows == group[0]._candidates.shape[1]):
                yield group
                group = []
            group.append(request)
        if group:
            yield group

    def _differentiate(self, group: list[Gradient]) -> None:
        sizes = [len(request._candidates) for request in group]
        candidates = torch.cat([request._candidates for request in group]).requires_grad_()
        tables = [it._table for it in group for _ in range(len(it._candidates) if len(group) > 1 else 1)]
        outputs = differentiable_scores(self._runner, tables, candidates)
        parts = zip(group, *(output.split(sizes) for output in outputs), strict=True)
        values = [request._evaluate(_scores(logits, hidden, request._top_k)) for request, logits, hidden in parts]
        [gradients] = torch.autograd.grad([value.sum() for value in values], candidates, materialize_grads=True)
        for request, value, gradient in zip(group, values, gradients.split(sizes), strict=True):
            request.finish((value.detach(), gradient))

    def _evaluate(self, scores: Scores) -> Tensor:
        values, count = self._objective(scores), len(self._candidates)
        if not isinstance(values, Tensor) or not values.requires_grad:
            raise ValueError(
                "the objective has no gradient; compute it from the Scores with torch ops, without .item()"
            )
        if values.numel() != count:
            raise ValueError(f"the objective must give {count} values, one a candidate, not shape {list(values.shape)}")
        return values.float().reshape(-1)
