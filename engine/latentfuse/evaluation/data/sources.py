"""Where questions come from (a file, a folder, a benchmark's name or the bundled set), and which of them run."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from latentfuse.console import plural
from latentfuse.evaluation.data.columns import question_columns
from latentfuse.evaluation.data.layouts import Problem, problems_in
from latentfuse.evaluation.data.tables import SUFFIXES, Table, from_records, read_table, require_small
from latentfuse.evaluation.settings import DataSettings, InputError
from latentfuse.methods.settings import suggestion
from latentfuse.question import random_key

BUNDLED = Path(__file__).with_name("word-problems.jsonl")
BENCHMARKS = {  # hub id, configuration, split
    "gsm8k": ("openai/gsm8k", "main", "test"),
    "math500": ("HuggingFaceH4/MATH-500", None, "test"),
    "aime2024": ("Maxwell-Jia/AIME_2024", None, "train"),
    "aime2025": ("math-ai/aime25", None, "test"),
    "mmlu": ("cais/mmlu", "all", "test"),
    "scibench": ("xw27/scibench", None, "train"),
    "gpqa-diamond": ("Idavidrein/gpqa", "gpqa_diamond", "train"),
}
_SPELLINGS = {name.replace("-", ""): name for name in BENCHMARKS} | {
    "aime24": "aime2024",
    "aime25": "aime2025",
    "gpqa": "gpqa-diamond",
}
# GPQA is a CSV file, and pandas would read its options `None` and `NA` as missing, and `1.50` as 1.5.
_GPQA_ANSWERS = ("Correct Answer", "Incorrect Answer 1", "Incorrect Answer 2", "Incorrect Answer 3")


def load_questions(dataset: str | os.PathLike[str] | None = None, **options: Any) -> list[Problem]:
    """Read the questions of a file, a folder or a named benchmark.

    Args:
        dataset: A path, or a name such as `"gsm8k"`. None gives the eight bundled word problems.
        **options: The command line's options for questions, such as `limit=10` or `gold_column="key"`.
    """
    settings = DataSettings(None if dataset is None else os.fspath(dataset), **options)
    problems: list[Problem] = []
    uses: Counter[str] = Counter()
    for prefix, table in tables(settings):
        require_small(settings.dataset, rows=len(problems) + len(table.rows))
        file, by_file = prefix[:-1], prefix and settings.subject_column is None  # a folder has a file a subject
        for position, problem in enumerate(problems_in(table, settings)):
            name = unique = prefix + (problem.id or str(position))
            while uses[unique]:
                uses[name] += 1
                unique = f"{name}#{uses[name]}"
            uses[unique] += 1
            problems.append(replace(problem, id=unique, subject=problem.subject or (file if by_file else None)))
    return _select(_spelled_alike(problems), settings)


def _spelled_alike(problems: list[Problem]) -> list[Problem]:
    """Subjects and levels that differ only in their letter case take the first spelling."""
    for kind in ("subject", "level"):
        first: dict[str, Any] = {}
        for at, problem in enumerate(problems):
            if (name := getattr(problem, kind)) and (usual := first.setdefault(name.casefold(), name)) != name:
                problems[at] = replace(problem, **{kind: usual})
    return problems


def several(dataset: str | None) -> list[str | None]:
    """The data sets in a list with commas. A path that exists is one, whatever its name."""
    if dataset is None or "," not in dataset or os.path.exists(os.path.expanduser(dataset)):
        return [dataset]
    return [*dict.fromkeys(filter(None, map(str.strip, dataset.split(","))))] or [dataset]


def benchmark_name(dataset: str | None) -> str:
    """A short name for tables and folders. A file that is named after its split takes its folder's name too."""
    path = Path(dataset or BUNDLED.name)
    name = path.stem if path.suffix.lower() in SUFFIXES else path.name
    if re.match(r"(test|train|dev|val|valid|validation|data|tuning)\b", name):
        return f"{path.parent.name or 'data'}-{name}" if path.parent.name or name == "tuning" else name
    return name if name.strip(".") else "questions"


def tables(settings: DataSettings) -> Iterator[tuple[str, Table]]:
    """Each table, after the prefix of its ids."""
    path = BUNDLED if settings.dataset is None else Path(settings.dataset).expanduser()
    spelling = (settings.dataset or "").lower().replace("-", "").replace("_", "")
    if path.is_file():
        yield "", read_table(path, settings.encoding, question_columns(settings))
    elif spelling in _SPELLINGS:
        yield "", _download(_SPELLINGS[spelling])
    elif path.is_dir() and settings.dataset:
        files = [file for file in sorted(path.glob("[!.]*")) if file.suffix.lower() in SUFFIXES and file.is_file()]
        if not files:
            raise InputError(f"the folder {path} holds no {', '.join(SUFFIXES)} file")
        require_small(path, size=sum(file.stat().st_size for file in files))
        for file in files:
            yield f"{file.stem}/", read_table(file, settings.encoding, question_columns(settings))
    elif spelling == "jama":
        raise InputError("JAMA's Clinical Challenge is not on the hub; pass the path of your copy to --dataset")
    elif path.suffix or len(path.parts) != 1:
        raise InputError(f"there is no file {settings.dataset!r}")
    else:
        raise InputError(f"{settings.dataset!r} is neither a file nor a benchmark; {suggestion(spelling, BENCHMARKS)}")


def _download(name: str) -> Table:
    import datasets

    hub_id, configuration, split = BENCHMARKS[name]
    load = partial(datasets.load_dataset, hub_id, configuration, split=split)
    try:
        if name == "gpqa-diamond":
            with suppress(ValueError):  # a copy in another format takes no CSV options
                as_text = load(keep_default_na=False, converters=dict.fromkeys(_GPQA_ANSWERS, str))
                return from_records(name, as_text.to_list())
        return from_records(name, load().to_list())
    except Exception as error:  # the hub client's errors have no common base
        raise InputError(
            f"cannot load {name} from the hub ({hub_id}): {error}. "
            "If it is gated, accept its terms and run `hf auth login`; or pass the path of a local copy"
        ) from error


def _select(problems: list[Problem], settings: DataSettings) -> list[Problem]:
    if settings.range is not None:
        start, stop = (int(bound) if bound else None for bound in settings.range.split(":"))
        if not problems[start:stop]:
            raise InputError(f"--range {settings.range} holds none of the {len(problems):,} questions")
        problems = problems[start:stop]
    if settings.sample is not None:
        if settings.sample > len(problems):
            raise InputError(
                f"--sample is {settings.sample:,}, but the data set has only {plural(len(problems), 'question')}"
            )
        # By hash, so that a seed means the same sample in every Python version, and a larger sample holds a smaller.
        order = sorted(range(len(problems)), key=lambda index: random_key(settings.sample_seed, "sample", index))
        problems = [problems[index] for index in sorted(order[: settings.sample])]
    return problems[: settings.limit]
