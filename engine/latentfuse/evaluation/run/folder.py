"""The run folder. Records are appended a line at a time; every other write replaces a whole file at once."""

from __future__ import annotations

import fcntl
import json
import os
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from urllib.parse import quote

from latentfuse.durable import naming, replace_file
from latentfuse.evaluation.settings import InputError

FORMAT_VERSION = 1
ATTEMPT = ("execution", "hardware", "versions", "startup_seconds", "resumed_at")

# What the readers of a folder rely on: each field and its type.
_ATTEMPT: dict[str, Any] = dict.fromkeys(ATTEMPT, dict) | {"resumed_at": int}
_RESULTS = _ATTEMPT | {"method": str, "question_count": int, "earlier_attempts": list}
_RESULTS |= dict.fromkeys(("method_settings", "settings", "data"), dict)
_PARTS: dict[str, Any] = {"settings": {"model": str}, "data": {"dataset": str | None}}
_PARTS |= {"execution": {"concurrency": int | None}, "tuning": {"chosen": str, "settings": int, "dev": int}}
_OPTIONAL = {"fingerprints": dict, "accepted_changes": list, "passed_over": list, "answered_by": float, "tuning": dict}
_RECORD: dict[str, Any] = dict.fromkeys(("id", "question", "response", "finish_reason", "status"), str)
_RECORD |= {"choices": list, "gold": str | None, "answer": str | None, "correct": bool | None}
_RECORD |= {"index": int, "tolerance": int | float | None, "phases": dict, "trace": dict}
_RECORD |= dict.fromkeys(("output_tokens", "generated_tokens", "seconds", "elapsed"), int | float)
COMPUTE = ("forward_positions", "backward_positions", "flops", "engine_positions")
# The fields that not every record has.
_EXTRAS = dict.fromkeys(COMPUTE, int) | {
    "subject": str,
    "level": str,
    "history": list,
    "samples": list,
    "latents": dict,
}
_SAMPLE: dict[str, Any] = {name: _RECORD[name] for name in ("response", "finish_reason", "answer", "correct")}
_SAMPLE |= {"flops": int, "vote": int | None}
TUNING = "tuning"  # the folder of a sweep's grid, which is no part of its result


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps a second process out. The system drops the lock when its holder dies, however it dies."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / ".lock", "a") as file:
        try:
            with naming(directory / ".lock"):
                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is using {directory}; wait for it, or use another folder") from None
        yield


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"  # ASCII, so that no reader finds a line break inside


def _lacking(value: Any, types: dict[str, Any]) -> list[str]:
    """The fields that `value` does not have, or has with another type."""
    fields = value if isinstance(value, dict) else {}
    return [name for name, kind in types.items() if name not in fields or not isinstance(fields[name], kind)]


def _is_record(value: Any) -> bool:
    return not (
        _lacking(value, _RECORD)
        or _lacking(value["phases"], dict.fromkeys(value["phases"], int | float))
        or _lacking(value, {name: _EXTRAS[name] for name in _EXTRAS.keys() & value.keys()})
        or any(_lacking(sample, _SAMPLE) for sample in value.get("samples", ()))
    )


def _json_lines(path: Path) -> Iterator[tuple[int, int, bytes, Any]]:
    """Each line's number, offset, bytes and value, which is None if it is not JSON.

    A last line that a kill cut short is left out. A whole one counts, though an editor may have dropped its newline.
    """
    if not path.exists():
        return
    with naming(path), open(path, "rb") as file:
        offset = 0
        for number, line in enumerate(file, 1):
            try:
                value = json.loads(line)
            except ValueError:
                value = None
            if line.strip() and (value is not None or line.endswith(b"\n")):
                yield number, offset, line, value
            offset += len(line)


