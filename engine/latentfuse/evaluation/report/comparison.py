"""Compares stored runs: the tables and notes that the terminal and the HTML page both show."""

from __future__ import annotations

import math
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property
from pathlib import Path
from statistics import fmean
from typing import Any

from latentfuse.console import plural
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.report.tables import Section, figure, gigaflops, percent, print_sections
from latentfuse.evaluation.run.folder import stored_methods, stored_runs
from latentfuse.evaluation.run.provenance import differences
from latentfuse.evaluation.settings import InputError
from latentfuse.methods.settings import suggestion

BASELINE, VOTER = "cot", "self-consistency"
MOST_GROUPS = 200  # a column with more values than this holds no subjects or levels
_PER_CENT = "In per cent, with 95% intervals."
_ENGINE = " Engine positions are what really ran. They include rejected drafts, and count shared text only once."
_NO_VOTER = f" Run {VOTER} too, to see each method beside it at the same compute."
_EQUAL = f"Each method beside {VOTER} with as many samples as cost the same FLOPs, and at least one. {_PER_CENT}"
_SAMPLES = "In per cent: how often any of k samples is right, and how often their majority is."
_CYCLES = "Means. Each cycle has other questions, so read its accuracy beside {}'s on the same ones."
_REWARDS = "The mean reward of the latents that a method started from, and of those that it answered from."
_UNDONE = " A question whose rounds were undone keeps its first reward."
_LATENCY = {
    "batched": "Batched latency includes waiting for other questions; --concurrency 1 measures latency alone.",
    "mixed": "Mixed latency: the run was resumed with another --concurrency.",
}


