"""Reduces a method's records to its figures. Reads a record at a time, and keeps a few numbers of each."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import cached_property
from math import fsum, isfinite
from operator import attrgetter
from statistics import fmean, quantiles, stdev
from typing import Any

from latentfuse.evaluation.data.sources import benchmark_name
from latentfuse.evaluation.report.intervals import paired, wilson
from latentfuse.evaluation.report.samples import Curve
from latentfuse.evaluation.run.folder import COMPUTE, RunFolder, question_key

_AGREEMENT = "agreement among its rollouts, and not the paper's judge"


def _is_number(value: object) -> bool:
    return isinstance(value, int | float) and isfinite(value)


class Tally:
    """One method, over one seed or several."""

    def __init__(self, folders: Sequence[RunFolder], label: str = "") -> None:
        self.folders = folders
        self.runs = [folder.results() for folder in folders]
        self.results = self.runs[0]
        self.label = label or self.results["method"]
        self.benchmark = benchmark_name(self.results["data"]["dataset"])
        self.groups: defaultdict[tuple[str, str], set[int]] = defaultdict(set)  # graded questions, by subject or level
        self.flops: defaultdict[int, list[int]] = defaultdict(list)  # each question's, under each seed
        self.curves: defaultdict[int, list[Curve]] = defaultdict(list)  # the same, for graded questions with samples
        self.seconds: list[float] = []
        self.totals: defaultdict[str, float] = defaultdict(float)
        self.phases: defaultdict[str, float] = defaultdict(float)
        self.statuses: Counter[str] = Counter()
        self.seed_accuracies: list[float] = []  # of the seeds that are complete
        self._cycles: defaultdict[int, defaultdict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        self.cycle_questions: defaultdict[int, set[int]] = defaultdict(set)
        self.cycle_undone: Counter[int] = Counter()
        self._reward_rises: defaultdict[int, float] = defaultdict(float)
        self._rewarded = 0
        self._ends: list[tuple[float, float]] = []  # each question's start and kept reward
        self._undone: list[bool] = []  # for each question of a method that can undo its rounds
        # The paper's LTPO scores one random perturbation a step, and shrinks it as it goes. So its rewards rise
        # though the vectors stay where they are. A subclass has another name, and the same settings.
        self._noisy = self.results["method"] == "ltpo" or {"sigma", "decay"} <= self.results["method_settings"].keys()
        verdicts: defaultdict[int, list[bool]] = defaultdict(list)
        for folder, results in zip(folders, self.runs, strict=True):
            before, graded = len(self.seconds), []
            for record in folder.records():
                self._add(record)
                self._add_compute(key := question_key(record), record)
                if record["correct"] is not None:
                    graded.append(record["correct"])
                    verdicts[key].append(record["correct"])
                    for kind in record.keys() & {"subject", "level"}:
                        self.groups[kind, record[kind]].add(key)
            if graded and len(self.seconds) - before == results["question_count"]:
                self.seed_accuracies.append(fmean(graded))
        # Seeds of one question are not independent, so the question is the unit: its score is its share of right seeds.
        self.scores = {key: sum(seeds) / len(seeds) for key, seeds in verdicts.items()}

    def _add_compute(self, key: int, record: dict[str, Any]) -> None:
        if all(name in record for name in COMPUTE):  # records from before 0.4.0 have no counts
            self.flops[key].append(record["flops"])
            self.totals["counted"] += 1
            for name in COMPUTE:
                self.totals[name] += record[name]
        if record.get("samples") and record["correct"] is not None:
            self.curves[key].append(Curve.of(record))

    def _add(self, record: dict[str, Any]) -> None:
        self.seconds.append(record["seconds"])
        self.statuses[record["status"]] += 1
        for name in ("output_tokens", "generated_tokens", "elapsed"):
            self.totals[name] += record[name]
        for name, seconds in record["phases"].items():
            self.phases[name] += seconds
        if isinstance(unreadable := record["trace"].get("unreadable_verdicts"), int):
            self.totals["unreadable_verdicts"] += unreadable
        cycle, undone = record["trace"].get("cycle"), record["trace"].get("undone")
        rewards, ends = self._rewards(record["trace"])
        self._ends += [(ends[0], ends[1])] if len(ends) == 2 else []
        self._undone += [undone] if isinstance(undone, bool) else []
        self._rewarded += bool(rewards)
        for step, (reward, before) in enumerate(zip(rewards, [0, *rewards], strict=False)):
            self._reward_rises[step] += reward - before
        if isinstance(cycle, int):
            self.cycle_questions[cycle].add(question_key(record))
            series = self._cycles[cycle]
            series["accuracy"] += [] if record["correct"] is None else [record["correct"]]
            series["first reward"] += ends[:1]
            series["last reward"] += ends[1:]
            if isinstance(undone, bool):
                self.cycle_undone[cycle] += undone

    def _rewards(self, trace: dict[str, Any]) -> tuple[list[float], list[float]]:
        """A question's reward at each step, and its start and kept rewards, as far as they show what the steps did."""
        rewards = trace.get("rewards")
        if self._noisy or not isinstance(rewards, list) or not all(map(_is_number, rewards)):
            rewards = []  # a user's method may mean something else by that name
        if trace.get("undone") is True:
            rewards = rewards[:1] * len(rewards)  # it answered from where it started
        ends: list[Any] = [trace.get("start_reward"), trace.get("kept_reward")]
        if not all(map(_is_number, ends)):  # older records of a method with rounds have them in `rewards` alone
            has_rounds = trace.get("undone") is not None or trace.get("cycle") is not None
            ends = rewards[:1] + rewards[-1:] if has_rounds else []
        # Rounds that stop once their rollouts agree end on a high reward, with a step of zero too. That is no gain.
        return ([], ends[:1]) if self.reward == _AGREEMENT else (rewards, ends)

    @cached_property
    def reward(self) -> str | None:
        """What a run of LatentEvolve, or of a subclass, maximised. A record with no `latent` has the paper's."""
        settings = self.results["method_settings"]
        if not {"weaver", "neighbours", "judge", "criteria"} <= settings.keys():
            return None
        if settings["judge"] is not None:
            return f"the function {settings['judge']}"
        if settings["criteria"] is not None:
            return "the model's judgement on the run's own criteria"
        if settings.get("latent") == "shift":
            return _AGREEMENT
        return "the model's judgement on the paper's criteria"

    @property
    def reward_by_step(self) -> list[float]:
        """The mean reward. A question that stopped early keeps its last, so that every step has the same questions.

        One whose rounds were undone stays at its first.
        """
        means = [0.0]
        for step in range(len(self._reward_rises)):
            means.append(means[-1] + self._reward_rises[step] / self._rewarded)
        return means[1:]

    @property
    def cycles(self) -> dict[int, dict[str, float]]:
        """Each cycle's means, in order, of the measures that it has."""
        return {
            cycle: {name: fmean(values) for name, values in series.items() if values}
            for cycle, series in sorted(self._cycles.items())
        }

    @cached_property
    def by_samples(self) -> dict[int, dict[str, float]]:
        """For each k that every record with samples reaches: the means of pass@k, maj@k and the FLOPs."""
        weighted = [(curve, 1 / len(seeds) / len(self.curves)) for seeds in self.curves.values() for curve in seeds]
        sizes = {tuple(curve.passes) for curve, _ in weighted}
        return {
            k: {
                "pass": min(fsum(curve.passes[k] * weight for curve, weight in weighted), 1.0),
                "maj": min(fsum(curve.majorities[k] * weight for curve, weight in weighted), 1.0),
                "flops": fsum(curve.flops(k) * weight for curve, weight in weighted),
            }
            for k in min(sizes, key=len, default=())
            if all(k in own for own in sizes)
        }

    @property
    def attempts(self) -> list[dict[str, Any]]:
        return [attempt for results in self.runs for attempt in (*results["earlier_attempts"], results)]

    def summary(self) -> dict[str, Any]:
        """Token counts and seconds are averages per question."""
        count = len(self.seconds)
        summary: dict[str, Any] = {
            "finished": count,
            "expected": sum(results["question_count"] for results in self.runs),
            "graded": len(self.scores),
            "accuracy": None,
            **{status: self.statuses[status] for status in ("unparsed", "truncated", "timeout")},
        }
        if self.scores:
            accuracy = fmean(self.scores.values())
            summary |= {"accuracy": accuracy, "accuracy_interval": wilson(accuracy, len(self.scores))}
        if len(self.seed_accuracies) > 1:
            summary |= {"seeds": len(self.seed_accuracies), "seed_deviation": stdev(self.seed_accuracies)}
        if self._ends:
            start, kept = map(fmean, zip(*self._ends, strict=True))
            summary |= {"rewarded": len(self._ends), "start_reward": start, "kept_reward": kept}
        if self._undone:
            summary["undone"] = sum(self._undone)
        if counted := self.totals["counted"]:
            summary |= {name: self.totals[name] / counted for name in COMPUTE}
        if self.curves:
            summary |= {f"{name}_at_k": {k: it[name] for k, it in self.by_samples.items()} for name in ("pass", "maj")}
        if not count:
            return summary
        percentiles = quantiles(self.seconds * (2 if count == 1 else 1), n=100, method="inclusive")
        modes = {"alone" if attempt["execution"]["concurrency"] == 1 else "batched" for attempt in self.attempts}
        wall = max(self.totals["elapsed"], 1e-6)
        return summary | {
            "output_tokens": self.totals["output_tokens"] / count,
            "discarded_tokens": max(0.0, self.totals["generated_tokens"] - self.totals["output_tokens"]) / count,
            "latency": modes.pop() if len(modes) == 1 else "mixed",
            "latency_p50": percentiles[49],
            "latency_p95": percentiles[94],
            "wall_seconds": wall,
            "questions_per_second": count / wall,
            "tokens_per_second": self.totals["generated_tokens"] / wall,
            "phase_seconds": {name: seconds / count for name, seconds in self.phases.items()},
        }

    def accuracy(self, questions: Iterable[int]) -> tuple[float, tuple[float, float]]:
        """On some of its graded questions, with the interval."""
        scores = [self.scores[key] for key in questions]
        return fmean(scores), wilson(fmean(scores), len(scores))

    def at_equal_compute(self, voter: Tally) -> dict[str, Any] | None:
        """Beside a vote over as many of `voter`'s samples as have the same mean FLOPs, on the questions of both.

        If it has too few samples for that, only the count is given. A vote has at least one sample.
        """
        keys = [key for key in self.scores if key in self.flops and key in voter.curves]
        if not keys:
            return None
        shared, each = (
            fmean(fmean(map(attrgetter(name), voter.curves[key])) for key in keys)
            for name in ("shared_flops", "sample_flops")
        )
        count = max(round((fmean(fmean(self.flops[key]) for key in keys) - shared) / (each or 1), 6), 1)
        found = {"questions": len(keys), "samples": count, "accuracy": fmean(self.scores[key] for key in keys)}
        if count > max(voter.by_samples):
            return found
        votes = [fmean(curve.majority(count) for curve in voter.curves[key]) for key in keys]
        gains = [self.scores[key] - theirs for key, theirs in zip(keys, votes, strict=True)]
        return found | {"vote": fmean(votes), "difference": fmean(gains), "interval": paired(gains)}

    def against(self, baseline: Tally, questions: Iterable[int] | None = None) -> dict[str, Any] | None:
        """The paired difference on the questions that both have graded. Over seeds, the counts are means."""
        keys = self.scores if questions is None else questions
        pairs = [(self.scores[key], baseline.scores[key]) for key in keys if key in baseline.scores]
        if not pairs:
            return None
        gains = [ours - theirs for ours, theirs in pairs]
        return {
            "questions": len(pairs),
            "difference": fmean(gains),
            "interval": paired(gains),
            "fixed": sum(ours * (1 - theirs) for ours, theirs in pairs),
            "broken": sum(theirs * (1 - ours) for ours, theirs in pairs),
        }


def write_summary(folder: RunFolder) -> None:
    tally = Tally([folder])
    folder.write_results(tally.results | {"summary": tally.summary()})
