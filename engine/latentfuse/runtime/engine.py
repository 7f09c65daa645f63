"""The blocking interface: one model, one KV pool, and every call batched on them."""

from __future__ import annotations

import logging
import os
import threading
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import replace
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, Protocol, TypeVar
from weakref import WeakValueDictionary

import numpy as np
import nvtx
import torch
from torch import Tensor

from latentfuse.model.checkpoint import load_checkpoint
from latentfuse.question import Output, Question, Solution, random_key
from latentfuse.runtime.cache import Cache
from latentfuse.runtime.context import Context
from latentfuse.runtime.drafts import RUN_ENTRIES, Index, Notes
from latentfuse.runtime.driver import Driver
from latentfuse.runtime.gradient import Objective
from latentfuse.runtime.memory import default_kv_tokens
from latentfuse.runtime.model import Model
from latentfuse.runtime.prompts import Prompt, require_int
from latentfuse.runtime.requests import Scores
from latentfuse.runtime.runner import Runner
from latentfuse.runtime.scheduler import MAX_OUTPUTS, Scheduler
from latentfuse.runtime.speculation import Speculator
from latentfuse.runtime.timeline import DOMAIN, Clock, Timeline
from latentfuse.runtime.warm_up import warm_up

Result = TypeVar("Result")
logger = logging.getLogger("latentfuse")


class Method(Protocol):
    async def solve(self, question: Question, model: Model) -> Solution: ...


class Learner(Protocol):
    """A method that learns as it goes, and so hands `stream` its questions in waves."""

    def in_waves(self, engine: Engine, questions: Sequence[Question], stream: Any) -> Iterator[tuple[int, Any]]: ...


