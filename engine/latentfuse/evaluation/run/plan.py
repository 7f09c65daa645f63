"""A run: each method, under each seed, answers the questions that its folder does not hold yet."""

from __future__ import annotations

import hashlib
import json
import re
from collections import defaultdict
from collections.abc import Container, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from dataclasses import asdict, dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentfuse.console import console, plural
from latentfuse.durable import naming
from latentfuse.evaluation.data.examples import question_settings
from latentfuse.evaluation.data.layouts import Problem
from latentfuse.evaluation.data.sources import load_questions
from latentfuse.evaluation.report.summary import write_summary
from latentfuse.evaluation.run import provenance, resuming
from latentfuse.evaluation.run.cluster import Cluster, check_cluster, started
from latentfuse.evaluation.run.fingerprints import Digests, Source, method_sources, model_source
from latentfuse.evaluation.run.folder import ATTEMPT, RunFolder, locked, method_folder
from latentfuse.evaluation.run.progress import progress
from latentfuse.evaluation.run.recording import Recorder
from latentfuse.evaluation.run.waves import learning_is_due, waves
from latentfuse.evaluation.run.worker import Worker, require_room
from latentfuse.evaluation.settings import DataSettings, EngineSettings, InputError, PromptSettings, RunSettings
from latentfuse.methods.shared.preview import first_prompt, most_latents
from latentfuse.question import Question

if TYPE_CHECKING:
    from latentfuse.model.pretrained import Pretrained


@dataclass(frozen=True)
class MethodRun:
    """One method under one seed."""

    label: str
    method: Any
    prompt: PromptSettings
    folder: RunFolder
    results: dict[str, Any]  # the part of results.json that is known before the model loads


def _settings_of(methods: dict[str, Any]) -> dict[str, dict[str, Any]]:
    return {name: provenance.method_settings(method) for name, method in methods.items()}


class Loaded(ExitStack):
    """The model that one command's runs share. The first that needs it loads it, and leaving this stops any workers."""

    worker: Worker | Cluster | None = None


