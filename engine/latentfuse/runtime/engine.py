"""The blocking interface: one model, one KV pool, and every call batched on them."""

from __future__ import annotations

import os
import time
from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, Protocol, TypeVar, runtime_checkable

import nvtx
import torch
from torch import Tensor

from latentfuse.model.checkpoint import load_checkpoint
from latentfuse.model.drafters import open_drafter
from latentfuse.question import Output, Question, Solution
from latentfuse.runtime import lens
from latentfuse.runtime.execute.gradient import GradientRunner
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.handle import Model
from latentfuse.runtime.inputs import Prompt, as_prompts, require_int
from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.budget import pool_size
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.schedule.gradient import Objective
from latentfuse.runtime.schedule.scheduler import MAX_OUTPUTS, Scheduler
from latentfuse.runtime.schedule.score import Scores
from latentfuse.runtime.speculate.assembly import make_speculator
from latentfuse.runtime.taps import Taps
from latentfuse.runtime.tasks.driver import Driver
from latentfuse.runtime.tasks.jobs import Job, Method, Outcomes, answers, as_questions, collect, continuations
from latentfuse.runtime.tasks.timeline import DOMAIN, Clock, Timeline
from latentfuse.runtime.tasks.turns import Turns
from latentfuse.runtime.warm_up import warm_up

Result = TypeVar("Result")


@runtime_checkable
class WaveMethod(Protocol):
    """A method that learns as it goes, and so hands `stream` its questions in waves."""

    def in_waves(self, engine: Engine, questions: Sequence[Question], stream: Any) -> Outcomes: ...