class Report:
    def __init__(self, directories: Sequence[Path], baseline: str | None = None) -> None:
        """Differences are from the method `baseline`, or by default from CoT, where that was run."""
        self.baseline = baseline or BASELINE
        self.tallies: list[Tally] = []
        self.baselines: dict[Tally, Tally | None] = {}
        self.voters: dict[Tally, Tally | None] = {}
        self._folders: dict[Tally, Path] = {}
        runs = {run: directory for directory in directories for run in stored_runs(directory)}
        for run, directory in runs.items():
            tallies = [Tally(seeds) for seeds in stored_methods(run)]
            tallies.sort(key=lambda tally: tally.results["method"] != self.baseline)
            self.tallies += tallies
            for tally in tallies:
                self._folders[tally] = directory if len(directories) > 1 else run
                self.baselines[tally] = tallies[0] if tallies[0].results["method"] == self.baseline else None
                self.voters[tally] = next(filter(_votes, tallies), None)
        self.benchmarks: dict[str, list[Tally]] = {}
        for tally in self.tallies:
            self.benchmarks.setdefault(tally.benchmark, []).append(tally)
        self.names = self._names()
        for tally, name in self.names.items():
            tally.label = f"{tally.benchmark}: {name}" if len(self.benchmarks) > 1 else name
        first = next(filter(None, self.baselines.values()), None)
        if baseline and not first:
            methods = dict.fromkeys(tally.results["method"] for tally in self.tallies)
            raise InputError(f"--baseline is {baseline!r}, which these runs lack; {suggestion(baseline, methods)}")
        for tallies in self.benchmarks.values():
            # A folder with no baseline is paired with the benchmark's first, and so are the later baselines.
            earliest = next(filter(None, map(self.baselines.get, tallies)), first)
            self.baselines |= {it: earliest for it in tallies if self.baselines[it] in (None, it)}
            self.voters |= {it: self.voters[it] or next(filter(_votes, tallies), None) for it in tallies}
        self.summaries = {tally: tally.summary() for tally in self.tallies}

    def _names(self) -> dict[Tally, str]:
        """What tells a method from the others on its benchmark: its name, or else its model or its folder too."""
        models = {it: Path(it.results["settings"]["model"]).name for it in self.tallies}
        prefixes: list[dict[Tally, Any]] = [models if len(set(models.values())) > 1 else {}, self._folders]
        for prefix in [*prefixes, {it: it.folders[0].path for it in self.tallies}]:
            names = {it: f"{prefix[it]}: {it.label}" if prefix else it.label for it in self.tallies}
            if max(Counter((it.benchmark, name) for it, name in names.items()).values()) == 1:
                break
        return names

    @property
    def title(self) -> str:
        runs = [tally.results for tally in self.tallies]
        models = dict.fromkeys(run["settings"]["model"] for run in runs)
        datasets = dict.fromkeys(run["data"]["dataset"] or "the bundled word problems" for run in runs)
        return f"{', '.join(models)} on {', '.join(datasets)}"

    def _rows(self, cells: Callable[[Tally, dict[str, Any]], dict[str, str]]) -> list[dict[str, str]]:
        return [
            {"method": tally.label} | (cells(tally, summary) if summary["finished"] else {})
            for tally, summary in self.summaries.items()
        ]

    def overview(self) -> Section:
        """Accuracy, with a row for each method and a column for each benchmark."""
        rows: dict[str, dict[str, str]] = {}
        for tally, name in self.names.items():
            row = rows.setdefault(name, {"method": name} | {_column(it): "" for it in self.benchmarks})
            row[_column(tally.benchmark)] = percent(*tally.accuracy(tally.scores)) if tally.scores else ""
        return Section("Accuracy by benchmark", list(rows.values()), _PER_CENT + self._notes())

    def findings(self, paper: bool = False) -> list[Section]:
        """The tables on compute, samples, subjects and levels. Those for a `paper` have nothing of the machine's."""
        hint = _NO_VOTER if not any(self.voters.values()) and any(it.flops for it in self.tallies) else ""
        kinds, notes = (["forward", "backward"], "") if paper else (["forward", "backward", "engine"], _ENGINE + hint)
        samples = [
            {
                "method": tally.label,
                "k": f"{k:,}",
                "pass@k": f"{100 * it['pass']:.1f}",
                "maj@k": f"{100 * it['maj']:.1f}",
                "GFLOPs": gigaflops(it["flops"]),
            }
            for tally in self.tallies
            for k, it in tally.by_samples.items()
            if k.bit_count() == 1 or k == max(tally.by_samples)
        ]
        sections = [
            Section("Compute", self._rows(lambda _, summary: _compute(summary, kinds)), f"Means per question.{notes}"),
            Section("At equal compute", [_equal(*it) for it in self.matches.items()], _EQUAL),
            Section("Samples", samples, _SAMPLES),
            *(self._by_group(benchmark, kind) for benchmark in self.benchmarks for kind in ("subject", "level")),
        ]
        return [section for section in sections if section.rows]

    @cached_property
    def matches(self) -> dict[Tally, dict[str, Any]]:
        found = {it: it.at_equal_compute(voter) for it, voter in self.voters.items() if voter and voter is not it}
        return {tally: match for tally, match in found.items() if match}

    def groups(self, benchmark: str, kind: str) -> list[str]:
        """A benchmark's subjects or levels, with "Level 9" before "Level 10"."""
        found = {name for tally in self.benchmarks[benchmark] for of, name in tally.groups if of == kind}
        return (
            sorted(found, key=lambda name: re.sub(r"\d+", lambda it: it[0].zfill(20), name))
            if len(found) <= MOST_GROUPS
            else []
        )

    def _by_group(self, benchmark: str, kind: str) -> Section:
        rows = []
        for name in self.groups(benchmark, kind):
            parts = {it: it.groups.get((kind, name), set()) for it in self.benchmarks[benchmark]}
            cells = {self.names[it]: percent(*it.accuracy(keys)) if keys else "" for it, keys in parts.items()}
            rows.append({kind: name, "n": f"{max(map(len, parts.values())):,}", **cells})
        return Section(f"{benchmark} by {kind}", rows, _PER_CENT)

    def _notes(self) -> str:
        """What whoever cites an accuracy must know: how its settings were chosen, and which reward it had."""
        tuned = [
            f" {it.label} has {tuning['chosen']}, the best of {plural(tuning['settings'], 'setting')}"
            f" on {plural(tuning['dev'], 'other question')}."
            for it in self.tallies
            if (tuning := it.results.get("tuning"))
        ]
        rewards = dict.fromkeys(f" The reward of {self.names[it]} is {it.reward}." for it in self.tallies if it.reward)
        return "".join([*tuned, *rewards])

    def sections(self) -> list[Section]:
        rows = self._rows
        modes = dict.fromkeys(summary.get("latency") for summary in self.summaries.values())
        cycles = [self._cycle(tally, cycle, means) for tally in self.tallies for cycle, means in tally.cycles.items()]
        rewards = [row for row in rows(_rewards) if len(row) > 1]
        undone = _UNDONE if any("undone" in row for row in rewards) else ""
        return [
            *([self.overview()] if len(self.benchmarks) > 1 else []),
            Section("Accuracy", rows(self._accuracy), _PER_CENT + self._notes() + self._cut_off()),
            *self.findings(),
            *([Section("Rewards", rewards, _REWARDS + undone)] if rewards else []),
            *([Section("By cycle", cycles, _CYCLES.format(self.baseline) + undone)] if cycles else []),
            Section("Answers", rows(_answers), "Token counts are averages per question."),
            Section("Speed", rows(_speed), " ".join(_LATENCY[mode] for mode in modes if mode in _LATENCY)),
            Section("Time by phase", rows(_phases), "Mean seconds per question. Start-up is in none of these figures."),
        ]

    def _cut_off(self) -> str:
        """A token cap that is too low looks like a weak model, so the accuracy's caption names it."""
        many = ", ".join(
            f"{sums['truncated']:,} of {sums['finished']:,} in {it.label}"
            for it, sums in self.summaries.items()
            if sums["truncated"] > sums["finished"] / 10
        )
        advice = "Raise --max-new-tokens, unless they only repeat themselves."
        return f" Answers that were cut off: {many}. {advice}" if many else ""

    def _accuracy(self, tally: Tally, summary: dict[str, Any]) -> dict[str, str]:
        if summary["accuracy"] is None:
            return {"accuracy": "no gold answers"}
        cells = {"n": f"{summary['graded']:,}", "accuracy": percent(summary["accuracy"], summary["accuracy_interval"])}
        if "seeds" in summary:
            cells["sd over seeds"] = f"{100 * summary['seed_deviation']:.1f} ({summary['seeds']})"
        baseline = self.baselines[tally]
        if baseline and baseline is not tally and (gain := tally.against(baseline)):
            cells[f"difference from {self.baseline}"] = percent(gain["difference"], gain["interval"], "+")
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
            if 0 < (counted := tally.totals["counted"]) < summary["finished"]:
                yield f"{tally.label}: compute is counted for {counted:,.0f} of its {summary['finished']:,} answers."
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
                first, own = self.benchmarks[tally.benchmark][0], {}
                if first is tally:  # another benchmark has other questions, and its own kind of instruction
                    first, own = self.tallies[0], dict.fromkeys(("questions", "instruction"))
                yield from _unlike(tally, first, lambda run, own=own: run["settings"] | _conditions(run) | own)
                twin = next(other for other in self.tallies if other.results["method"] == tally.results["method"])
                if "tuning" not in tally.results:  # each benchmark has its own best setting
                    yield from _unlike(tally, twin, lambda run: run["method_settings"])
                yield from _other_files(tally, first, ["model"])
                yield from _other_files(tally, twin, ["weaver", "memory", "code"])

    def show(self) -> None:
        from rich.console import Console

        console = Console(markup=False, emoji=False, highlight=False)
        if not console.is_terminal:
            console.width = 200
        console.print(f"\n{self.title}", style="bold", soft_wrap=True)
        print_sections(console, self.sections())
        console.print(self.startup(), style="dim")
        for warning in self.warnings():
            console.print(f"Warning: {warning}", style="yellow", soft_wrap=True)


