"""Decides whether a folder's stored answers are those that the present command would give."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from latentfuse.evaluation.run.fingerprints import Source
from latentfuse.evaluation.run.folder import RunFolder
from latentfuse.evaluation.run.provenance import differences
from latentfuse.evaluation.settings import InputError

_TITLES = {"model": "the checkpoint", "weaver": "the weaver", "memory": "the source memory", "code": "your code"}
_NAMED = 4  # files in a message


def require_same_settings(folder: RunFolder, results: dict[str, Any]) -> None:
    stored = folder.results()
    old, new = (run["settings"] | run["method_settings"] for run in (stored, results))
    if "questions" in differences(old, new):  # say why, where an option explains it
        old, new = stored["data"] | old, results["data"] | new
    if (names := differences(old, new)) not in ([], ["checkpoint"]):  # that one alone is left to `changes`
        listed = "; ".join(f"{name} was {old.get(name)!r} and is now {new.get(name)!r}" for name in names)
        raise InputError(
            f"{folder.path} holds answers under other settings: {listed}. "
            "Restore them to resume, or give another --output-dir"
        )


def changes(folder: RunFolder, results: dict[str, Any], sources: Mapping[str, Source | None]) -> list[str]:
    """What has changed between the folder's answers and `results`, the fingerprints of `sources` included."""
    stored, found = folder.results(), []
    for kind, source in sources.items():
        old, new = stored.get("fingerprints", {}).get(kind), results["fingerprints"].get(kind)
        parts = []
        if source and isinstance(old, dict):
            parts = [_change(name, old.get(name), new.get(name)) for name in differences(old, new)]
        else:
            before, now = (run["settings"].get("checkpoint") for run in (stored, results))
            if kind == "model" and before != now:
                parts.append(f"its digest was {before} and is now {now}" if now else "its folder is gone")
            if source:
                parts += [f"{name} is newer than the answers" for name in source.newer_than(folder.answered_by())]
        if parts:
            more = [f"and {len(parts) - _NAMED:,} more"] if len(parts) > _NAMED else []
            found.append(f"{_TITLES[kind]} ({', '.join(parts[:_NAMED] + more)})")
    return found


def _change(name: str, old: str | None, new: str | None) -> str:
    if old is None or new is None:
        return f"{name} is {'new' if old is None else 'gone'}"
    return f"{name} was {old} and is now {new}" if name in ("revision", "functions") else f"{name} differs"
