"""Runs a forward call again for `backward`, on the model as it was at that call, whatever has been done to it since."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import DynamicCache

from latentfuse import compat
from latentfuse.acceleration.arguments import CACHE_NAME, Call
from latentfuse.acceleration.checksums import Checksums
from latentfuse.model.inspection import HOOKS
from latentfuse.model.patches import Code


class Original:
    """A session's decoder, out of the script's reach: modules of its own, around the same weights."""

    def __init__(self, decoder: Any, spare_bytes: int) -> None:
        self.parameters = {name: it for name, it in decoder.named_parameters() if name != "embed_tokens.weight"}
        # These stay on the engine's memory when a parameter is given new data.
        self.weights = [it.detach() for it in self.parameters.values()]
        self.checksums = Checksums(self.weights)
        self.sums = self.checksums()
        self.decoder = deepcopy(decoder, {id(it): it for it in decoder.parameters()})
        self._copies: list[Tensor | None] = [None] * len(self.weights)
        self._room = sum(it.nbytes for it in self.weights) <= spare_bytes

    def edited(self) -> bool:
        """Whether any weight has changed in place since this was last asked."""
        before, self.sums = self.sums, self.checksums()
        if before != self.sums:
            self._copies = [it if a == b else None for it, a, b in zip(self._copies, before, self.sums, strict=True)]
        return before != self.sums

    @torch.no_grad()
    def copies(self) -> list[Tensor | None]:
        """The weights' values, if there is room for them. Calls share a copy until its weight changes."""
        if self._room:
            pairs = zip(self.weights, self._copies, strict=True)
            try:
                self._copies = [weight.clone() if copy is None else copy for weight, copy in pairs]
            except torch.OutOfMemoryError:  # the script has taken the memory since
                self._room = False
        return self._copies


class Replay:
    def __init__(self, original: Original, code: Code, call: Call) -> None:
        self._original, self._code, self._call = original, code, call
        self._sums, self._copies = original.sums, original.copies()
        self._versions = list(map(_version, original.weights))
        self.learning = {name: it for name, it in original.parameters.items() if it.requires_grad}

    def __call__(self, embeddings: Tensor) -> list[Tensor]:
        """The embeddings and the `learning` weights, and then what `forward` gathers, joined by transformers' graph."""
        original, call = self._original, self._call
        with torch.enable_grad(), _undisturbed(embeddings.device), self._code.restored():
            edited = [a != b for a, b in zip(self._sums, original.checksums(), strict=True)]
            weights = {name: self._weight(i, name, edited[i]) for i, name in enumerate(original.parameters)}
            memo = {id(original.parameters[name]): weight for name, weight in weights.items()}
            kept = (original.decoder.config, original.decoder.embed_tokens.weight, *original.decoder.buffers())
            # Through a view, so that hooks on the embeddings fire once, in the caller's pass.
            embeddings, cache = embeddings.view_as(embeddings), DynamicCache()  # with no config it drops nothing
            arguments = {"inputs_embeds": embeddings, "output_hidden_states": call.hidden_states, "return_dict": True}
            arguments |= {"use_cache": call.use_cache, CACHE_NAME: cache if call.use_cache else None}
            output = deepcopy(original.decoder, memo | {id(it): it for it in kept})(**arguments)
        # Autograd saves weights by reference. So it must meet the same edits that it would have on the plain model.
        for i, (name, weight) in enumerate(weights.items()):
            now, parameter = original.weights[i], original.parameters[name]
            if edited[i]:
                weight.data.copy_(now)
            if _version(now) != self._versions[i]:
                torch.autograd.graph.increment_version(weight)
            if (parameter.dtype, parameter.device, parameter.shape) == (now.dtype, now.device, now.shape):
                weight.data = parameter.data
        states = output.hidden_states[1:] if call.hidden_states else [output.last_hidden_state]
        caches = compat.cache_tensors(cache) if call.use_cache else []
        return [embeddings, *(weights[name] for name in self.learning), *states, *caches]

    def _weight(self, index: int, name: str, edited: bool) -> Tensor:
        values, copy = self._original.weights[index], self._copies[index]
        if edited:
            if copy is None:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"{name} changed between a forward call and its backward. Call backward first, or give accelerate "
                    "a memory_gib with room for a copy of the weights"
                )
            values = copy.clone()
        return _Valued.apply(self.learning[name], values) if name in self.learning else _Valued.apply(None, values)


class _Valued(torch.autograd.Function):
    """Has the values of one tensor, and sends its gradient to another. It shares a version counter with neither."""

    @staticmethod
    def forward(ctx: Any, parameter: Tensor | None, values: Tensor) -> Tensor:
        return values.data

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


def _version(tensor: Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version


@contextmanager
def _undisturbed(device: torch.device) -> Iterator[None]:
    """Without the modes and global hooks that are on now. None was at the call, or it would not be replayed."""
    with ExitStack() as stack:
        stack.enter_context(torch.autocast(device.type, enabled=False))
        stack.enter_context(torch._C.DisableTorchFunction())
        stack.enter_context(_disable_current_modes())
        for table in HOOKS:
            hooks = getattr(nn.modules.module, f"_global{table}")
            stack.callback(hooks.update, hooks.copy())
            hooks.clear()
        yield