class Engine:
    @torch.inference_mode(False)  # or its buffers could only ever be written in inference mode
    def __init__(
        self,
        model: Any,
        dtype: torch.dtype | str = "auto",
        device: torch.device | str = "auto",
        *,
        tokenizer: Any = None,
        quantize: str | None = None,
        kv_tokens: int | None = None,
        speculate: bool = True,
        drafter: str | os.PathLike[str] | None = None,
        batch_invariant: bool = False,
        enforce_eager: bool = False,
        gpu_memory_utilization: float = 0.9,
    ) -> None:
        """`model` is a hub id or a folder, of a model or a LoRA adapter, or a loaded model, whose weights are shared.

        With `quantize="int8"`, the engine makes an int8 copy of the weights as it reads them.
        `drafter` is the hub id or folder of a small model with the same tokenizer, or of a DFlash head.
        """
        if kv_tokens is not None:
            kv_tokens = require_int("kv_tokens", kv_tokens, 1, 2**31 - 1)
        if not 0 < gpu_memory_utilization <= 1:
            raise ValueError(f"gpu_memory_utilization must be above 0 and at most 1, not {gpu_memory_utilization}")
        if drafter is not None and not speculate:
            raise ValueError("a drafter needs speculation, which is switched off; leave out one of the two")
        began = time.perf_counter()
        files = None if drafter is None else open_drafter(drafter)
        fit = {"require_fit": files.require_fit} if files else {}
        self.checkpoint = checkpoint = load_checkpoint(
            model, tokenizer, dtype, device, batch_invariant, quantize, **fit
        )
        second = files.load(checkpoint, batch_invariant) if files else None
        self.device, self.dtype, self.chat = checkpoint.device, checkpoint.dtype, checkpoint.chat
        kv_tokens = pool_size(checkpoint, kv_tokens, gpu_memory_utilization, second.decoder.spec if second else None)
        self.startup = {"load": time.perf_counter() - began, "compile": 0.0, "capture": 0.0}

        runner = Runner(checkpoint.decoder, checkpoint.ops, kv_tokens, enforce_eager)
        speculator = (
            make_speculator(self.chat.digits, second, runner, self.device.type == "cuda") if speculate else None
        )
        self._timeline = Timeline()
        self.scheduler = Scheduler(runner, SlotAllocator(kv_tokens, runner.state_slots), speculator, self._timeline)
        self._turns, self._gradients = Turns(self.scheduler), GradientRunner(runner)

    @property
    def kv_tokens(self) -> int:
        return self.scheduler.allocator.size

    @property
    def kv_tokens_used(self) -> int:
        with self._turns.turn():
            return self.kv_tokens - self.scheduler.allocator.free

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """[n, hidden], as transformers' `inputs_embeds`."""
        return self._model().embed(ids)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """The LM head: [..., hidden] final hidden states to [..., vocabulary] fp32."""
        with self._turns.turn():
            return self._model().logits(hidden_states)

    def logit_lens(self, vectors: Tensor, k: int = 5, norm: bool = True) -> lens.Tokens:
        """Each vector's likeliest tokens and their probabilities, through the last norm and the LM head.

        Final hidden states have passed that norm, and take `norm=False`.
        """
        with self._turns.turn():
            return lens.logit_lens(self.checkpoint, vectors, k, norm)

    def nearest_tokens(self, vectors: Tensor, k: int = 5) -> lens.Tokens:
        """The tokens whose embeddings are nearest to each vector, and their cosines."""
        with self._turns.turn():
            return lens.nearest_tokens(self.checkpoint, vectors, k)

    def prefill(
        self, prompt: Prompt, after: Context | None = None, hidden_states: bool = False, taps: Taps = ()
    ) -> Context:
        """Compute a prompt, or a continuation of `after`, which stays as it was. Its KV lives as long as the result."""
        parts = [prompt] if after is None else [after, prompt]
        return self.run(lambda model: model.prefill(*parts, hidden_states=hidden_states, taps=taps))

    def score(self, context: Prompt, candidates: Tensor, top_k: int = 10, **wanted: Any) -> Scores:
        """Run [G, n, hidden] candidates after one context, in one pass. See `Model.score`."""
        return self.run(lambda model: model.score(context, candidates, top_k, **wanted))

    def gradient(
        self, context: Prompt, candidates: Tensor, objective: Objective | None = None, top_k: int = 10, **wanted: Any
    ) -> tuple[Tensor, Any]:
        """The candidates' values and exact gradients, over the cached context. `Model.gradient` has `taps` and `of`."""
        return self.run(lambda model: model.gradient(context, candidates, objective, top_k, **wanted))

    def generate(
        self,
        prompts: Iterable[Prompt],
        max_new_tokens: int = 256,
        *,
        seed: int = 0,
        return_exceptions: bool = False,
        **decoding: Any,
    ) -> list[Output]:
        """Continue each prompt. `decoding` is `Model.generate`'s: temperature, top_p, top_k, stop_ids and more.

        A prompt's draws depend on the seed, its tokens, and how many equal prompts come before it in the list.
        """
        jobs = continuations(as_prompts(prompts), seed, {"max_new_tokens": max_new_tokens, **decoding})
        return collect(self._drive(jobs, MAX_OUTPUTS), "prompt", return_exceptions)

    def solve(
        self,
        questions: Iterable[str | Question | Any],
        method: Method | WaveMethod,
        *,
        concurrency: int | None = None,
        return_exceptions: bool = False,
        **settings: Any,
    ) -> list[Solution]:
        """Answer each question. `settings` are `Question`'s, such as max_new_tokens, seed, system and temperature."""
        asked = [replace(question, **settings) for question in as_questions(questions)]
        return collect(self.stream(asked, method, concurrency), "question", return_exceptions)

    def stream(
        self,
        questions: Iterable[str | Question | Any],
        method: Method | WaveMethod,
        concurrency: int | None = None,
        on_text: Callable[[int, str], None] | None = None,
        keep_drafts: bool = False,
    ) -> Iterator[tuple[int, Solution | Exception]]:
        """Yield each question's index and its solution or error, as it finishes.

        It starts with no drafts, so that its latency owes nothing to earlier answers, unless `keep_drafts` says
        that it goes on with the same run.
        """
        if isinstance(method, type) or not (hasattr(method, "solve") or isinstance(method, WaveMethod)):
            raise TypeError(f"method must be an instance with an async solve(question, model), like LTPO(): {method!r}")
        usual = 256 if self.device.type == "cuda" else 32
        at_once = require_int("concurrency", usual if concurrency is None else concurrency, 1)
        if not keep_drafts:
            self.forget_drafts()
        if not isinstance(method, WaveMethod):
            return self._answer(as_questions(questions), method, at_once, on_text)
        asked = list(as_questions(questions))

        def wave(part: range, snapshot: Method) -> Outcomes:
            show = (lambda index, text: on_text(part[index], text)) if on_text else None
            for index, outcome in self._answer(asked[part.start : part.stop], snapshot, at_once, show):
                yield part[index], outcome

        return method.in_waves(self, asked, wave)

    def run(self, job: Callable[[Model], Awaitable[Result]]) -> Result:
        """Run one coroutine on the engine, with the `model` that a method gets."""
        [(_, outcome)] = self._drive([("call", job)], 1)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget_drafts(self) -> None:
        """Empty the index of earlier answers that drafts are taken from."""
        with self._turns.turn():
            if speculator := self.scheduler.speculator:
                speculator.forget()

    def warm_up(self) -> None:
        """Compile and capture now what would otherwise be on first use, and note the times in `startup`."""
        with self._turns.turn(), nvtx.annotate("warm-up", domain=DOMAIN):
            self.startup.update(warm_up(self.scheduler))

    @contextmanager
    def pool_released(self) -> Iterator[None]:
        """Lend a GPU's KV memory to other work, such as training, until the next step. Contexts stay valid."""
        with self._turns.turn():
            if self.device.type == "cuda":
                self.scheduler.drop_kv()
                self.scheduler.runner.release_pool()
            yield

    def profile(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Write a timeline of the enclosed calls, which opens in Perfetto."""
        return self._timeline.record(Path(path), self.device, self._turns.turn)

    def phase_seconds(self) -> dict[str, float]:
        """The last profile's time by phase."""
        return dict(self._timeline.phase_seconds)

    def describe(self) -> dict[str, Any]:
        return self.checkpoint.describe()

    def _model(self, label: str = "", check_values: bool = True) -> Model:
        return Model(self.checkpoint, self.scheduler, self._gradients, Clock(self._timeline, label), check_values)

    def _answer(self, questions: Iterable[Question], method: Method, concurrency: int, on_text: Any) -> Outcomes:
        owner = self._model()
        try:
            yield from self._drive(answers(questions, method, owner, on_text), concurrency, check_values=False)
        finally:
            self._turns.between_steps(owner.free_contexts)

    def _drive(self, jobs: Iterable[Job], concurrency: int, check_values: bool = True) -> Outcomes:
        async def tidily(job: Callable[[Model], Awaitable[Any]], model: Model) -> Any:
            try:
                return await job(model)
            except BaseException:  # a traceback would keep its contexts, and so their KV, alive
                model.free_contexts()
                raise

        self.checkpoint.require_unaltered()
        models = ((job, self._model(label, check_values)) for label, job in jobs)
        return Driver(self._turns).run(((tidily(job, model), model.clock) for job, model in models), concurrency)
