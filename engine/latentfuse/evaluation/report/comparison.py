"""Compares stored runs: the tables and notes that the terminal and the HTML page both show."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from statistics import fmean
from typing import Any

from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.run.folder import stored_methods
from latentfuse.evaluation.run.provenance import differences
from latentfuse.evaluation.settings import InputError
from latentfuse.methods.settings import suggestion

BASELINE = "cot"
_CYCLES = "Means. Each cycle has other questions, so read its accuracy beside {}'s on the same ones."
_REWARDS = "The mean reward of the latents that a method started from, and of those that it answered from."
_UNDONE = " A question whose rounds were undone keeps its first reward."
_LATENCY = {
    "batched": "Batched latency includes waiting for other questions; --concurrency 1 measures latency alone.",
    "mixed": "Mixed latency: the run was resumed with another --concurrency.",
}


@dataclass(frozen=True)
class Section:
    title: str
    rows: list[dict[str, str]]  # by column
    caption: str = ""

    @property
    def columns(self) -> list[str]:
        return list(dict.fromkeys(name for row in sorted(self.rows, key=len, reverse=True) for name in row))


class Report:
    def __init__(self, directories: Sequence[Path], baseline: str | None = None) -> None:
        """Differences are from the method `baseline`, or by default from CoT, where that was run."""
        self.baseline = baseline or BASELINE
        self.tallies: list[Tally] = []
        self.baselines: dict[Tally, Tally | None] = {}
        for directory in dict.fromkeys(directories):
            tallies = [Tally(seeds) for seeds in stored_methods(directory)]
            tallies.sort(key=lambda tally: tally.results["method"] != self.baseline)
            self.tallies += tallies
            for tally in tallies:
                tally.label = f"{directory}: {tally.label}" if len(directories) > 1 else tally.label
                self.baselines[tally] = tallies[0] if tallies[0].results["method"] == self.baseline else None
        first = next(filter(None, self.baselines.values()), None)
        if baseline and not first:
            methods = dict.fromkeys(tally.results["method"] for tally in self.tallies)
            raise InputError(f"--baseline is {baseline!r}, which these runs lack; {suggestion(baseline, methods)}")
        # A folder with no baseline is paired with the first folder's, and so are the later baselines.
        self.baselines = {tally: first if own in (None, tally) else own for tally, own in self.baselines.items()}
        self.summaries = {tally: tally.summary() for tally in self.tallies}

    @property
    def title(self) -> str:
        runs = [tally.results for tally in self.tallies]
        models = dict.fromkeys(run["settings"]["model"] for run in runs)
        datasets = dict.fromkeys(run["data"]["dataset"] or "the bundled word problems" for run in runs)
        return f"{', '.join(models)} on {', '.join(datasets)}"

    def sections(self) -> list[Section]:
        def rows(cells: Callable[[Tally, dict[str, Any]], dict[str, str]]) -> list[dict[str, str]]:
            return [
                {"method": tally.label} | (cells(tally, summary) if summary["finished"] else {})
                for tally, summary in self.summaries.items()
            ]

        modes = dict.fromkeys(summary.get("latency") for summary in self.summaries.values())
        cycles = [self._cycle(tally, cycle, means) for tally in self.tallies for cycle, means in tally.cycles.items()]
        rewards = [row for row in rows(_rewards) if len(row) > 1]
        undone = _UNDONE if any("undone" in row for row in rewards) else ""
        return [
            Section("Accuracy", rows(self._accuracy), "In per cent, with 95% intervals."),
            *([Section("Rewards", rewards, _REWARDS + undone)] if rewards else []),
            *([Section("By cycle", cycles, _CYCLES.format(self.baseline) + undone)] if cycles else []),
            Section("Answers", rows(_answers), "Token counts are averages per question."),
            Section("Speed", rows(_speed), " ".join(_LATENCY[mode] for mode in modes if mode in _LATENCY)),
            Section("Time by phase", rows(_phases), "Mean seconds per question. Start-up is in none of these figures."),
        ]

    def _accuracy(self, tally: Tally, summary: dict[str, Any]) -> dict[str, str]:
        if summary["accuracy"] is None:
            return {"accuracy": "no gold answers"}
        cells = {"n": f"{summary['graded']:,}", "accuracy": _percent(summary["accuracy"], summary["accuracy_interval"])}
        if "seeds" in summary:
            cells["sd over seeds"] = f"{100 * summary['seed_deviation']:.1f} ({summary['seeds']})"
        baseline = self.baselines[tally]
        if baseline and baseline is not tally and (gain := tally.against(baseline)):
            cells[f"difference from {self.baseline}"] = _percent(gain["difference"], gain["interval"], "+")
            cells |= {name: f"{gain[name]:,.1f}".removesuffix(".0") for name in ("fixed", "broken")}
        return cells

    def _cycle(self, tally: Tally, cycle: int, means: dict[str, float]) -> dict[str, str]:
        questions, baseline = tally.cycle_questions[cycle], self.baselines[tally]
        cells = {"method": tally.label, "cycle": str(cycle), "n": f"{len(questions):,}"}
        cells |= {name: f"{means[name]:.3f}" for name in ("first reward", "last reward") if name in means}
        if cycle in tally.cycle_undone:
            cells["undone"] = f"{tally.cycle_undone[cycle]:,}"
        if graded := questions & tally.scores.keys():
            cells["accuracy"] = f"{100 * means['accuracy']:.1f}"
            if baseline and baseline is not tally and graded <= baseline.scores.keys():
                cells[self.baseline] = f"{100 * fmean(baseline.scores[key] for key in graded):.1f}"
        return cells

    def startup(self) -> str:
        seconds = self.tallies[0].results["startup_seconds"]
        return "Start-up: " + ", ".join(f"{name} {value:.1f} s" for name, value in seconds.items()) + "."

    def warnings(self) -> Iterator[str]:
        """Whatever makes the comparison less than fair."""
        for position, (tally, summary) in enumerate(self.summaries.items()):
            if summary["finished"] < summary["expected"]:
                yield f"{tally.label} is incomplete: {summary['finished']:,} of {summary['expected']:,} answers."
            if 0 < summary["graded"] < tally.results["question_count"] and summary["finished"] == summary["expected"]:
                missing = tally.results["question_count"] - summary["graded"]
                yield f"{tally.label}: {missing:,} of the questions have no gold answer, and are left out of accuracy."
            if unreadable := tally.totals["unreadable_verdicts"]:
                yield f"{tally.label}: {unreadable:,.0f} written verdicts said neither Yes nor No, which is no pass."
            for change in dict.fromkeys(change for run in tally.runs for change in run.get("accepted_changes", ())):
                yield f"{tally.label} has answers from before a change to {change}."
            seeds = [run["settings"] | run["method_settings"] | {"seed": None} for run in tally.runs]
            if changed := {name: None for other in seeds[1:] for name in differences(seeds[0], other)}:
                yield f"The seeds of {tally.label} differ in {', '.join(changed)}."
            conditions = [_conditions(attempt) for attempt in tally.attempts]
            if changed := {name: None for other in conditions[1:] for name in differences(conditions[0], other)}:
                yield f"{tally.label} was continued with another {', '.join(changed)}, so its figures are a mixture."
            if position:
                first = self.tallies[0]
                yield from _unlike(tally, first, lambda run: run["settings"] | _conditions(run))
                twin = next(other for other in self.tallies if other.results["method"] == tally.results["method"])
                yield from _unlike(tally, twin, lambda run: run["method_settings"])
                yield from _other_files(tally, first, ["model"])
                yield from _other_files(tally, twin, ["weaver", "memory", "code"])

    def show(self) -> None:
        from rich import box
        from rich.console import Console
        from rich.table import Column, Table

        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 200
        console.print(f"\n{self.title}", style="bold", soft_wrap=True)
        for section in self.sections():
            names = section.columns
            columns = [Column(name, justify="left" if name == "method" else "right", overflow="fold") for name in names]
            table = Table(*columns, box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
            for row in section.rows:
                table.add_row(*(row.get(name, "") for name in names))
            console.print(f"\n{section.title}", style="bold cyan")
            console.print(table)
            if section.caption:
                console.print(section.caption, style="dim")
        console.print(self.startup(), style="dim")
        for warning in self.warnings():
            console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _conditions(attempt: dict[str, Any]) -> dict[str, Any]:
    return attempt["hardware"] | attempt["execution"] | attempt["versions"]


def _unlike(tally: Tally, other: Tally, part: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[str]:
    ours, theirs = part(tally.results), part(other.results)
    if names := differences(ours, theirs):
        listed = "; ".join(f"{name} is {ours.get(name)!r}, not {theirs.get(name)!r}" for name in names)
        yield f"{tally.label} differs from {other.label} in its settings: {listed}."


def _other_files(tally: Tally, other: Tally, kinds: list[str]) -> Iterator[str]:
    """What the settings do not show: the same model, weaver, memory or code by name, with other content."""
    ours, theirs = (it.results.get("fingerprints", {}) for it in (tally, other))
    if tally.results["settings"]["model"] == other.results["settings"]["model"]:
        for kind in kinds:
            if kind in ours and kind in theirs and ours[kind] != theirs[kind]:
                yield f"{tally.label} and {other.label} ran with different versions of the {kind}."


def _percent(value: float, interval: tuple[float, float], sign: str = "") -> str:
    middle, low, high = (f"{100 * share:{sign}.1f}" for share in (value, *interval))
    return f"{middle} [{low}, {high}]"


def _figure(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.1f}" if value >= 10 else f"{value:#.3g}"


def _rewards(_: Tally, summary: dict[str, Any]) -> dict[str, str]:
    cells = {}
    if "rewarded" in summary:
        start, kept = summary["start_reward"], summary["kept_reward"]
        cells = {"n": f"{summary['rewarded']:,}", "start reward": f"{start:.3f}", "kept reward": f"{kept:.3f}"}
        cells["gain"] = f"{round(kept - start, 3) + 0.0:+.3f}"  # adding 0.0 turns -0.0 into 0.0
    return cells | ({"undone": f"{summary['undone']:,}"} if "undone" in summary else {})


def _answers(_: Tally, summary: dict[str, Any]) -> dict[str, str]:
    return {
        "unparsed": f"{summary['unparsed']:,}",
        "truncated": f"{summary['truncated']:,}",
        "timed out": f"{summary['timeout']:,}",
        "answer tokens": f"{summary['output_tokens']:,.0f}",
        "discarded tokens": f"{summary['discarded_tokens']:,.0f}",
    }


def _speed(_: Tally, summary: dict[str, Any]) -> dict[str, str]:
    return {
        "latency": summary["latency"],
        "p50 s": _figure(summary["latency_p50"]),
        "p95 s": _figure(summary["latency_p95"]),
        "questions/min": _figure(60 * summary["questions_per_second"]),
        "tokens/s": _figure(summary["tokens_per_second"]),
        "total s": _figure(summary["wall_seconds"]),
    }


def _phases(_: Tally, summary: dict[str, Any]) -> dict[str, str]:
    phases = summary["phase_seconds"]
    return {"own code" if name == "method" else name: f"{seconds:.3f}" for name, seconds in phases.items()}
