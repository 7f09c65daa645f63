"""What a run can be told. The command line, its help and the run record derive from these classes."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass

from latentfuse.methods.settings import Settings, setting


class InputError(ValueError):
    """A fault in a file, an option or a folder, which the user can put right."""


class Options(Settings):
    """Settings that are given as options, and so are refused by their options' names."""

    def _refusal(self, name: str, wanted: str) -> InputError:
        return InputError(f"--{name.replace('_', '-')} is {getattr(self, name)!r}; it must be {wanted}")


@dataclass(frozen=True)
class DataSettings(Options):
    """Questions"""

    dataset: str | None = setting(
        None,
        "a JSONL, JSON, CSV, TSV or Parquet file, a folder of them, or a benchmark's name; or several, with commas "
        "(default: eight bundled word problems)",
        metavar="FILE_OR_NAME",
    )
    range: str | None = setting(None, "only these positions, counted from 0, without STOP", metavar="START:STOP")
    sample: int | None = setting(None, "a random sample of this many, in file order", least=1)
    sample_seed: int = setting(0, "the seed of that sample")
    limit: int | None = setting(None, "only the first N, after --range and --sample", least=1)
    question_column: str | None = setting(
        None, "the column with the question; any column may be a dotted path", metavar="NAME"
    )
    context_column: str | None = setting(None, "the columns whose text precedes it; '' for none", metavar="NAME,...")
    gold_column: str | None = setting(None, "the column with the right answer", metavar="NAME")
    choices_column: str | None = setting(None, "the column with the options, or a column for each", metavar="NAME,...")
    id_column: str | None = setting(None, "the column that names each question", metavar="NAME")
    subject_column: str | None = setting(None, "the column with the subject, for reports; '' for none", metavar="NAME")
    level_column: str | None = setting(None, "the column with the level, for reports; '' for none", metavar="NAME")
    gold_format: str | None = setting(
        None,
        "how a gold answer names an option; text also keeps a letter or a date as written",
        choices=("letter", "index0", "index1", "text"),
    )
    decimal: str | None = setting(
        None, "the decimal mark of gold answers such as 3,5 or 1.200", choices=("point", "comma")
    )
    encoding: str = setting("utf-8-sig", "the file's text encoding", metavar="NAME")
    tolerance: float | None = setting(None, "relative error allowed in numbers; SciBench's is 0.05", least=0, below=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.range is not None and not re.fullmatch(r"\d*:\d*", self.range):
            raise self._refusal("range", "START:STOP, such as 100:200")
        try:
            "a".encode(self.encoding)
        except LookupError:
            raise self._refusal("encoding", "a name such as utf-16 or cp1252") from None


@dataclass(frozen=True)
class PromptSettings(Options):
    """Prompt"""  # the fields of Question that a run sets

    instruction: str | None = setting(None, "the text after each question (default: a request for steps and a box)")
    system: str | None = setting(None, "the system prompt")
    thinking: bool = setting(False, "thinking mode, in chat templates that have one, such as Qwen3's")
    max_new_tokens: int = setting(512, "the most tokens that an answer may have", least=1)
    seed: int = setting(0, "the seed of all noise and sampling")
    temperature: float = setting(0.0, "the sampling temperature, unless a method has its own; 0 is greedy", least=0)
    top_p: float = setting(1.0, "the probability mass that is sampled from", above=0, most=1)
    top_k: int = setting(0, "the likeliest tokens that are sampled from; 0 for all", least=0)
    min_p: float = setting(0.0, "leave out tokens below this share of the likeliest's probability", least=0, most=1)
    stop: Sequence[str] = setting((), "end an answer before this text; give it once for each")
    thinking_budget: int | None = setting(None, "close a thought that is still open after this many tokens", least=0)
    examples: str | None = setting(None, "a file of solved examples, which go before every question", metavar="FILE")
    shots: int | None = setting(None, "only the first N examples", least=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        object.__setattr__(self, "stop", tuple(dict.fromkeys(self.stop)))
        for name, keeps_all in (("top_p", 1), ("top_k", 0), ("min_p", 0)):
            if not self.temperature and getattr(self, name) != keeps_all:
                raise self._refusal(name, "given with a --temperature above 0, as a greedy answer ignores it")
        for text in self.stop:
            if not text:
                raise InputError("--stop is empty; give the text that ends an answer")
            if re.search(r"\\n(?![a-z])", text):  # \neq and \newline are LaTeX
                raise InputError(f"--stop {text} has a backslash and an n; for a line break, write --stop $'{text}'")
        if self.thinking_budget is not None and self.thinking_budget >= self.max_new_tokens:
            raise self._refusal(
                "thinking_budget", f"below --max-new-tokens ({self.max_new_tokens:,}), which includes it"
            )
        if self.shots is not None and self.examples is None:
            raise self._refusal("shots", "given with --examples")


@dataclass(frozen=True)
class EngineSettings(Options):
    """Engine"""  # the arguments of Engine

    model: str = setting(
        "HuggingFaceTB/SmolLM2-360M-Instruct",
        "a hub id or a folder, of a model or a LoRA adapter",
        metavar="ID_OR_FOLDER",
    )
    dtype: str = setting("auto", "the weights' type", choices=("auto", "bfloat16", "float16", "float32"))
    device: str = setting("auto", "auto, cpu, cuda or cuda:N", metavar="DEVICE")
    quantize: str | None = setting(None, "quantise the weights as they load, for speed", choices=("int8",))
    kv_tokens: int | None = setting(None, "the KV pool's size; by default, from free memory", least=1)
    speculate: bool = setting(True, "lossless speculative decoding")
    drafter: str | None = setting(None, "a small model or a DFlash head that drafts tokens", metavar="ID_OR_FOLDER")
    batch_invariant: bool = setting(True, "answers that do not depend on the rest of the batch")
    enforce_eager: bool = setting(False, "launch each kernel by itself, without captured graphs")
    gpu_memory_utilization: float = setting(0.9, "the share of a GPU's memory to use", above=0, most=1)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not re.fullmatch(r"auto|cpu|(cuda|mps|xpu)(:\d+)?", self.device):
            raise self._refusal("device", "auto, cpu, cuda or cuda:N")


@dataclass(frozen=True)
class RunSettings(Options):
    """Run"""

    output_dir: str | None = setting(None, "the run's folder; by default in runs/, named by settings", metavar="DIR")
    repeats: int = setting(1, "run each method with this many seeds, from --seed up", least=1, most=1024)
    concurrency: int | None = setting(None, "questions in flight on each engine; 1 measures latency alone", least=1)
    workers: int = setting(1, "engines, each with one GPU or a share of the cores", least=1, most=1024)
    ray_address: str | None = setting(None, "run the workers on this existing Ray cluster", metavar="HOST:PORT")
    save_latents: bool = setting(False, "store each question's latent vectors, and show them in the report's page")
    accept_changes: bool = setting(False, "resume although the files of the model, a memory or your code have changed")
    profile: bool = setting(False, "write a Perfetto timeline for each method, and print the engine's time by phase")
    dry_run: bool = setting(False, "print the first prompt and the effective settings, and stop")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.profile and not self.in_process:
            raise InputError("--profile follows one engine in this process; leave out --workers and --ray-address")

    @property
    def in_process(self) -> bool:
        return self.workers == 1 and self.ray_address is None


@dataclass(frozen=True)
class SweepSettings(Options):
    """Sweep"""

    grid: Sequence[str] = setting((), "the values to try for a method's setting; once for each", metavar="KEY=A,B,C")
    dev: int | None = setting(None, "tune on the first N questions, and test on the rest", least=1)
    baseline: str = setting("cot", "the method that differences are from", metavar="NAME")

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.grid:
            raise InputError("a sweep needs a grid, such as --grid lr=0.01,0.04 --grid steps=5,10")
        if not re.fullmatch(r"[^,\s]+", self.baseline):
            raise self._refusal("baseline", "one method, such as cot")
        if self.dev is None:
            raise InputError("a sweep needs --dev N, the number of questions to tune on")
