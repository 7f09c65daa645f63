"""A run: each method, under each seed, answers the questions that its folder does not hold yet."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

from latentfuse.console import console
from latentfuse.evaluation import provenance
from latentfuse.evaluation.cluster import Cluster, check_cluster, started
from latentfuse.evaluation.folder import ATTEMPT, RunFolder, locked, method_folder
from latentfuse.evaluation.layouts import Problem
from latentfuse.evaluation.progress import progress
from latentfuse.evaluation.recording import Recorder
from latentfuse.evaluation.settings import DataSettings, EngineSettings, InputError, PromptSettings, RunSettings
from latentfuse.evaluation.sources import load_questions
from latentfuse.evaluation.summary import write_summary
from latentfuse.evaluation.waves import learning_is_due, waves
from latentfuse.evaluation.worker import Worker, require_room
from latentfuse.question import Question


@dataclass(frozen=True)
class Job:
    """One method under one seed."""

    label: str
    method: Any
    prompt: PromptSettings
    folder: RunFolder
    results: dict[str, Any]  # the part of results.json that is known before the model loads


class Run:
    """Making one reads the questions and checks the settings. No model loads before `complete`."""

    def __init__(
        self,
        methods: dict[str, Any],
        data: DataSettings,
        prompt: PromptSettings,
        engine: EngineSettings,
        run: RunSettings,
    ) -> None:
        if not run.in_process:
            check_cluster(engine, run)
        self.data, self.prompt, self.engine, self.settings = data, prompt, engine, run
        self.problems: Sequence[Problem] = load_questions(**asdict(data))
        self.shared = provenance.shared_settings(engine, prompt, self.problems)
        self.method_settings = {name: provenance.method_settings(method) for name, method in methods.items()}
        self.directory = Path(run.output_dir).expanduser() if run.output_dir else self._default_directory()
        self.jobs = [self._job(name, methods[name], repeat) for repeat in range(run.repeats) for name in methods]

    def question(self, index: int, prompt: PromptSettings) -> Question:
        problem = self.problems[index]
        return Question(problem.text, problem.choices, problem.id, **vars(prompt))

    def shortest(self) -> Question:
        questions = (self.question(index, self.prompt) for index in range(len(self.problems)))
        return min(questions, key=lambda question: len(question.statement))

    @property
    def execution(self) -> dict[str, Any]:
        """What changes speed and not answers, and so may differ when a run is resumed."""
        engine = {name: value for name, value in asdict(self.engine).items() if name not in {*self.shared, "device"}}
        return engine | {name: getattr(self.settings, name) for name in ("concurrency", "workers", "profile")}

    def preview(self) -> None:
        """Prints what would run. Loads no weights, and writes nothing."""
        to_run = {job.label: len(self.missing(job)) for job in self.jobs}

        from latentfuse.model.chat import Chat

        require_room(self.engine.model, self.shortest())
        prompt = Chat.load(self.shared["model"]).render(self.question(0, self.prompt))
        settings = {"methods": self.method_settings, **self.shared, "device": self.engine.device, **self.execution}
        settings |= {"data": asdict(self.data), "output_dir": str(self.directory), "to_run": to_run}
        print(json.dumps(settings, indent=2))
        print(f"\nThe prompt of question {self.problems[0].id!r}, whose gold answer is {self.problems[0].gold!r}:\n")
        print(prompt)

    def complete(self) -> int:
        """Answers what is missing. Returns the number of questions that failed."""
        with locked(self.directory), ExitStack() as stack:
            missing = [self.missing(job) for job in self.jobs]
            due = [learning_is_due(job.method, job.folder, len(self.problems)) for job in self.jobs]
            self._announce(sum(map(len, missing)))
            failures, worker = 0, None
            for job, indices, learns in zip(self.jobs, missing, due, strict=True):
                if indices or learns:
                    worker = worker or self._start(stack)
                    failures += self._answer(job, indices, worker)
                job.folder.sort()
                write_summary(job.folder)
            return failures

    def missing(self, job: Job) -> list[int]:
        """The questions that the job's folder lacks. Refuses a folder with answers under other settings."""
        done = {record["index"] for record in job.folder.records()}
        if done:
            stored = job.folder.results()
            old, new = (run["settings"] | run["method_settings"] for run in (stored, job.results))
            names = provenance.differences(old, new)
            if "questions" in names:  # say why, where an option explains it
                old, new = stored["data"] | old, job.results["data"] | new
                names = provenance.differences(old, new)
            if names:
                listed = "; ".join(f"{name} was {old.get(name)!r} and is now {new.get(name)!r}" for name in names)
                raise InputError(
                    f"{job.folder.path} holds answers under other settings: {listed}. "
                    "Restore them to resume, or give another --output-dir"
                )
        return [index for index in range(len(self.problems)) if index not in done]

    def _default_directory(self) -> Path:
        """The same for the same command, so that it resumes, and another for other settings."""
        digest = hashlib.sha256(json.dumps([self.shared, self.method_settings], sort_keys=True).encode()).hexdigest()
        name = f"{Path(self.data.dataset or 'word-problems').stem}-{Path(self.shared['model']).name}-{digest[:6]}"
        return Path("runs", re.sub(r"[^\w.-]", "_", name))

    def _job(self, name: str, method: Any, repeat: int) -> Job:
        seed = self.prompt.seed + repeat
        results = {
            "method": name,
            "question_count": len(self.problems),
            "method_settings": self.method_settings[name],
            "settings": self.shared | {"seed": seed},
            "data": asdict(self.data),
        }
        label = f"{name}, seed {seed}" if self.settings.repeats > 1 else name
        folder = method_folder(self.directory, name, seed if repeat else None)
        return Job(label, method, replace(self.prompt, seed=seed), folder, results)

    def _announce(self, missing: int) -> None:
        count, golds = len(self.problems), sum(problem.gold is not None for problem in self.problems)
        stored = count * len(self.jobs) - missing
        console.print(f"{count:,} questions, {golds:,} with a gold answer. Results go to {self.directory}")
        if not golds:
            console.print(
                "Nothing will be graded. If the file has answers, name them with --gold-column.", style="yellow"
            )
        if stored:
            console.print(f"Resuming: {stored:,} answers are stored, and {missing:,} remain.")

    def _start(self, stack: ExitStack) -> Worker | Cluster:
        console.print(f"Loading {self.engine.model}")
        if self.settings.in_process:
            return Worker(self.engine, self.shortest())
        engine = replace(self.engine, model=self.shared["model"])  # on Ray, a worker's working directory is not ours
        return stack.enter_context(started(engine, self.settings, self.shortest()))

    def _answer(self, job: Job, indices: list[int], worker: Worker | Cluster) -> int:
        """Returns the number of questions that failed."""
        total = len(self.problems)
        if indices:
            self._note_attempt(job, total - len(indices), worker)
        failed_before = job.folder.take_failures()
        worker.begin(job.method, self.settings.concurrency, job.folder.memory)
        with self._profiled(job, worker), progress(job.label, total, total - len(indices)) as advance:
            recorder = Recorder(job.folder, self.problems, advance)
            for wave in waves(job.method, worker, total, indices, lambda: recorder.failed - failed_before):
                with closing(worker.solve([(index, self.question(index, job.prompt)) for index in wave])) as outcomes:
                    recorder.record(outcomes)
        return len(recorder.failed)

    def _note_attempt(self, job: Job, done: int, worker: Worker | Cluster) -> None:
        earlier = []
        if done:
            stored = job.folder.results()
            attempts = [*stored["earlier_attempts"], {name: stored[name] for name in ATTEMPT}]
            earlier = [attempt for attempt in attempts if attempt["resumed_at"] < done]  # those that answered some
        attempt = {"execution": self.execution, **worker.describe(), "versions": provenance.versions()}
        job.folder.write_results(job.results | attempt | {"resumed_at": done, "earlier_attempts": earlier})

    @contextmanager
    def _profiled(self, job: Job, worker: Worker | Cluster) -> Iterator[None]:
        if not (self.settings.profile and isinstance(worker, Worker)):
            yield
            return
        path = job.folder.path / "timeline.json"
        with worker.engine.profile(path):
            yield
        phases = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in worker.engine.phase_seconds().items())
        console.print(f"{job.label}: the engine's time by phase: {phases}. Open {path} in Perfetto.")
