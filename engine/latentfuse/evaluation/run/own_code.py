"""Finds the user's own source files that a method runs. It reads import statements, and imports nothing."""

from __future__ import annotations

import ast
import dataclasses
import site
import sys
import sysconfig
from collections.abc import Iterator, Mapping
from contextlib import suppress
from functools import cache, partial
from importlib.machinery import PathFinder
from importlib.util import find_spec, resolve_name, spec_from_file_location
from pathlib import Path
from typing import Any

# Known by their versions, wherever they are installed.
_LIBRARIES = {"latentfuse", "latentfuse_kernels", "torch", "transformers", "math_verify"}


def own_code(method: object) -> tuple[dict[str, Path], list[str]]:
    """The file of each module that the method's class and the functions among its settings come from, or import.

    Also the names under which those modules hold any function that lacks a name of its own, such as a `partial`.
    """
    roots: set[str] = set()
    names: set[str] = set()
    named: set[str] = set()  # a package that the command names is the user's, even if it is installed
    for value in _leaves(method):
        owner = value if hasattr(value, "__qualname__") else type(value)
        modules = [str(getattr(kind, "__module__", "")) for kind in getattr(owner, "__mro__", [owner])]
        roots.update(modules)
        if value is method or callable(value):
            named.add(modules[0].partition(".")[0])
        if callable(value) and (owner is not value or "<" in owner.__qualname__):
            for module, name in _holders(value):
                roots.add(module)
                names.add(f"{module}:{name}")
    files: dict[str, Path] = {}
    waiting, seen = sorted(roots), set(roots)
    while waiting:
        for name, path, package in _modules(waiting.pop(), named):
            if name not in files:
                files[name] = path
                waiting += (new := set(_imports(path, package)) - seen)
                seen |= new
    return dict(sorted(files.items())), sorted(names)


def _leaves(value: Any) -> Iterator[Any]:
    """`value`, and whatever its fields, items or bound arguments hold."""
    yield value
    parts: list[Any] = []
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        parts = [getattr(value, field.name) for field in dataclasses.fields(value)]
    elif isinstance(value, partial):
        parts = [value.func, value.args, value.keywords]
    elif isinstance(value, Mapping | list | tuple):
        parts = list(value.values() if isinstance(value, Mapping) else value)
    elif callable(value) and hasattr(value, "__self__"):
        parts = [value.__self__]
    for part in parts:
        yield from _leaves(part)


def _holders(value: object) -> Iterator[tuple[str, str]]:
    for module_name, module in list(sys.modules.items()):
        names = getattr(module, "__dict__", {})
        if isinstance(file := names.get("__file__"), str) and not _is_installed(Path(file)):
            yield from ((module_name, name) for name, held in list(names.items()) if held is value)


def _modules(dotted: str, named: set[str]) -> Iterator[tuple[str, Path, str]]:
    """The name, file and package of each of the user's modules that importing `dotted` runs."""
    parts = dotted.split(".")
    if parts[0] in _LIBRARIES:
        return
    try:
        spec = find_spec(parts[0])
    except (ImportError, ValueError):  # a script has a file and no spec
        file = getattr(sys.modules.get(parts[0]), "__file__", None)
        spec = spec_from_file_location(parts[0], file) if file else None
    for depth in range(1, len(parts) + 1):
        if spec is None:
            return
        name, folders = ".".join(parts[:depth]), list(spec.submodule_search_locations or ())
        if spec.has_location and spec.origin and (path := Path(spec.origin)).is_file():
            if _is_installed(path) and (parts[0] not in named or parts[0] in sys.stdlib_module_names):
                return
            yield name, path, name if folders else name.rpartition(".")[0]
        spec = PathFinder.find_spec(parts[depth], folders) if depth < len(parts) else None


def _imports(path: Path, package: str) -> Iterator[str]:
    """What the file may import, inside functions too. In `from a import b`, b may be a module."""
    try:
        tree = ast.parse(path.read_bytes() if path.suffix == ".py" else b"")
    except (SyntaxError, ValueError):  # it fails when it is imported, with Python's own message
        return
    for node in ast.walk(tree):
        match node:
            case ast.Import(names=aliases):
                yield from (alias.name for alias in aliases)
            case ast.ImportFrom(module=module, names=aliases, level=level):
                with suppress(ImportError):
                    base = resolve_name("." * level + (module or ""), package)
                    yield from (f"{base}.{alias.name}" for alias in aliases)
            case ast.Call(
                func=ast.Name(id="import_module" | "__import__") | ast.Attribute(attr="import_module"),
                args=[ast.Constant(value=str(name)), *_],
            ):
                with suppress(ImportError):
                    yield resolve_name(name, package)


def _is_installed(path: Path) -> bool:
    return str(path).startswith(_installation())


@cache
def _installation() -> tuple[str, ...]:
    folders = [sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    return tuple(f"{folder}/" for folder in folders)
