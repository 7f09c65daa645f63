"""Checks what callers pass as prompts and candidates, and turns it into contexts and tensors."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.budget import require_memory
from latentfuse.runtime.kv.context import Context, Inputs

Prompt = str | Sequence[int] | Tensor | np.ndarray | Context
MAX_CANDIDATE_ROWS = 1 << 20  # of one call's candidates


def require_int(name: str, value: Any, least: int, most: int | None = None) -> int:
    if not isinstance(value, Integral) or int(value) < least or (most is not None and int(value) > most):
        bounds = f"of at least {least}" if most is None else f"from {least} to {most:,}"
        raise ValueError(f"{name} must be an integer {bounds}, not {value!r}")
    return int(value)


def require_switches(**switches: Any) -> None:
    """A layer's number, or a list of them, would otherwise pass for True."""
    for name, value in switches.items():
        if not isinstance(value, bool | np.bool_):
            raise TypeError(
                f"{name} must be True or False, not {reprlib.repr(value)}; taps=Tap.read(layer) reads a layer"
            )


def as_prompts(prompts: Any) -> Iterable[Prompt]:
    """Several prompts, from several or from one."""
    if isinstance(prompts, Tensor) or (isinstance(prompts, np.ndarray) and np.issubdtype(prompts.dtype, np.number)):
        one = prompts.ndim <= 1 + _is_floating(prompts)
    elif isinstance(prompts, list | tuple):
        one = bool(prompts) and isinstance(prompts[0], Integral)
    else:
        one = isinstance(prompts, str | Mapping) or not isinstance(prompts, Iterable)  # never a mapping's keys
    return [prompts] if one else prompts


