"""What a run can be told. The command line, its help and the run record derive from these classes."""

from __future__ import annotations

import codecs
import re
from collections.abc import Iterable
from dataclasses import dataclass, field
from difflib import get_close_matches
from typing import Any, Literal


class InputError(ValueError):
    """A fault in a file, an option or a folder, which the user can put right."""


def suggestion(name: str, known: Iterable[str]) -> str:
    """The end of a message about an unknown name: the nearest name, or all of them."""
    known = list(known)
    nearest = get_close_matches(name.lower(), known, n=1)
    return f"did you mean {nearest[0]}?" if nearest else f"choose from {', '.join(known)}"


def _option(default: Any, help: str, metavar: str | None = None) -> Any:
    return field(default=default, metadata={"help": help, "metavar": metavar})


def _require_positive(settings: object, *names: str) -> None:
    for name in names:
        if (value := getattr(settings, name)) is not None and value < 1:
            raise InputError(f"--{name.replace('_', '-')} is {value}; it must be at least 1")


@dataclass(frozen=True)
class DataSettings:
    """Questions"""

    dataset: str | None = _option(
        None, "a JSONL, JSON, CSV, TSV or Parquet file, a folder of them, or a benchmark's name", "FILE_OR_NAME"
    )
    range: str | None = _option(None, "only these positions, counted from 0, without STOP", "START:STOP")
    sample: int | None = _option(None, "a random sample of this many, in file order")
    sample_seed: int = _option(0, "the seed of that sample")
    limit: int | None = _option(None, "only the first N, after --range and --sample")
    question_column: str | None = _option(None, "the column with the question", "NAME")
    gold_column: str | None = _option(None, "the column with the right answer", "NAME")
    choices_column: str | None = _option(None, "the column with the options, or a column for each", "NAME,...")
    id_column: str | None = _option(None, "the column that names each question", "NAME")
    gold_format: Literal["letter", "index0", "index1", "text"] | None = _option(
        None, "how a gold answer names an option, where the file leaves that open"
    )
    decimal: Literal["point", "comma"] | None = _option(None, "the decimal mark of gold answers such as 3,5")
    encoding: str = _option("utf-8-sig", "the file's text encoding", "NAME")
    tolerance: float | None = _option(None, "relative error allowed in numeric answers; SciBench's is 0.05")

    def __post_init__(self) -> None:
        _require_positive(self, "sample", "limit")
        if self.range is not None and not re.fullmatch(r"\d*:\d*", self.range):
            raise InputError(f"--range is {self.range!r}; write START:STOP, such as 100:200")
        if self.tolerance is not None and not 0 <= self.tolerance < 1:
            raise InputError(f"--tolerance is {self.tolerance}; give a share from 0 to 1, such as 0.05")
        try:
            codecs.lookup(self.encoding)
        except LookupError:
            raise InputError(f"--encoding is {self.encoding!r}; give a name such as utf-16 or cp1252") from None


@dataclass(frozen=True)
class PromptSettings:
    """Prompt"""  # the fields of Question that a run sets

    instruction: str | None = _option(None, "follows each question, in place of the request for steps and a box")
    system: str | None = _option(None, "the system prompt")
    thinking: bool = _option(False, "thinking mode, in chat templates that have one, such as Qwen3's")
    max_new_tokens: int = _option(512, "the cap on an answer's length")
    seed: int = _option(0, "the seed of all noise and sampling")

    def __post_init__(self) -> None:
        _require_positive(self, "max_new_tokens")


@dataclass(frozen=True)
class EngineSettings:
    """Engine"""  # the arguments of Engine

    model: str = _option("HuggingFaceTB/SmolLM2-360M-Instruct", "a hub id or a folder", "ID_OR_FOLDER")
    dtype: Literal["auto", "bfloat16", "float16", "float32"] = _option("auto", "the weights' type")
    device: str = _option("auto", "auto, cpu, cuda or cuda:N", "DEVICE")
    kv_tokens: int | None = _option(None, "the KV pool's size; by default, from free memory")
    speculate: bool = _option(True, "lossless speculative decoding")
    batch_invariant: bool = _option(True, "answers that do not depend on the rest of the batch")
    enforce_eager: bool = _option(False, "no CUDA graphs")
    gpu_memory_utilization: float = _option(0.9, "the share of a GPU's memory to use")

    def __post_init__(self) -> None:
        _require_positive(self, "kv_tokens")
        if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", self.device):
            raise InputError(f"--device is {self.device!r}; give auto, cpu, cuda or cuda:N")
        if not 0 < (share := self.gpu_memory_utilization) <= 1:
            raise InputError(f"--gpu-memory-utilization is {share}; give a share above 0 and at most 1")


@dataclass(frozen=True)
class RunSettings:
    """Run"""

    output_dir: str | None = _option(None, "the run's folder; by default one under runs/, named by the settings", "DIR")
    repeats: int = _option(1, "run each method with this many seeds, from --seed up")
    concurrency: int | None = _option(None, "questions in flight on each engine; 1 measures latency alone")
    workers: int = _option(1, "engines, one a GPU, on Ray")
    ray_address: str | None = _option(None, "an existing Ray cluster, in place of a local one", "HOST:PORT")
    profile: bool = _option(False, "write a Perfetto timeline for each method, and print the engine's time by phase")
    dry_run: bool = _option(False, "print the first prompt and the effective settings, and stop")

    def __post_init__(self) -> None:
        _require_positive(self, "repeats", "concurrency", "workers")
        if self.profile and self.on_ray:
            raise InputError("--profile follows one engine in this process; leave out --workers and --ray-address")

    @property
    def on_ray(self) -> bool:
        return self.workers > 1 or self.ray_address is not None
