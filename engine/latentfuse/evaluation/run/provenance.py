"""What a run's answers depend on, as JSON, so that a resumed run can be checked and two runs compared."""

from __future__ import annotations

import dataclasses
import hashlib
import json
import platform
from collections.abc import Iterable, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any

from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.settings import EngineSettings
from latentfuse.question import CHOICE_INSTRUCTION, OPEN_INSTRUCTION, Question

_ALWAYS = ("instruction", "system", "thinking", "max_new_tokens", "seed")
_SAMPLES, _SAMPLE_BYTES = 64, 1 << 16
_SAMPLED = ("*.safetensors", "*config.json", "tokenizer.json", "*.jinja")


def shared_settings(engine: EngineSettings, prompt: dict[str, Any], problems: Sequence[Problem]) -> dict[str, Any]:
    """The settings that all methods of a run share. The engine's other options change speed, not answers.

    `prompt` has fields of Question. Most are left out while they have their defaults, so that a new one does not
    change the settings of stored runs.
    """
    given = {name: it for name, it in prompt.items() if name in _ALWAYS or it != getattr(Question, name)}
    if examples := given.get("examples"):
        given["examples"] = f"{len(examples)} turns with digest {_digest([examples])}"
    folder = Path(engine.model).expanduser()
    default = CHOICE_INSTRUCTION if problems[0].choices else OPEN_INSTRUCTION
    return {
        "model": str(folder.resolve()) if folder.is_dir() else engine.model,
        "checkpoint": _checkpoint_digest(folder) if folder.is_dir() else None,
        "dtype": engine.dtype,
        **({"quantize": engine.quantize} if engine.quantize else {}),  # other runs keep their folders' names
        "batch_invariant": engine.batch_invariant,
        **json.loads(json.dumps(given)),
        "instruction": default if prompt["instruction"] is None else prompt["instruction"],
        "questions": questions_digest(problems),
    }


def questions_digest(problems: Sequence[Problem]) -> str:
    rows = ([it.id, it.text, it.gold, it.choices, it.tolerance, *it.history] for it in problems)
    return f"{len(problems)} with digest {_digest(rows)}"


def method_settings(method: object) -> dict[str, Any]:
    if not dataclasses.is_dataclass(method):
        return {}
    added = [it for it in dataclasses.fields(method) if it.metadata.get("added")]
    settings = json.loads(json.dumps(method, default=_plain))
    unsaid = {it.name for it in added if settings[it.name] == it.metadata.get("former", it.default)}
    if any("former" in it.metadata and it.name not in unsaid for it in added):
        return settings  # no earlier run had these settings, so nothing need be left out for its sake
    return {name: value for name, value in settings.items() if name not in unsaid}


def versions() -> dict[str, str]:
    packages = ("latentfuse", "torch", "transformers", "math-verify")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}


def differences(old: dict[str, Any], new: dict[str, Any]) -> list[str]:
    return [name for name in old | new if old.get(name) != new.get(name)]


def is_sampled_whole(path: Path) -> bool:
    """Whether the `checkpoint` setting covers every byte of this file of a checkpoint."""
    return any(map(path.match, _SAMPLED)) and path.stat().st_size <= _SAMPLES * _SAMPLE_BYTES


def _plain(value: Any) -> Any:
    """A stand-in for what JSON lacks, the same in every process."""
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value)}
    if isinstance(value, Path):
        return str(value)
    named = value if hasattr(value, "__qualname__") else type(value)
    return f"{named.__module__}:{named.__qualname__}"


def _digest(values: Iterable[Any]) -> str:
    digest = hashlib.sha256()
    for value in values:
        digest.update(json.dumps(value).encode())
    return digest.hexdigest()[:16]


def _checkpoint_digest(folder: Path) -> str:
    """Samples some files, so that a retrained checkpoint gets another default folder. Fingerprints cover the rest.

    It is part of the default folder's name, so any change to it would lose users their stored runs.
    """
    digest = hashlib.sha256()
    for path in sorted(path for pattern in _SAMPLED for path in folder.glob(pattern)):
        size = path.stat().st_size
        with open(path, "rb") as file:
            for offset in range(0, size, max(_SAMPLE_BYTES, size // _SAMPLES)):
                file.seek(offset)
                digest.update(file.read(_SAMPLE_BYTES))
    return digest.hexdigest()[:16]
