"""The run folder. Records are appended a line at a time; every other write replaces a whole file at once."""

from __future__ import annotations

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latentfuse.durable import replace_file
from latentfuse.evaluation.settings import InputError

FORMAT_VERSION = 1
# What the readers of a folder rely on.
_RESULTS = {"method", "question_count", "method_settings", "settings", "data", "earlier_attempts"}
ATTEMPT = ("execution", "hardware", "versions", "startup_seconds", "resumed_at")
_RECORD = {"id", "question", "choices", "gold", "tolerance", "response", "finish_reason", "answer", "correct", "status"}
_RECORD |= {"index", "output_tokens", "generated_tokens", "seconds", "phases", "elapsed", "trace"}


@contextmanager
def locked(directory: Path) -> Iterator[None]:
    """Keeps a second process out. The system drops the lock when its holder dies, however it dies."""
    directory.mkdir(parents=True, exist_ok=True)
    with open(directory / ".lock", "a") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise InputError(f"another process is using {directory}; wait for it, or use another folder") from None
        yield


def json_line(record: dict[str, Any]) -> str:
    return json.dumps(record) + "\n"  # ASCII, so that no reader finds a line break inside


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

    def results(self) -> dict[str, Any]:
        file = self.path / "results.json"
        try:
            results = json.loads(file.read_bytes())
            version = int(results["format_version"])
        except (FileNotFoundError, ValueError, KeyError, TypeError) as error:
            raise InputError(f"{file} is missing or damaged ({error!r}); restore it, or use another folder") from None
        if version > FORMAT_VERSION:
            raise InputError(f"{file} has format {version}, and this release reads up to {FORMAT_VERSION}; upgrade")
        if lacking := sorted({*_RESULTS, *ATTEMPT} - results.keys()):
            raise InputError(f"{file} lacks {', '.join(lacking)}; restore it, or use another folder")
        return results

    def write_results(self, results: dict[str, Any]) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        text = json.dumps({"format_version": FORMAT_VERSION} | results, indent=2)
        replace_file(self.path / "results.json", [text, "\n"])

    def _lines(self) -> Iterator[tuple[int, bytes, dict[str, Any]]]:
        """Each record after its offset and its line. A last line that a kill cut short is none."""
        if not self.samples.exists():
            return
        with open(self.samples, "rb") as file:
            offset = 0
            for number, line in enumerate(file, 1):
                if line.endswith(b"\n") and line.strip():
                    try:
                        record = json.loads(line)
                    except ValueError:
                        record = None
                    if not (isinstance(record, dict) and record.keys() >= _RECORD):
                        raise InputError(
                            f"{self.samples}, line {number} is not a record; delete that line, and it will run again"
                        )
                    yield offset, line, record
                offset += len(line)

    def records(self) -> Iterator[dict[str, Any]]:
        return (record for _, _, record in self._lines())

    def end_of_records(self) -> int:
        return max((offset + len(line) for offset, line, _ in self._lines()), default=0)

    def take_failures(self) -> set[int]:
        """The questions that failed in the last attempt, whose errors.jsonl is removed."""
        lines = self.errors.read_bytes().split(b"\n")[:-1] if self.errors.exists() else []
        self.errors.unlink(missing_ok=True)
        return {json.loads(line)["index"] for line in lines}

    def sort(self) -> None:
        """Puts the records in the questions' order, so that a finished run does not show how it was scheduled."""
        places = [(record["index"], offset, len(line)) for offset, line, record in self._lines()]
        if places != sorted(places):
            with open(self.samples, "rb") as file:
                lines = (os.pread(file.fileno(), size, offset) for _, offset, size in sorted(places))
                replace_file(self.samples, lines)


def method_folder(directory: Path, method: str, repeat_seed: int | None = None) -> RunFolder:
    path = directory / method.replace(":", ".")
    return RunFolder(path if repeat_seed is None else path / f"seed-{repeat_seed}")


def stored_methods(directory: Path) -> list[list[RunFolder]]:
    """For each method in a run's folder, its seeds' folders. A method's own folder will do too."""
    own = directory / "results.json"
    found = [own] if own.exists() else sorted(directory.glob("*/results.json"))
    if not found:
        raise InputError(f"{directory} holds no run; give the folder that `latentfuse run` wrote")
    return [
        [RunFolder(file.parent) for file in (first, *sorted(first.parent.glob("seed-*/results.json")))]
        for first in found
    ]
