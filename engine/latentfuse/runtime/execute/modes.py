"""torch's grad, inference and autocast modes belong to a thread. Here each coroutine and each step has its own."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeVar

import torch

Result = TypeVar("Result")
_DEVICES = ("cpu", "cuda")


@dataclass(frozen=True)
class Modes:
    grad: bool
    inference: bool = False
    autocast: tuple[torch.dtype | None, ...] = (None, None)  # by device: the dtype, or None where it is off

    @classmethod
    def current(cls) -> "Modes":
        autocast = tuple(torch.get_autocast_dtype(it) if torch.is_autocast_enabled(it) else None for it in _DEVICES)
        return cls(torch.is_grad_enabled(), torch.is_inference_mode_enabled(), autocast)

    def call(self, function: Callable[..., Result], *arguments: Any) -> Result:
        """Run `function` in these modes. The caller's come back afterwards, whatever it switched or raised."""
        dtypes = [torch.get_autocast_dtype(device) for device in _DEVICES]
        # This guard restores all three switches. It is native, so Ctrl-C cannot leave it half entered or half left,
        # as it can torch's context managers.
        with torch._C._InferenceMode(self.inference):
            torch._C._set_grad_enabled(self.grad)
            try:
                for device, dtype, before in zip(_DEVICES, self.autocast, dtypes, strict=True):
                    torch.set_autocast_enabled(device, dtype is not None)
                    torch.set_autocast_dtype(device, dtype or before)
                return function(*arguments)
            finally:
                for device, before in zip(_DEVICES, dtypes, strict=True):
                    torch.set_autocast_dtype(device, before)


# Neither is inference mode, as the buffers that one step makes are written again by later ones.
NO_GRAD, AUTOGRAD = Modes(grad=False), Modes(grad=True)
