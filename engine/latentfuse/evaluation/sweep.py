"""A sweep: tune methods on the first questions, and run the best setting of each on the rest."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from latentfuse.console import console, plural
from latentfuse.evaluation.report.summary import Tally
from latentfuse.evaluation.report.tables import Section, gigaflops, percent, print_sections
from latentfuse.evaluation.run.folder import TUNING
from latentfuse.evaluation.run.plan import Loaded, Run
from latentfuse.evaluation.settings import DataSettings, EngineSettings, InputError, PromptSettings, RunSettings


class Sweep:
    """Making one checks the settings and the folder. No model loads before `complete`."""

    def __init__(
        self,
        candidates: dict[str, dict[str, Any]],
        dev: int,
        data: DataSettings,
        prompt: PromptSettings,
        engine: EngineSettings,
        run: RunSettings,
    ) -> None:
        """`candidates` has each method under each of its settings, or under "" if it is not tuned."""
        self._candidates, self._dev = candidates, dev
        grid = {_label(name, point): it for name, own in candidates.items() for point, it in own.items() if point}
        whole = Run(grid, data, prompt, engine, run)
        if dev >= (count := len(whole.problems)):
            raise InputError(f"--dev is {dev:,}, which leaves none of the {count:,} questions to test on; lower it")
        if all(problem.gold is None for problem in whole.problems[:dev]):
            raise InputError(f"the first {dev:,} questions have no gold answers to tune on; see --gold-column")
        self.directory = (
            whole.directory if run.output_dir else whole.directory.with_name(f"{whole.directory.name}-dev{dev}")
        )
        self._settings, self._rest = (data, prompt, engine), whole.problems[dev:]
        self._run = replace(run, output_dir=str(self.directory))
        inner = replace(run, output_dir=str(self.directory / TUNING), save_latents=False)
        self._tuning = Run(grid, *self._settings, inner, whole.problems[:dev])

    def check(self) -> None:
        self._tuning.check()
        self._test({name: "" for name, own in self._candidates.items() if "" in own}).check()

    def preview(self) -> None:
        self.check()
        self._tuning.preview()

    def complete(self, loaded: Loaded) -> int:
        """Returns the number of questions that failed. Nothing is chosen while any of the grid's has."""
        console.print(f"Tuning: {plural(len(self._tuning.method_settings), 'setting')}.")
        if failures := self._tuning.complete(loaded):
            return failures
        points, rows = {}, []
        for name, own in self._candidates.items():
            summaries = {point: self._summary(_label(name, point)) for point in own if point}
            # Of equals, the cheapest; and of those, the first.
            points[name] = max(
                summaries, key=lambda it: (summaries[it]["accuracy"], -summaries[it]["flops"]), default=""
            )
            for point, it in summaries.items():
                cells = {"accuracy": percent(it["accuracy"], it["accuracy_interval"]), "GFLOPs": gigaflops(it["flops"])}
                rows.append({"method": f"{name} {point}", **cells, "chosen": "yes" * (point == points[name])})
        caption = "These questions chose the setting and so flatter it. They are left out of the result."
        print_sections(console, [Section(f"Tuning, on the first {plural(self._dev, 'question')}", rows, caption)])
        test = self._test(points)
        for job in test.jobs:
            try:
                test.missing(job)
            except InputError as error:
                raise InputError(f"{error}. To test the new choice here, move {job.folder.path} away") from None
        return test.complete(loaded)

    def _summary(self, label: str) -> dict[str, Any]:
        return Tally([job.folder for job in self._tuning.jobs if job.results["method"] == label]).summary()

    def _test(self, points: dict[str, str]) -> Run:
        methods = {name: self._candidates[name][point] for name, point in points.items()}
        test = Run(methods, *self._settings, self._run, self._rest)
        for job in test.jobs:
            if point := points[name := job.results["method"]]:
                job.results["tuning"] = {"chosen": point, "settings": len(self._candidates[name]), "dev": self._dev}
        return test


def _label(name: str, point: str) -> str:
    return f"{name},{point}"