class PromptReader:
    def __init__(self, checkpoint: Checkpoint, allocator: SlotAllocator, check_values: bool) -> None:
        self._checkpoint, self._spec, self._allocator = checkpoint, checkpoint.decoder.spec, allocator
        # Looking at a GPU's values waits for it, which a method's loop must not. A NaN then shows in the logits.
        self._check_values = check_values

    def context(self, parts: Sequence[Prompt]) -> Context:
        """Each part but a leading Context becomes a new link."""
        context = Context(self._allocator, [])
        for index, part in enumerate(parts):
            if not isinstance(part, Context):
                inputs = self._inputs(part, len(context))
                context = Context(self._allocator, inputs, context) if len(inputs) else context
            elif part.allocator is not self._allocator:
                raise ValueError("this Context belongs to another Engine, or was unpickled; prefill its prompt again")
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
        if prompt + extra > self._allocator.size:
            slots = f"{prompt + extra:,} KV slots but the pool has {self._allocator.size:,}"
            raise ValueError(f"{need} needs {slots}; raise kv_tokens, or {shorten}")

    def candidates(self, candidates: Any) -> Tensor:
        """[G, n, hidden], from that or from [G, n] ids. Vectors are checked by shape alone, and keep their graph."""
        listed = isinstance(candidates, list | tuple) and candidates and isinstance(candidates[0], Tensor)
        rows = torch.stack(candidates) if listed else torch.as_tensor(candidates)
        are_ids = rows.ndim == 2 and not rows.is_floating_point()
        rows = self.embed(rows) if are_ids else self._shaped(rows, "candidates", "G", "n")
        if not rows.numel():
            raise ValueError(f"candidates of shape {list(rows.shape)} are empty")
        if (count := rows.shape[0] * rows.shape[1]) > MAX_CANDIDATE_ROWS:
            raise ValueError(f"candidates have {count:,} rows (G * n) but a call takes {MAX_CANDIDATE_ROWS:,}")
        return rows

    def private(self, vectors: Tensor, name: str) -> Tensor:
        """An fp32 copy on the device, so that later edits in place change nothing here."""
        copy = vectors.detach().to(self._checkpoint.device, torch.float32, copy=True).contiguous()
        if (self._check_values or not copy.is_cuda) and not copy.isfinite().all():
            place = np.unravel_index(int(copy.isfinite().byte().argmin()), copy.shape)
            kind = "NaN" if copy[place].isnan() else "an infinity"
            raise ValueError(f"{name} hold {kind} at index {[int(index) for index in place]}")
        return copy

    def embed(self, ids: Any) -> Tensor:
        """Ids of any shape to their vectors."""
        if isinstance(ids, Tensor) and ids.is_cuda and not (self._check_values or ids.is_floating_point()):
            inside = ids.clamp(0, self._spec.vocabulary - 1)  # an index past the table would ruin the CUDA context
            return self._checkpoint.embed(inside).masked_fill((inside != ids)[..., None], torch.nan)
        array, device = self._ids(ids), self._checkpoint.device
        require_memory(f"{array.size:,} embeddings", array.size * self._spec.hidden * 4, device, "embed fewer at once")
        return self._checkpoint.embed(to_device(self._known(array), device))

    def _inputs(self, part: Any, start: int) -> Inputs:
        if isinstance(part, str):
            part = self._checkpoint.chat.encode(part, at_start=not start)
        if not isinstance(part, Tensor | np.ndarray | Sequence) or isinstance(part, bytes):
            hint = "; pass its input_ids" if isinstance(part, Mapping) and "input_ids" in part else ""
            raise TypeError(f"a prompt is text, token ids, vectors or a Context, not {type(part).__name__}{hint}")
        if isinstance(part, Tensor | np.ndarray):
            floating = _is_floating(part)
            if part.ndim == 2 + floating and len(part) == 1:  # a batch of one, as transformers makes
                part = part[0]
            if floating and part.ndim > 1:
                vectors = self._shaped(part, "prompt vectors", "n")
                self._require_context(start + len(vectors))
                return self.private(vectors, "prompt vectors")
        if getattr(part, "ndim", 1):
            self._require_context(start + len(part))
        ids = self._ids(part)
        if ids.ndim != 1:
            raise ValueError(f"a prompt's token ids must be 1-D, not of shape {list(ids.shape)}; pass each row apart")
        return self._known(ids).tolist()

    def _require_context(self, length: int) -> None:
        """Before anything is copied. The pool's turn comes later, when the whole request's need is known."""
        if length > self._spec.context_length:
            self.require_room(length)

    def _shaped(self, vectors: Any, name: str, *axes: str) -> Tensor:
        vectors, shape = torch.as_tensor(vectors), f"[{', '.join(axes)}, {self._spec.hidden}]"
        if vectors.ndim != len(axes) + 1 or vectors.shape[-1] != self._spec.hidden:
            raise ValueError(f"{name} must have the shape {shape}, not {list(vectors.shape)}")
        if not vectors.is_floating_point():
            raise ValueError(f"{name} must be floating-point {shape}, not {vectors.dtype}")
        return vectors

    def _ids(self, ids: Any) -> np.ndarray:
        if isinstance(ids, Tensor) and ids.is_floating_point():
            raise ValueError(
                f"expected integer token ids or [n, {self._spec.hidden}] vectors, not {list(ids.shape)} floats"
            )
        if isinstance(ids, str):
            raise TypeError("expected token ids, not text; get them from chat.encode(text)")
        try:
            array = np.asarray(ids.cpu() if isinstance(ids, Tensor) else ids)
        except ValueError:
            raise ValueError("token ids must be a flat list; join parts with prefill(part, after=context)") from None
        if array.size and array.dtype.kind not in "iu":
            raise ValueError(f"token ids must be integers, not {reprlib.repr(array.item(0))}")
        return array

    def _known(self, ids: np.ndarray) -> np.ndarray:
        if len(outside := ids[(ids < 0) | (ids >= self._spec.vocabulary)]):
            raise ValueError(f"token id {outside[0]} is outside the vocabulary of {self._spec.vocabulary:,} tokens")
        return ids.astype(np.int64)


def _is_floating(array: Tensor | np.ndarray) -> bool:
    return array.is_floating_point() if isinstance(array, Tensor) else array.dtype.kind == "f"
