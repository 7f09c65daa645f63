"""Decides whether a folder's stored answers are those that the present command would give."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from latentfuse.console import console
from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.run.fingerprints import Source
from latentfuse.evaluation.run.folder import RunFolder
from latentfuse.evaluation.run.provenance import differences, method_settings, questions_digest
from latentfuse.evaluation.settings import InputError

_TITLES = {"model": "the checkpoint", "weaver": "the weaver", "memory": "the source memory", "code": "your code"}
_NAMED = 4  # files in a message


def as_begun(folder: RunFolder, method: Any, former: Any) -> Any:
    """`method`, or `former` if the folder's answers are from before the settings that tell the two apart."""
    now = method_settings(method)
    newer = now.keys() - method_settings(former).keys()
    if not (newer and any(folder.records()) and newer - folder.results()["method_settings"].keys()):
        return method
    kept = " ".join(f"{name}={getattr(former, name)}" for name in now if getattr(former, name) != getattr(method, name))
    console.print(
        f"{folder.path} was begun under earlier defaults, and keeps them: {kept}. "
        "For today's defaults, give another --output-dir."
    )
    return former


def require_same_settings(folder: RunFolder, results: dict[str, Any], problems: Sequence[Problem]) -> None:
    """The run may have gained questions, if they follow those that the folder was begun with."""
    stored = folder.results()
    old, new = dict(stored["settings"]), dict(results["settings"])
    if old.get("questions") == questions_digest(problems[: stored["question_count"]]):
        old["questions"] = new["questions"]
    if "questions" in differences(old, new):  # say why, where an option explains it
        old, new = stored["data"] | old, results["data"] | new
    parts = (old, new), (stored["method_settings"], results["method_settings"])  # both may have a temperature
    changed = [(name, was.get(name), now.get(name)) for was, now in parts for name in differences(was, now)]
    if [name for name, _, _ in changed] not in ([], ["checkpoint"]):  # that one alone is left to `changes`
        listed = "; ".join(f"{name} was {was!r} and is now {now!r}" for name, was, now in changed)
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
        if kind == "weaver" and old is None and "fingerprints" in stored:
            continue  # the run was too short for a night, and has now gained questions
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