@dataclass(frozen=True)
class RunFolder:
    """The files of one method under one seed."""

    path: Path

    @property
    def samples(self) -> Path:
        return self.path / "samples.jsonl"

    @property
    def errors(self) -> Path:
        return self.path / "errors.jsonl"

    @property
    def memory(self) -> Path:
        """A learning method's state. Absolute, since workers open it too."""
        return self.path.absolute() / "memory"

    def latents(self, index: int) -> Path:
        return self.path / "latents" / f"{index}.safetensors"

    def results(self) -> dict[str, Any]:
        file = self.path / "results.json"
        try:
            results = json.loads(file.read_bytes())
            version = int(results["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is missing or damaged ({error!r}); restore it, or use another folder") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{file} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade")
        lacking = _lacking(results, _RESULTS | {name: kind for name, kind in _OPTIONAL.items() if name in results})
        if not lacking:
            parts = [(results[name], types) for name, types in _PARTS.items() if name in results]
            parts += [(attempt, _ATTEMPT) for attempt in results["earlier_attempts"]]
            lacking = [name for part, types in parts for name in _lacking(part, types)]
        if lacking:
            raise InputError(f"{file} lacks {', '.join(lacking)}; restore it, or use another folder")
        return results

    def write_results(self, results: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format_version": FORMAT_VERSION} | results, indent=2)
        replace_file(self.path / "results.json", [text, "\n"])

    def update_results(self, **fields: Any) -> None:
        self.write_results(self.results() | fields)

    def _lines(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Each record after its offset and its line, except those that only repeat an earlier one's response."""
        questions: dict[int, int] = {}
        responses: set[tuple[int, int]] = set()
        count = None
        for number, offset, line, record in _json_lines(self.samples):
            count = count or self.results()["question_count"]
            if not _is_record(record) or not 0 <= (index := record["index"]) < count:
                raise InputError(
                    f"{self.samples}, line {number} is not a record; restore it, or delete that line to run it again"
                )
            if questions.setdefault(index, key := question_key(record)) != key:
                raise InputError(
                    f"{self.samples}, line {number} has another question than an earlier line with index {index}; "
                    "remove the lines that came from another run"
                )
            if (response := (index, hash(record["response"]))) not in responses:
                responses.add(response)
                yield offset, line, record

    def records(self) -> Iterator[dict[str, Any]]:
        """One for each question: its first, if the file has several."""
        seen: set[int] = set()
        for _, _, record in self._lines():
            if record["index"] not in seen:
                seen.add(record["index"])
                yield record

    def answered_by(self) -> float:
        """A time by which every stored answer had been given. It dates the answers of a run with no fingerprints."""
        return self.results().get("answered_by") or self.samples.stat().st_mtime

    def rewrite(self, change: Callable[[dict[str, Any]], dict[str, Any]]) -> None:
        if "fingerprints" not in self.results() and any(self.records()):
            self.update_results(answered_by=self.answered_by())  # the file's own time is about to be lost
        replace_file(self.samples, (json_line(change(record)) for _, _, record in self._lines()))

    def prepare_to_append(self) -> None:
        """Makes the file end in a whole record and a newline."""
        end, whole = 0, True
        for offset, line, _ in self._lines():
            end, whole = offset + len(line), line.endswith(b"\n")
        with naming(self.samples), open(self.samples, "ab") as file:
            file.truncate(end)
            file.write(b"" if whole else b"\n")

    def failures(self) -> set[int]:
        """The questions that failed in the last attempt."""
        indices = set()
        for number, _, _, failure in _json_lines(self.errors):
            if _lacking(failure, {"index": int}):
                raise InputError(f"{self.errors}, line {number} is damaged; delete that line or the file to go on")
            indices.add(failure["index"])
        return indices

    def sort(self) -> None:
        """Puts the records in the questions' order, so that a finished run does not show how it was scheduled."""
        places = [(record["index"], offset, len(line)) for offset, line, record in self._lines()]
        if places and (places != sorted(places) or sum(size for _, _, size in places) < self.samples.stat().st_size):
            with open(self.samples, "rb") as file:
                lines = (os.pread(file.fileno(), size, offset) for _, offset, size in sorted(places))
                replace_file(self.samples, (line.rstrip() + b"\n" for line in lines))


def question_key(record: dict[str, Any]) -> int:
    """Equal for the same question in two runs, within one process."""
    return hash((record["id"], record["question"], *map(str, record["choices"]), str(record.get("history"))))


def method_folder(directory: Path, method: str, repeat_seed: int | None = None) -> RunFolder:
    path = directory / re.sub(r"[/%]", lambda it: quote(it[0], safe=""), method.replace(":", "."))
    return RunFolder(path if repeat_seed is None else path / f"seed-{repeat_seed}")


def _holding(parent: Path, pattern: str) -> list[Path]:
    # Records with no results.json count, so that its loss is reported and the method does not just vanish.
    files = (file for name in ("results.json", "samples.jsonl") for file in parent.glob(pattern + name))
    return sorted({file.parent for file in files})


def method_paths(directory: Path) -> list[Path]:
    """The methods' folders in a run's folder. A method's own folder will do too."""
    return (
        [directory] if (directory / "results.json").exists() else _holding(directory, "*/") or _holding(directory, "")
    )


def stored_runs(directory: Path) -> list[Path]:
    """The runs in a folder: itself, and one in a folder of its own for each of several data sets."""
    own = method_paths(directory)
    inner = {path.parent for path in _holding(directory, "*/*/")} - {*own, directory / TUNING}
    if not (found := [directory] * bool(own) + sorted(inner)):
        raise InputError(f"{directory} holds no run; give the folder that `latentfuse run` wrote")
    return found


def stored_methods(directory: Path) -> list[list[RunFolder]]:
    """For each method of one run, its seeds' folders."""
    return [[RunFolder(path) for path in (first, *_holding(first, "seed-*/"))] for first in method_paths(directory)]
