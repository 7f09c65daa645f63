"""Turns a sweep's `--grid` options into the methods to try."""

import json
from collections.abc import Sequence
from contextlib import suppress
from itertools import product
from math import prod
from typing import Any

from latentfuse.evaluation.settings import InputError
from latentfuse.options import build_methods, setting_fields

MOST_SETTINGS = 256  # in a grid, over all its methods


def build_grid(names: str, assignments: Sequence[str], grid: Sequence[str]) -> dict[str, dict[str, Any]]:
    """For each method, its candidates by their settings, such as "lr=0.1,steps=5". Keys go where `--set` sends them.

    A method that has none of the grid's keys has the one candidate "".
    """
    given = _axes(grid)
    first = _built(names, assignments, [f"{target}={values[0]}" for target, values in given.items()])  # checks the keys
    classes, pinned = {name: type(method) for name, method in first.items()}, set(map(_target, assignments))
    axes: dict[str, dict[str, list[str]]] = {name: {} for name in classes}
    for target, values in sorted(given.items(), key=lambda axis: "." in axis[0]):
        owner, _, key = target.rpartition(".")
        for name in [owner] if owner else classes:
            if key in setting_fields(classes[name]) and (owner or f"{name}.{key}" not in pinned):
                axes[name][key] = values
        if target in pinned:
            raise InputError(f"{target} is given by both --grid and --set; leave one out")
    if (size := sum(prod(map(len, own.values())) for own in axes.values() if own)) > MOST_SETTINGS:
        raise InputError(
            f"the grid has {size:,} settings, and a sweep takes {MOST_SETTINGS} at most; give fewer values"
        )
    if not size:
        raise InputError("--set fixes every key of the grid; leave one of them out")
    candidates: dict[str, dict[str, Any]] = {name: {} for name in classes}
    firsts = [f"{name}.{key}={values[0]}" for name, own in axes.items() for key, values in own.items()]
    for name, own in axes.items():
        for chosen in product(*own.values()):
            point = [f"{key}={value}" for key, value in zip(own, chosen, strict=True)]
            method = _built(names, [*assignments, *firsts], [f"{name}.{it}" for it in point])[name]
            if method not in candidates[name].values():  # 0.1 and 0.10 are one
                candidates[name][",".join(point)] = method
    return candidates


def _target(assignment: str) -> str:
    owner, dot, key = assignment.partition("=")[0].strip().rpartition(".")
    return owner + dot + key.replace("-", "_")


def _values(text: str) -> list[str]:
    """From values with commas between them, or from a JSON list, whose values may hold commas."""
    with suppress(ValueError):
        if isinstance(listed := json.loads(text), list):
            return [it if isinstance(it, str) else json.dumps(it) for it in listed]
    return [value.strip() for value in text.split(",")]


def _axes(grid: Sequence[str]) -> dict[str, list[str]]:
    axes = {}
    for axis in grid:
        if not all((values := _values(axis.partition("=")[2])) or [""]):
            raise InputError(f"--grid {axis} lacks a value; write KEY=A,B,C, such as lr=0.01,0.04")
        if _target(axis) in axes:
            raise InputError(f"--grid has {_target(axis)} twice; give all its values at once, as in lr=0.01,0.04")
        axes[_target(axis)] = values
    return axes


def _built(names: str, assignments: Sequence[str], point: Sequence[str]) -> dict[str, Any]:
    try:
        return build_methods(names, [*assignments, *point])
    except InputError as error:
        if str(error).startswith(tuple(f"--set {it}:" for it in point)):
            raise InputError(str(error).replace("--set", "--grid", 1)) from None
        raise
