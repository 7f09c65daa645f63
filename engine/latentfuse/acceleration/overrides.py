"""Instance attributes on a model's modules that can be taken off again, and that copies and pickles leave out."""

from functools import partial
from typing import Any

from torch import nn


class Overrides:
    def __init__(self) -> None:
        self._set: dict[nn.Module, dict[str, tuple[Any, Any]]] = {}  # ours, and the one under it or None

    def __bool__(self) -> bool:
        return bool(self._set)

    def set(self, module: nn.Module, name: str, value: Any) -> None:
        if module not in self._set:
            self._set[module] = {}
            self.set(module, "__getstate__", partial(self._plain_state, module))
        self._set[module][name] = value, vars(module).get(name)
        vars(module)[name] = value

    def alone(self, module: nn.Module, name: str) -> bool:
        """Whether nobody else has overridden it, before or since."""
        ours, earlier = self._set.get(module, {}).get(name, (None, None))
        return earlier is None and vars(module).get(name) is ours

    def undo(self) -> None:
        for module in self._set:
            self._restore(module, vars(module))
        self._set = {}

    def _plain_state(self, module: nn.Module) -> dict[str, Any]:
        return self._restore(module, dict(type(module).__getstate__(module)))

    def _restore(self, module: nn.Module, state: dict[str, Any]) -> dict[str, Any]:
        for name, (ours, earlier) in self._set[module].items():
            if state.get(name) is ours:
                del state[name]
                if earlier is not None:
                    state[name] = earlier
        return state