class Engine:
    @torch.inference_mode(False)  # or its buffers could only ever be written in inference mode
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str = "auto",
        *,
        tokenizer: Any = None,
        kv_tokens: int | None = None,
        speculate: bool = True,
        batch_invariant: bool = False,
        enforce_eager: bool = False,
        gpu_memory_utilization: float = 0.9,
    ) -> None:
        """`model` is a hub id, a folder or a loaded transformers model, whose weights are then shared, not copied."""
        if kv_tokens is not None:
            require_int("kv_tokens", kv_tokens, 1, 2**31 - 1)
        if not 0 < gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
        began = time.perf_counter()
        self.checkpoint = checkpoint = load_checkpoint(model, tokenizer, dtype, device, batch_invariant)
        self.device, self.dtype, self.chat = checkpoint.device, checkpoint.dtype, checkpoint.chat
        self.kv_tokens = kv_tokens or default_kv_tokens(checkpoint, gpu_memory_utilization)
        self.startup = {"load": time.perf_counter() - began, "compile": 0.0, "capture": 0.0}

        runner = Runner(checkpoint.decoder, checkpoint.ops, self.kv_tokens, enforce_eager)
        speculator = (
            Speculator(lambda rows: checkpoint.ops.bucket(rows, rows)[0], self.chat.digits) if speculate else None
        )
        self._timeline = Timeline()
        self.scheduler = Scheduler(runner, Cache(self.kv_tokens), speculator, self._timeline)
        self._lock = threading.RLock()
        self.forget_drafts()

    @property
    def kv_tokens_used(self) -> int:
        with self._lock:
            return self.kv_tokens - self.scheduler.cache.free

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """[n, hidden], as transformers' `inputs_embeds`."""
        return self._model().embed(ids)

    def prefill(self, prompt: Prompt, after: Context | None = None, hidden_states: bool = False) -> Context:
        """Compute a prompt, or a continuation of `after`, which stays as it was. Its KV lives as long as the result."""
        parts = [prompt] if after is None else [after, prompt]
        return self.run(lambda model: model.prefill(*parts, hidden_states=hidden_states))

    def score(self, context: Prompt, candidates: Tensor, top_k: int = 10, **wanted: bool) -> Scores:
        """Run [G, n, hidden] candidates after one context, in one pass. See `Model.score`."""
        return self.run(lambda model: model.score(context, candidates, top_k, **wanted))

    def gradient(
        self, context: Prompt, candidates: Tensor, objective: Objective | None = None, top_k: int = 10
    ) -> tuple[Tensor, Tensor]:
        """The candidates' values and exact gradients, over the cached context. See `Model.gradient`."""
        return self.run(lambda model: model.gradient(context, candidates, objective, top_k))

    def generate(
        self,
        prompts: Sequence[Prompt],
        max_new_tokens: int = 256,
        *,
        seed: int = 0,
        return_exceptions: bool = False,
        **decoding: Any,
    ) -> list[Output]:
        """Continue each prompt. `decoding` is `Model.generate`'s: temperature, top_p, top_k, stop_ids and more.

        A prompt's draws depend on the seed, its tokens, and how many equal prompts come before it in the list.
        """
        if isinstance(prompts, str | Context) or (isinstance(prompts, Tensor) and prompts.ndim == 1):
            prompts = [prompts]
        seen: Counter[int] = Counter()
        notes: WeakValueDictionary[int, Notes] = WeakValueDictionary()  # equal prompts draft from each other

        async def continuation(prompt: Prompt, model: Model) -> Output:
            context = model.context(prompt)
            identity = random_key(len(context), context.token_ids())
            seen[identity] += 1
            model.notes = notes.setdefault(identity, model.notes)
            key = random_key(seed, identity, seen[identity])
            return await model.generate(context, **{"max_new_tokens": max_new_tokens, "key": key, **decoding})

        jobs = ((f"prompt {i}", partial(continuation, prompt)) for i, prompt in enumerate(prompts))
        return _collect(self._drive(jobs, MAX_OUTPUTS), "prompt", return_exceptions)

    def solve(
        self,
        questions: Iterable[str | Question | Any],
        method: Method | Learner,
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> list[Solution]:
        """Answer each question. `settings` are `Question`'s: max_new_tokens, seed, instruction, system, thinking."""
        questions = [questions] if isinstance(questions, str | Question) else questions
        asked = [replace(_question(question), **settings) for question in questions]
        return _collect(self.stream(asked, method, concurrency), "question", return_exceptions)

    def stream(
        self,
        questions: Iterable[Question],
        method: Method | Learner,
        concurrency: int | None = None,
        on_text: Callable[[int, str], None] | None = None,
        keep_drafts: bool = False,
    ) -> Iterator[tuple[int, Solution | Exception]]:
        """Yield each question's index and its solution or error, as it finishes.

        It starts with no drafts, so that its latency owes nothing to earlier answers, unless `keep_drafts` says
        that it goes on with the same run.
        """
        if isinstance(method, type) or not (hasattr(method, "solve") or hasattr(method, "in_waves")):
            raise TypeError(f"method must be an instance with an async solve(question, model), like LTPO(): {method!r}")
        if concurrency is None:
            concurrency = 256 if self.device.type == "cuda" else 32
        require_int("concurrency", concurrency, 1)
        if not keep_drafts:
            self.forget_drafts()
        if hasattr(method, "in_waves"):
            asked = list(questions)

            def wave(part: range, snapshot: Method) -> Iterator[tuple[int, Solution | Exception]]:
                show = (lambda index, text: on_text(part[index], text)) if on_text else None
                for index, outcome in self.stream(asked[part.start : part.stop], snapshot, concurrency, show, True):
                    yield part[index], outcome

            return method.in_waves(self, asked, wave)

        owner = self._model()

        @lru_cache(maxsize=8)
        def preamble(system: str | None, thinking: bool) -> Context:
            return owner.context(self.chat.preamble(system, thinking))

        async def answer(index: int, question: Question, model: Model) -> Solution:
            model.preamble = preamble(question.system, question.thinking)
            model.on_text = partial(on_text, index) if on_text else None
            solution = await method.solve(question, model)
            if not isinstance(solution, Solution):
                raise TypeError(f"{type(method).__name__}.solve must return a Solution, not {type(solution).__name__}")
            model.show(solution.text, complete=True)
            trace = _plain(solution.trace)
            model.clock.switch(None)
            phases, tokens = model.clock.seconds, model.account.generated_tokens
            return replace(solution, trace=trace, seconds=sum(phases.values()), generated_tokens=tokens, phases=phases)

        def outcomes(concurrency: int) -> Iterator[tuple[int, Solution | Exception]]:
            jobs = ((f"question {q.id or i}", partial(answer, i, q)) for i, q in enumerate(questions))
            try:
                yield from self._drive(jobs, concurrency, check_values=False)
            finally:
                with self._lock:
                    owner.free_contexts()

        return outcomes(concurrency)

    def run(self, job: Callable[[Model], Awaitable[Result]]) -> Result:
        """Run one coroutine on the engine, with the `model` that a method gets."""
        [(_, outcome)] = self._drive([("call", job)], 1)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget_drafts(self) -> None:
        """Empty the index of earlier answers that drafts are taken from."""
        self._drafts = Index(RUN_ENTRIES)
        if self.scheduler.speculator:
            self.scheduler.speculator.restart()

    def warm_up(self) -> None:
        """Compile and capture now what would otherwise be on first use, and note the times in `startup`."""
        with self._exclusive(), nvtx.annotate("warm-up", domain=DOMAIN):
            self.startup.update(warm_up(self.scheduler))

    @contextmanager
    def pool_released(self) -> Iterator[None]:
        """Lend a GPU's KV memory to other work, such as training. Contexts stay valid; no request can run meanwhile."""
        with self._exclusive():
            if self.device.type != "cuda":
                yield
                return
            self.scheduler.drop_kv()
            with self.scheduler.runner.without_pool():
                yield

    def profile(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Write a timeline of the enclosed calls, which opens in Perfetto."""
        return self._timeline.record(Path(path), self.device)

    def phase_seconds(self) -> dict[str, float]:
        """The last profile's time by phase."""
        return dict(self._timeline.phase_seconds)

    def describe(self) -> dict[str, Any]:
        return self.checkpoint.describe()

    def _model(self, label: str = "", check_values: bool = True) -> Model:
        return Model(self.checkpoint, self.scheduler, Notes(self._drafts), Clock(self._timeline, label), check_values)

    def _drive(
        self, jobs: Iterable[tuple[str, Callable[[Model], Awaitable[Any]]]], concurrency: int, check_values: bool = True
    ) -> Iterator[tuple[int, Any]]:
        async def tidily(job: Callable[[Model], Awaitable[Any]], model: Model) -> Any:
            try:
                return await job(model)
            except BaseException:  # a traceback would keep its contexts, and so their KV, alive
                model.free_contexts()
                raise

        models = ((job, self._model(label, check_values)) for label, job in jobs)
        running = nvtx.start_range("run", domain=DOMAIN)
        try:
            started = ((tidily(job, model), model.clock) for job, model in models)
            yield from Driver(self.scheduler, self._exclusive).run(started, concurrency)
        finally:
            nvtx.end_range(running)

    @contextmanager
    def _exclusive(self) -> Iterator[None]:
        with self._lock, torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext():
            yield


def _question(question: Any) -> Question:
    if isinstance(question, Question):
        return question
    text = question if isinstance(question, str) else getattr(question, "text", None)
    if not isinstance(text, str):
        raise TypeError(f"a question is a string, or has .text, not {type(question).__name__}")
    return Question(text, tuple(getattr(question, "choices", None) or ()), str(getattr(question, "id", "")))


def _collect(outcomes: Iterator[tuple[int, Any]], noun: str, return_exceptions: bool) -> list[Any]:
    """All results in order. One failure is reported at once, but raised only when its neighbours are done."""
    results: dict[int, Any] = {}
    failed: list[int] = []
    for index, outcome in outcomes:
        results[index] = outcome
        if isinstance(outcome, Exception) and not return_exceptions:
            if not failed:
                logger.warning("%s %d failed: %s", noun, index, outcome)
            failed.append(index)
    ordered = [results[index] for index in range(len(results))]
    if failed:
        error = ordered[min(failed)]
        error.results = ordered
        error.add_note(f"This is {noun} {min(failed)} of {len(ordered)}. The error's `results` lists every outcome.")
        raise error
    return ordered


def _plain(value: Any) -> Any:
    """A trace as JSON values."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
