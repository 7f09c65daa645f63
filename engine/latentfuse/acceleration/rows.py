"""Which rows of an input need their gradient. Scripts put a few rows that learn among many that are constant."""

import sys
import threading
import weakref
from bisect import bisect_left
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.utils.hooks import RemovableHandle

WRITTEN = "torch::autograd::CopySlices"  # `x[span] = rows`. Its first edge leads to the same tensor as it was before
# Autograd's nodes that only send each number of a gradient on, to one place or another.
ROUTES = (
    *(WRITTEN, "CatBackward0", "StackBackward0", "IndexPutBackward0", "IndexCopyBackward0", "MaskedScatterBackward0"),
    *("UnsqueezeBackward0", "ViewBackward0", "ExpandBackward0", "SliceBackward0", "AsStridedBackward0"),
)
HOOKS = "latentfuse.hooks"  # in a node's metadata: the table of its tensor's hooks, which the node does not show


class _Mark(threading.local):
    """A moment, by autograd's count of the thread's nodes and by torch's count of every hook ever registered."""

    nodes, hooks = 0, -1

    def set(self) -> None:
        self.nodes, self.hooks = torch.autograd._get_sequence_nr(), RemovableHandle.next_id

    def rules_out_hooks(self, node: Any) -> bool:
        return self.hooks == RemovableHandle.next_id and node._sequence_nr() >= self.nodes


MARK = _Mark()


class Rows:
    """A [B, n, hidden] tensor's place in autograd's graph at the time of a call."""

    def __init__(self, rows: Tensor) -> None:
        self._node, self._like = rows.grad_fn, (rows.shape, rows.dtype, rows.device)
        tensors: list[Any] = [it for it in (rows, rows._base) if it is not None and it.grad_fn is not None]
        # A write drops the table, and `x[span] += rows` is two writes. No hook can be put on a past version, though.
        node = tensors[-1].grad_fn if tensors else None
        while node and node.name() == WRITTEN and (node := node.next_functions[0][0]) and MARK.rules_out_hooks(node):
            node.metadata.setdefault(HOOKS, ({}, weakref.ref(tensors[-1])))
        for tensor in tensors:
            if tensor.grad_fn.name() in ROUTES:
                tensor.register_hook(print).remove()  # so that it has the table, into which later hooks go too
                tensor.grad_fn.metadata[HOOKS] = tensor._backward_hooks, weakref.ref(tensor)

    def first_needed(self) -> int:
        """During backward: a count of leading rows whose gradient autograd drops before anything can see it."""
        shape, dtype, device = self._like
        if _is_asked_at_a_result():
            return 0

        def escapes(count: int) -> bool:
            marked = torch.zeros(shape, dtype=dtype, device=device)
            marked[:, :count] = torch.nan
            return _escapes(self._node, marked)

        first = bisect_left(range(1, shape[1]), True, key=escapes)
        MARK.set()  # after its own hooks
        return first


def _escapes(node: Any, gradient: Tensor) -> bool:
    """Whether a NaN in the gradient reaches a node that may compute with it, or may show it to the script."""
    while _is_unwatched(node):
        results = node(gradient)
        pairs = zip(node.next_functions, results if isinstance(results, tuple) else [results], strict=True)
        reached = [(to, it) for (to, _), it in pairs if to is not None and it is not None and it.sum().isnan()]
        if len(reached) != 1:
            return bool(reached)
        [(node, gradient)] = reached
    return True


def _is_unwatched(node: Any) -> bool:
    """Whether it is one of ROUTES that made a call's input or its base, and neither it nor that tensor has a hook."""
    if node is None or node.name() not in ROUTES or HOOKS not in node.metadata:
        return False
    hooks, tensor = node.metadata[HOOKS]
    if hooks or getattr(tensor(), "retains_grad", False):
        return False
    with node.register_prehook(print) as before, node.register_hook(print) as after:
        return len(before.hooks_dict_ref()) == len(after.hooks_dict_ref()) == 1


def _is_asked_at_a_result() -> bool:
    """Whether this pass may have `inputs` that are not leaves. Only the caller's frame says, on its own thread."""
    if torch.autograd._is_checkpoint_valid():  # it has no `inputs`
        return False
    frame: FrameType | None = sys._getframe()
    while frame and frame.f_code is not torch.autograd.graph._engine_run_backward.__code__:
        frame = frame.f_back
    inputs = frame.f_locals["args"][3] if frame else [None]  # after the gradients, retain_graph and create_graph
    return not all(isinstance(it, Tensor) and it.is_leaf for it in inputs)
