"""Which rows of an input need their gradient. Scripts put a few rows that learn among many that are constant."""

import sys
import weakref
from bisect import bisect_left
from types import FrameType
from typing import Any

import torch
from torch import Tensor

# Autograd's nodes that only send each number of a gradient on, to one place or another.
ROUTES = (
    *("torch::autograd::CopySlices", "IndexPutBackward0", "IndexCopyBackward0", "MaskedScatterBackward0"),
    *("CatBackward0", "StackBackward0"),
    *("UnsqueezeBackward0", "ViewBackward0", "ExpandBackward0", "SliceBackward0", "AsStridedBackward0"),
)
HOOKS = "latentfuse.hooks"  # in a node's metadata: the table of its tensor's hooks, which the node does not show


class Rows:
    """A [B, n, hidden] tensor's place in autograd's graph at the time of a call."""

    def __init__(self, rows: Tensor) -> None:
        self._node, self._like = rows.grad_fn, (rows.shape, rows.dtype, rows.device)
        for tensor in (rows, rows._base):
            node: Any = None if tensor is None else tensor.grad_fn
            if tensor is not None and node is not None and node.name() in ROUTES:
                tensor.register_hook(print).remove()  # so that it has the table, into which later hooks go too
                node.metadata[HOOKS] = tensor._backward_hooks, weakref.ref(tensor)

    def first_needed(self) -> int:
        """During backward: a count of leading rows whose gradient autograd drops before anything can see it."""
        shape, dtype, device = self._like
        if _is_asked_at_a_result():
            return 0

        def escapes(count: int) -> bool:
            marked = torch.zeros(shape, dtype=dtype, device=device)
            marked[:, :count] = torch.nan
            return _escapes(self._node, marked)

        return bisect_left(range(1, shape[1]), True, key=escapes)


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
    if node is None or HOOKS not in node.metadata:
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