def _conditions(attempt: dict[str, Any]) -> dict[str, Any]:
    return attempt["hardware"] | attempt["execution"] | attempt["versions"]


def _unlike(tally: Tally, other: Tally, part: Callable[..., dict[str, Any]]) -> Iterator[str]:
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


def _votes(tally: Tally) -> bool:
    return tally.results["method"] == VOTER and bool(tally.curves)


def _column(benchmark: str) -> str:
    return "method " if benchmark == "method" else benchmark


def _compute(summary: dict[str, Any], kinds: list[str]) -> dict[str, str]:
    cells = {"GFLOPs": gigaflops(summary["flops"]) if "flops" in summary else ""}
    for kind in kinds:
        cells[f"{kind} positions"] = f"{summary[f'{kind}_positions']:,.0f}" if "flops" in summary else ""
    return cells


def _equal(tally: Tally, match: dict[str, Any]) -> dict[str, str]:
    cells = {"method": tally.label, "n": f"{match['questions']:,}", "accuracy": f"{100 * match['accuracy']:.1f}"}
    cells["samples"] = f"{match['samples']:,.1f}"
    if "vote" not in match:
        return cells | {VOTER: f"needs samples={math.ceil(match['samples'])}"}
    return cells | {
        VOTER: f"{100 * match['vote']:.1f}",
        "difference": percent(match["difference"], match["interval"], "+"),
    }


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
        "p50 s": figure(summary["latency_p50"]),
        "p95 s": figure(summary["latency_p95"]),
        "questions/min": figure(60 * summary["questions_per_second"]),
        "tokens/s": figure(summary["tokens_per_second"]),
        "total s": figure(summary["wall_seconds"]),
    }


def _phases(_: Tally, summary: dict[str, Any]) -> dict[str, str]:
    phases = summary["phase_seconds"]
    return {"own code" if name == "method" else name: f"{seconds:.3f}" for name, seconds in phases.items()}
