"""Finds patched functions, by following the names that a model's `forward` methods use. None of that code is run."""

import inspect
import sys
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, contextmanager
from functools import cache
from itertools import repeat
from pathlib import PurePath
from types import CodeType, FunctionType, ModuleType
from typing import Any

import torch
from transformers.utils.generic import GeneralInterface

from latentfuse import compat

LIBRARIES = ("torch", "transformers", "kernels")  # transformers wraps some of its functions with the third
# The modules that hold a decoder's arithmetic. What they call elsewhere is checked, but is not read in its turn.
FOLLOWED = (
    "transformers.models.",
    "transformers.activations",
    "transformers.masking_utils",
    "transformers.integrations.moe",
    "transformers.integrations.sdpa_attention",
    "torch.nn.functional",
    "torch.nn.modules.activation",
    "torch.nn.modules.linear",
    "torch.nn.modules.sparse",
)
NAMESPACES = ("torch", "torch.nn", "torch.nn.functional")  # whose attributes count, as `linear` does in `F.linear`
_CACHED = type(cache(len))


class Altered(ValueError):
    """A live model no longer computes what its config and weights describe. The message says where."""


def is_library_code(function: Any) -> bool:
    """By its globals and its source file, which `functools.wraps` does not copy as it does `__module__`."""
    if not isinstance(function, FunctionType) or _home(function).partition(".")[0] not in LIBRARIES:
        return False
    source, file = function.__code__.co_filename, function.__globals__.get("__file__", "")
    return source == file or PurePath(source).stem == PurePath(file).stem


def require_stock(owner: Any, name: str) -> list[Any]:
    """That attribute, and then each function that it decorates."""
    layers = [getattr(owner, name)]
    while (inner := _decorated(layers[-1])) is not None:
        layers.append(inner)
    if not all(map(_is_stock, layers)) or _is_misplaced(layers[-1], owner, name):
        raise Altered(f"{owner.__name__}.{name} is patched, or is not transformers' own")
    return layers


class Code:
    """Every name that calls of these classes look up on their way, and what it meant when this was made."""

    def __init__(self, classes: Iterable[type], attention: str, experts: str) -> None:
        self._attention = attention
        self._found: dict[tuple[Any, str], Any] = {}
        self._read: set[FunctionType] = set()
        for kind in classes:
            for method in ("forward", "__call__", "_call_impl", "_apply_gate"):
                self._follow(kind, method)
            if hasattr(kind, "_apply_gate"):  # experts, whose `forward` finds this table through a closure
                self._follow(_Registry(compat.experts_module(), "ALL_EXPERTS_FUNCTIONS"), experts)
            for base in kind.__mro__:  # for `super().forward`, and for helpers such as `self._norm`
                if "forward" in vars(base) and base is not torch.nn.Module:
                    self._follow(base, "forward")
                    for name in sorted(_names(inspect.unwrap(vars(base)["forward"]).__code__) & vars(base).keys()):
                        self._follow(base, name)
        for kind in compat.CACHE_CLASSES:
            self._follow(kind, "update")
        self._owners, self._names = zip(*self._found, strict=True)
        self._values = list(self._found.values())

    def unchanged(self) -> bool:
        return list(map(getattr, self._owners, self._names, repeat(None))) == self._values

    @contextmanager
    def restored(self) -> Iterator[None]:
        """Lift the patches that have been made since."""
        with ExitStack() as stack:
            for (owner, name), value in self._found.items():
                if (patch := getattr(owner, name, None)) != value:
                    inherited = isinstance(owner, type) and name not in vars(owner)
                    stack.callback(*((delattr, owner, name) if inherited else (setattr, owner, name, patch)))
                    setattr(owner, name, value)
            yield

    def _follow(self, owner: Any, name: str) -> None:
        value = getattr(owner, name, None)
        if (owner, name) in self._found or not callable(value):
            return
        self._found[owner, name] = value
        for function in require_stock(owner, name):
            if isinstance(function, FunctionType) and function not in self._read:
                self._read.add(function)
                self._found[function, "__code__"] = function.__code__
                if _home(function).startswith(FOLLOWED):
                    self._read_names(function)

    def _read_names(self, function: FunctionType) -> None:
        names, home = sorted(_names(function.__code__)), sys.modules[_home(function)]
        owners: list[Any] = [home]
        for owner in owners:
            for name in names:
                value = vars(owner).get(name)
                if isinstance(value, ModuleType):
                    owners += [value] if value.__name__ in NAMESPACES and value not in owners else []
                elif isinstance(value, GeneralInterface):
                    if "/" not in self._attention:  # a kernel that transformers fetched from the hub
                        self._follow(_Registry(owner, name), self._attention)
                elif value is not None:
                    self._follow(owner, name)
        if home.__name__.startswith("transformers.models."):
            for name in names:
                self._follow(torch.Tensor, name)


class _Registry:
    """The entries of a table of attention, mask or experts functions, as attributes."""

    def __init__(self, module: Any, name: str) -> None:
        vars(self).update(__name__=name, _module=module)

    def __getattr__(self, key: str) -> Any:
        return getattr(self._module, self.__name__).get(key, _absent)

    def __setattr__(self, key: str, value: Any) -> None:
        table = getattr(self._module, self.__name__)
        entries = table._local_mapping if key in table._local_mapping else table._global_mapping
        entries[key] = value
        if value is _absent:
            del entries[key]


def _absent() -> None:
    """What a registry holds for the eager implementation, until someone gives it an entry."""


def _home(function: FunctionType) -> str:
    return function.__globals__.get("__name__", "")


def _names(code: CodeType) -> set[str]:
    return set(code.co_names).union(*(_names(it) for it in code.co_consts if isinstance(it, CodeType)))


def _decorated(value: Any) -> Any:
    """The function inside a decorator, if any. `kernels` makes a module of one, so that it can be exchanged."""
    if isinstance(value, torch.nn.Module):
        return inspect.getclosurevars(type(value).forward).nonlocals.get("func")
    return None if isinstance(value, type) else getattr(value, "__wrapped__", None)


def _is_stock(value: Any) -> bool:
    if isinstance(value, FunctionType):
        return is_library_code(value) or value is _absent or _home(value) == "contextlib"
    if inspect.isbuiltin(value) or inspect.ismethoddescriptor(value) or isinstance(value, _CACHED):
        return True
    if isinstance(value, type):
        return value.__module__.partition(".")[0] in (*LIBRARIES, "collections", "functools")
    return type(value).__module__.partition(".")[0] in ("transformers", "kernels")  # torch's can hold a script's code


def _is_misplaced(value: Any, owner: Any, name: str) -> bool:
    """One of the libraries' own functions in the place of another: `F.relu` for `F.silu`, or another family's rope."""
    if isinstance(owner, _Registry) or not inspect.isroutine(value) or name.startswith("_"):
        return False
    if isinstance(owner, type) and name == "forward" and isinstance(value, FunctionType):
        return value.__qualname__ not in [f"{it.__name__}.forward" for it in owner.__mro__]
    home = _home(value) if isinstance(value, FunctionType) else ""
    if isinstance(owner, ModuleType) and home.startswith("transformers.models.") and home != owner.__name__:
        return True
    return value.__name__.lstrip("_") != name