class Run:
    """Making one reads the questions and checks the settings. No model loads before `complete`."""

    def __init__(
        self,
        methods: dict[str, Any],
        data: DataSettings,
        prompt: PromptSettings,
        engine: EngineSettings,
        run: RunSettings,
        problems: Sequence[Problem] | None = None,
        *,
        former: dict[str, Any] | None = None,
    ) -> None:
        """`problems` are some of those of `data`, where the caller has read them already.

        `former` has the same methods under their former defaults. A folder that was begun with those keeps them.
        """
        if not run.in_process:
            check_cluster(engine, run)
        self.data, self.prompt, self.engine, self.settings = data, prompt, engine, run
        self.problems: Sequence[Problem] = load_questions(**asdict(data)) if problems is None else problems
        self._asking = question_settings(prompt, data)
        self._require_unseen()
        self.shared = provenance.shared_settings(engine, self._asking, self.problems)
        former = former or methods
        self.directory = Path(run.output_dir).expanduser() if run.output_dir else self._default_directory(methods)
        if not (run.output_dir or self.directory.exists()) and (earlier := self._default_directory(former)).exists():
            self.directory = earlier
        methods = {
            name: resuming.as_begun(method_folder(self.directory, name), method, former[name])
            for name, method in methods.items()
        }
        self.method_settings = _settings_of(methods)
        self.digests = Digests(self.directory / ".digests.json")
        self.jobs = [self._job(name, methods[name], repeat) for repeat in range(run.repeats) for name in methods]
        self._latents = most_latents(methods.values())

    def _require_unseen(self) -> None:
        """An example that is also a question would give its answer away."""
        shown = {text for role, text in self._asking["examples"] if role == "user"}
        for it in self.problems if shown else ():
            if Question(it.text, it.choices, instruction=self.prompt.instruction).prompt in shown:
                raise InputError(
                    f"question {it.id!r} is one of the examples in {self.prompt.examples}, with its answer; "
                    "take the examples from another file, or leave them out of the questions with --range"
                )

    def has_answers(self, methods: Container[str]) -> bool:
        return any(job.results["method"] in methods and any(job.folder.records()) for job in self.jobs)

    @cached_property
    def _pretrained(self) -> Pretrained:
        from latentfuse.model.pretrained import Pretrained

        return Pretrained(self.engine.model)

    @cached_property
    def _thinking(self) -> bool:
        """A folder that was begun with --thinking and a template that ignores it goes on with those prompts."""
        if not (self.prompt.thinking and self.has_answers(self.method_settings)):
            return self.prompt.thinking
        from latentfuse.text.chat import Chat

        chat = Chat(self._pretrained.tokenizer)
        return chat.has_thinking_switch(chat.turns(Question("?", system=self.prompt.system)))

    def question(self, index: int, prompt: PromptSettings) -> Question:
        problem = self.problems[index]
        settings: dict[str, Any] = self._asking | {
            "thinking": self._thinking,
            "seed": prompt.seed,
            "history": problem.history,
        }
        return Question(problem.text, problem.choices, problem.id, keep_latents=self.settings.save_latents, **settings)

    def shortest(self) -> Question:
        questions = (self.question(index, self.prompt) for index in range(len(self.problems)))
        return min(questions, key=lambda question: len(question.transcript + question.statement))

    @property
    def execution(self) -> dict[str, Any]:
        """What changes speed and not answers, and so may differ when a run is resumed."""
        engine = {name: value for name, value in asdict(self.engine).items() if name not in {*self.shared, "device"}}
        return engine | {name: getattr(self.settings, name) for name in ("concurrency", "workers", "profile")}

    def preview(self) -> None:
        """Prints what would run. Loads no weights, and writes nothing."""
        to_run = {job.label: len(self.missing(job)) for job in self.jobs}
        self._provenances([job for job in self.jobs if to_run[job.label] < len(self.problems)])

        from latentfuse.text.chat import Chat

        require_room(self._pretrained, self.shortest(), self._latents)
        chat, users = Chat(self._pretrained.tokenizer), defaultdict(list)
        for job in self.jobs[: len(self.method_settings)]:  # the first seed's
            users[first_prompt(job.method, self.question(0, self.prompt), chat)].append(job.results["method"])
        settings = {"methods": self.method_settings, **self.shared, "device": self.engine.device, **self.execution}
        settings |= {"data": asdict(self.data), "output_dir": str(self.directory), "to_run": to_run}
        print(json.dumps(settings, indent=2))
        heading = f"The prompt of question {self.problems[0].id!r}, whose gold answer is {self.problems[0].gold!r}"
        for prompt, names in sorted(users.items(), key=lambda item: -len(item[0])):  # the plain prompt last
            print(f"\n{heading}, in {', '.join(names)}:\n")
            print(prompt)

    def check(self) -> None:
        """Refuses now a folder that `complete` would refuse for its settings."""
        for job in self.jobs:
            self.missing(job)

    def complete(self, loaded: Loaded) -> int:
        """Answers what is missing. Returns the number of questions that failed."""
        with locked(self.directory):
            missing = [self.missing(job) for job in self.jobs]
            provenances = self._provenances(self.jobs)
            self.digests.save()
            due = [learning_is_due(job.method, job.folder, len(self.problems)) for job in self.jobs]
            self._announce(sum(map(len, missing)))
            failures = 0
            for job, indices, learns, known in zip(self.jobs, missing, due, provenances, strict=True):
                if len(indices) < len(self.problems):
                    # The folder takes on further questions only once the model has loaded.
                    questions = {"questions": job.folder.results()["settings"].get("questions")}
                    job.folder.update_results(**known | {"settings": known["settings"] | questions})
                    self._note_missing_latents(job)
                if indices or learns:
                    loaded.worker = loaded.worker or self._start(loaded)
                    failures += self._answer(replace(job, results=job.results | known), indices, loaded.worker)
                job.folder.sort()
                write_summary(job.folder)
            return failures

    def missing(self, job: MethodRun) -> list[int]:
        """The questions that the job's folder lacks. Refuses a folder with answers under other settings."""
        done = {record["index"] for record in job.folder.records()}
        job.folder.failures()  # refuses a damaged file before the model loads
        if done:
            resuming.require_same_settings(job.folder, job.results, self.problems)
        return [index for index in range(len(self.problems)) if index not in done]

    @cached_property
    def _model(self) -> Source | None:
        return model_source(self.shared["model"], sampled=True)

    def _provenances(self, jobs: Sequence[MethodRun]) -> list[dict[str, Any]]:
        """Each job's fields of results.json that say which files it uses. Refuses answers that came from others."""
        found, changed = [], []
        for job in jobs:
            sources = {"model": self._model, **method_sources(job.method, len(self.problems))}
            digests = {kind: self.digests.of(source) for kind, source in sources.items() if source}
            known: dict[str, Any] = {"settings": job.results["settings"], "fingerprints": digests}
            known |= {"tuning": job.results["tuning"]} if "tuning" in job.results else {}  # its grid may have grown
            if any(job.folder.records()):
                stored, changes = job.folder.results(), resuming.changes(job.folder, known, sources)
                known["fingerprints"] = stored.get("fingerprints", {}) | digests  # some may be out of reach for now
                known["accepted_changes"] = [*stored.get("accepted_changes", ()), *changes]
                changed += changes
            found.append(known)
        if changed and not self.settings.accept_changes:
            raise InputError(
                f"{self.directory} holds answers from before a change to {' and '.join(dict.fromkeys(changed))}. "
                "Give another --output-dir to start again, or --accept-changes to keep those answers and go on"
            )
        return found

    def _default_directory(self, methods: dict[str, Any]) -> Path:
        """The same for the same command, so that it resumes, and another for other settings."""
        digest = hashlib.sha256(json.dumps([self.shared, _settings_of(methods)], sort_keys=True).encode()).hexdigest()
        name = f"{Path(self.data.dataset or 'word-problems').stem}-{Path(self.shared['model']).name}-{digest[:6]}"
        return Path("runs", re.sub(r"[^\w.-]", "_", name))

    def _job(self, name: str, method: Any, repeat: int) -> MethodRun:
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
        return MethodRun(label, method, replace(self.prompt, seed=seed), folder, results)

    def _announce(self, missing: int) -> None:
        count, golds = len(self.problems), sum(problem.gold is not None for problem in self.problems)
        stored = count * len(self.jobs) - missing
        console.print(f"{plural(count, 'question')}, {golds:,} with a gold answer. Results go to {self.directory}")
        if not golds:
            console.print(
                "Nothing will be graded. If the file has answers, name them with --gold-column.", style="yellow"
            )
        if stored:
            console.print(f"Resuming: {plural(stored, 'answer')} stored, and {missing:,} to go.")

    def _note_missing_latents(self, job: MethodRun) -> None:
        if self.settings.save_latents and not job.folder.results().get("save_latents"):
            console.print(f"{job.label}: its stored answers have no latents. To get them, give another --output-dir.")

    def _start(self, stack: ExitStack) -> Worker | Cluster:
        console.print(f"Loading {self.engine.model}")
        if self.settings.in_process:
            return Worker(self.engine, self.shortest(), latents=self._latents)
        engine = replace(self.engine, model=self.shared["model"])  # on Ray, a worker's working directory is not ours
        if engine.drafter and (folder := Path(engine.drafter).expanduser()).is_dir():
            engine = replace(engine, drafter=str(folder.resolve()))
        return stack.enter_context(started(engine, self.settings, self.shortest(), self._latents))

    def _answer(self, job: MethodRun, indices: list[int], worker: Worker | Cluster) -> int:
        """Returns the number of questions that failed."""
        total = len(self.problems)
        if indices:
            self._note_attempt(job, total - len(indices), worker)
        failed_before = job.folder.failures()
        job.folder.errors.unlink(missing_ok=True)
        worker.begin(job.method, self.settings.concurrency, job.folder.memory)
        with self._profiled(job, worker), progress(job.label, total, total - len(indices)) as advance:
            recorder = Recorder(job.folder, self.problems, advance)
            for wave in waves(job.method, worker, total, indices, lambda: recorder.failed - failed_before):
                with closing(worker.solve([(index, self.question(index, job.prompt)) for index in wave])) as outcomes:
                    recorder.record(outcomes)
        return len(recorder.failed)

    def _note_attempt(self, job: MethodRun, done: int, worker: Worker | Cluster) -> None:
        stored, earlier = job.folder.results() if done else {}, []
        if done:
            attempts = [*stored["earlier_attempts"], {name: stored[name] for name in ATTEMPT}]
            earlier = [attempt for attempt in attempts if attempt["resumed_at"] < done]  # those that answered some
        attempt: dict[str, Any] = {"execution": self.execution, **worker.describe(), "versions": provenance.versions()}
        attempt["save_latents"] = self.settings.save_latents and (stored.get("save_latents", False) or not done)
        job.folder.write_results(stored | job.results | attempt | {"resumed_at": done, "earlier_attempts": earlier})

    @contextmanager
    def _profiled(self, job: MethodRun, worker: Worker | Cluster) -> Iterator[None]:
        if not (self.settings.profile and isinstance(worker, Worker)):
            yield
            return
        path = job.folder.path / "timeline.json"
        with ExitStack() as profile:
            profile.enter_context(worker.engine.profile(path))
            yield
            with naming(path):
                profile.close()  # which writes the file
        phases = ", ".join(f"{name} {seconds:.3f} s" for name, seconds in worker.engine.phase_seconds().items())
        console.print(f"{job.label}: the engine's time by phase: {phases}. Open {path} in Perfetto.")
