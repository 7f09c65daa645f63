"""Checks what callers pass as prompts, and turns it into contexts."""

from collections.abc import Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.runtime.cache import Cache
from latentfuse.runtime.context import Context, Inputs
from latentfuse.runtime.step import to_device

Prompt = str | Sequence[int] | Tensor | np.ndarray | Context


def require_int(name: str, value: Any, least: int, most: int | None = None) -> None:
    if not isinstance(value, Integral) or int(value) < least or (most is not None and int(value) > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")


class PromptReader:
    def __init__(self, checkpoint: Checkpoint, cache: Cache, check_values: bool) -> None:
        self._checkpoint, self._spec, self._cache = checkpoint, checkpoint.decoder.spec, cache
        # Looking at a GPU's values waits for it, which a method's loop must not. A NaN then shows in the logits.
        self._check_values = check_values

    def context(self, parts: Sequence[Prompt]) -> Context:
        context = Context(self._cache, [])
        for index, part in enumerate(parts):
            if not isinstance(part, Context):
                inputs = self._inputs(part, at_start=not len(context))
                context = Context(self._cache, inputs, context) if len(inputs) else context
            elif part.cache is not self._cache:
                raise ValueError("this Context belongs to another Engine")
            elif index:
                raise ValueError("a Context can only come first in a prompt, as its KV depends on what precedes it")
            else:
                context = part
        return context

    def require_room(self, prompt: int, extra: int = 0, what: str = "") -> None:
        need = f"a prompt of {prompt:,} positions" + (f" plus {what} ({extra:,})" if extra else "")
        shorten = "shorten the prompt" + (" or lower max_new_tokens" if what == "max_new_tokens" else "")
        if prompt + extra > self._spec.context_length:
            raise ValueError(f"{need} exceeds the model's context length of {self._spec.context_length:,}; {shorten}")
        if prompt + extra > self._cache.size:
            slots = f"{prompt + extra:,} KV slots but the pool has {self._cache.size:,}"
            raise ValueError(f"{need} needs {slots}; raise kv_tokens, or {shorten}")

    def vectors(self, vectors: Any, name: str, axes: str) -> Tensor:
        """A private fp32 copy on the device, so that later edits in place change nothing here."""
        vectors = torch.as_tensor(vectors)
        shape = f"[{axes}, {self._spec.hidden}]"
        if vectors.ndim != axes.count(",") + 2 or vectors.shape[-1] != self._spec.hidden:
            raise ValueError(f"{name} must have the shape {shape}, not {list(vectors.shape)}")
        if not vectors.is_floating_point():
            raise ValueError(f"{name} must be floating-point {shape}, not {vectors.dtype}")
        if vectors.ndim == 3 and not vectors.numel():
            raise ValueError(f"{name} of shape {list(vectors.shape)} are empty")
        copy = vectors.detach().to(self._checkpoint.device, torch.float32, copy=True).contiguous()
        if (self._check_values or not copy.is_cuda) and not copy.isfinite().all():
            place = (~copy.isfinite()).nonzero()[0].tolist()
            raise ValueError(f"{name} hold {'NaN' if copy[tuple(place)].isnan() else 'an infinity'} at index {place}")
        return copy

    def id_tensor(self, ids: Any) -> Tensor:
        """Ids of any shape, on the device."""
        if isinstance(ids, Tensor) and ids.is_cuda and not self._check_values:
            return ids
        return to_device(self._ids(ids), self._checkpoint.device)

    def _inputs(self, part: Any, at_start: bool) -> Inputs:
        if isinstance(part, str):
            part = self._checkpoint.chat.encode(part, at_start)
        if not isinstance(part, Tensor | np.ndarray | Sequence):
            raise TypeError(f"a prompt is text, token ids, vectors or a Context, not {type(part).__name__}")
        if isinstance(part, Tensor | np.ndarray) and part.ndim > 1 and torch.as_tensor(part).is_floating_point():
            return self.vectors(part, "prompt vectors", "n")
        ids = self._ids(part)
        if ids.ndim != 1:
            raise ValueError(f"a prompt's token ids must be 1-D, not of shape {list(ids.shape)}; pass each row apart")
        return ids.tolist()

    def _ids(self, ids: Any) -> np.ndarray:
        if isinstance(ids, Tensor) and ids.is_floating_point():
            raise ValueError(
                f"expected integer token ids or [n, {self._spec.hidden}] vectors, not {list(ids.shape)} floats"
            )
        array = np.array(ids.cpu().numpy() if isinstance(ids, Tensor) else ids)
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"token ids must be integers, not {array.ravel().tolist()[0]!r}")
        if len(outside := array[(array < 0) | (array >= self._spec.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self._spec.vocabulary:,} tokens")
        return array.astype(np.int64)
