"""Runs layers again for `backward`, as they were at the forward call, whatever has been done to them since."""

from bisect import bisect_right
from collections import OrderedDict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from copy import deepcopy
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import _disable_current_modes
from transformers import DynamicCache

from latentfuse import compat
from latentfuse.acceleration.checksums import Checksums
from latentfuse.model.inspection import HOOKS
from latentfuse.model.patches import Code
from latentfuse.model.sharing import placement


class Original:
    """A session's layers, out of the script's reach: modules of their own, with no hooks, around the same weights."""

    def __init__(self, decoder: Any, spare_bytes: int) -> None:
        groups = [list(layer.named_parameters(f"layers.{index}")) for index, layer in enumerate(decoder.layers)]
        self.starts = [0, *accumulate(map(len, groups))]  # of each layer's weights
        named = [*(pair for group in groups for pair in group), *decoder.norm.named_parameters("norm")]
        self.names, self.parameters = zip(*named, strict=True)
        # These stay on the engine's memory when a parameter is given new data.
        self.weights = [it.detach() for it in self.parameters]
        self.checksums = Checksums(self.weights)
        self.sums = self.checksums()
        hooks = {id(vars(it)[table]): OrderedDict[int, Any]() for it in decoder.layers for table in HOOKS}
        self.config = deepcopy(decoder.config)
        memo = {id(it): it for it in self.parameters} | hooks | {id(decoder.config): self.config}
        self.layers = deepcopy(list(decoder.layers), memo)
        for layer in self.layers:
            vars(layer).pop("forward", None)  # the stand-in of a call that is under way
        self._copies: list[Tensor | None] = [None] * len(self.weights)
        self._room = sum(it.nbytes for it in self.weights) <= spare_bytes

    def part(self, layers: range) -> slice:
        """Those layers' places among the weights."""
        return slice(self.starts[layers.start], self.starts[layers.stop])

    def edited(self, layers: range) -> bool:
        """Whether a weight of theirs has changed in place since this was last asked. The last has the final norm."""
        part = slice(self.starts[layers.start], self.starts[layers.stop] if layers.stop < len(self.layers) else None)
        before, self.sums[part] = self.sums[part], self.checksums(part)
        trios = zip(self._copies[part], before, self.sums[part], strict=True)
        self._copies[part] = [it if a == b else None for it, a, b in trios]
        return before != self.sums[part]

    @torch.no_grad()
    def copies(self, part: slice) -> list[Tensor | None]:
        """The weights' values, if there is room for them. Calls share a copy until its weight changes."""
        if self._room:
            pairs = zip(self.weights[part], self._copies[part], strict=True)
            try:
                self._copies[part] = [weight.clone() if copy is None else copy for weight, copy in pairs]
            except torch.OutOfMemoryError:  # the script has taken the memory since
                self._room = False
        return self._copies[part]


class Replay:
    """Some layers' part in a call. `Original.edited` must just have been asked about them."""

    def __init__(self, original: Original, code: Code, layers: range) -> None:
        self._original, self._code, self._layers, self._part = original, code, layers, original.part(layers)
        self._parameters, self._weights = original.parameters[self._part], original.weights[self._part]
        self._sums, self._copies = original.sums[self._part], original.copies(self._part)
        self._versions = list(map(_version, self._weights))
        self._learning = [i for i, it in enumerate(self._parameters) if it.requires_grad]
        self.keywords: list[dict[str, Any]] = []  # each layer's, without the cache, as the model's code passes them

    def learning(self) -> list[tuple[int, Tensor]]:
        """The parameters that required a gradient, each with its layer's place among these layers."""
        starts = self._original.starts[self._layers.start + 1 :]
        return [(bisect_right(starts, self._part.start + i), self._parameters[i]) for i in self._learning]

    def is_untouched(self) -> bool:
        """Whether the engine's weights are still the parameters, with the values and versions of the call."""
        return (
            list(map(_version, self._weights)) == self._versions
            and list(map(placement, self._parameters)) == list(map(placement, self._weights))
            and self._original.checksums(self._part) == self._sums
        )

    def __call__(self, rows: Tensor, past: Sequence[Tensor]) -> list[Tensor]:
        """The rows, the `past` and the `learning` weights, and then each layer's output, keys and values.

        transformers' graph joins them.
        """
        original = self._original
        with torch.enable_grad(), _undisturbed(rows.device), self._code.restored():
            edited = [a != b for a, b in zip(self._sums, original.checksums(self._part), strict=True)]
            weights = [self._weight(*pair) for pair in enumerate(edited)]
            memo: dict[int, Any] = dict(zip(map(id, self._parameters), weights, strict=True))
            layers = deepcopy(
                original.layers[self._layers.start : self._layers.stop], memo | {id(original.config): original.config}
            )
            # Through views, so that hooks on these tensors fire once, in the caller's pass.
            inputs, cache, outputs = [it.view_as(it) for it in (rows, *past)], self._empty_cache(), list[Tensor]()
            stream, length = inputs[0], rows.shape[1]
            for place, (index, layer, keywords) in enumerate(zip(self._layers, layers, self.keywords, strict=True)):
                if past:
                    compat.extend_cache(cache, range(index, index + 1), inputs[1 + 2 * place :][:2], 0)
                stream = compat.layer_stream(layer(stream, **keywords, **{compat.LAYER_CACHE_NAME: cache}))
                new = slice(None) if compat.holds_a_state(cache, index) else slice(-length, None)
                outputs += stream, *(it[:, :, new] for it in compat.cached_layer(cache, index))
        # Autograd saves weights by reference. So it must meet the same edits that it would have on the plain model.
        for i, (weight, now, parameter) in enumerate(zip(weights, self._weights, self._parameters, strict=True)):
            if edited[i]:
                weight.data.copy_(now)
            if _version(now) != self._versions[i]:
                torch.autograd.graph.increment_version(weight)
            if (parameter.dtype, parameter.device, parameter.shape) == (now.dtype, now.device, now.shape):
                weight.data = parameter.data
        return [*inputs, *(weights[i] for i in self._learning), *outputs]

    def _empty_cache(self) -> DynamicCache:
        """One with no config drops nothing from a window, but has no place for a recurrent state."""
        recurrent = any(hasattr(layer, "linear_attn") for layer in self._original.layers)
        return DynamicCache(config=self._original.config) if recurrent else DynamicCache()

    def _weight(self, index: int, edited: bool) -> Tensor:
        values, copy, name = self._weights[index], self._copies[index], self._original.names[self._part][index]
        if edited:
            if copy is None:
                raise RuntimeError(
                    "one of the variables needed for gradient computation has been modified by an inplace operation: "
                    f"{name} changed between a forward call and its backward. Call backward first, or give accelerate "
                    "a memory_gib with room for a copy of the weights"
                )
            values = copy.clone()
        return _Valued.apply(self._parameters[index] if index in self._learning else None, values)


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
