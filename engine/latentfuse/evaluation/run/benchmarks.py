"""Gives each of a command's data sets a run folder."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from latentfuse.evaluation.data.sources import benchmark_name, several
from latentfuse.evaluation.run.folder import TUNING, RunFolder, method_paths
from latentfuse.evaluation.settings import DataSettings, InputError, RunSettings


def each_benchmark(data: DataSettings, run: RunSettings) -> list[tuple[DataSettings, RunSettings]]:
    """Several get a folder each inside --output-dir. One that has begun stays where it is, as the list changes."""
    datasets: dict[str, str | None] = {}
    for dataset in several(data.dataset):
        if (other := datasets.setdefault(name := benchmark_name(dataset), dataset)) != dataset:
            raise InputError(f"--dataset has {other} and {dataset}, which would both be named {name}; rename one")
    if not run.output_dir:
        return [(replace(data, dataset=dataset), run) for dataset in datasets.values()]
    root = Path(run.output_dir).expanduser()

    def folder(name: str) -> Path:
        inner = root / name
        if inner not in method_paths(root) and _benchmarks_in(inner):
            return inner
        return root if len(datasets) == 1 or name in _benchmarks_in(root) else inner

    return [(replace(data, dataset=it), replace(run, output_dir=str(folder(name)))) for name, it in datasets.items()]


def _benchmarks_in(directory: Path) -> set[str]:
    folders = map(RunFolder, [*method_paths(directory), *method_paths(directory / TUNING)])
    return {benchmark_name(it.results()["data"]["dataset"]) for it in folders if it.samples.exists()}
