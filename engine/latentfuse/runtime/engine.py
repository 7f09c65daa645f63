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
    """Runs one model on one device, and batches every call that is made on it.

    A prompt can be raw text, token ids, `[n, hidden]` vectors or a `Context`. Calls block until they are done, and
    several threads may share an engine.

    Attributes:
        chat: The model's tokenizer and chat template, as a `Chat`.
        device: The device that the model runs on.
        dtype: The type of the KV cache, and of the weights unless they are quantised.
        startup: The seconds spent on `load`, and after `warm_up` on `compile` and `capture`.
    """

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
        """Load a model, and set aside a pool of memory for its KV cache.

        Args:
            model: The hub id or folder of a checkpoint or a LoRA adapter, or a loaded transformers model. A loaded
                model shares its weights with the engine, unless you ask for another dtype, device or format.
            dtype: `"bfloat16"`, `"float16"` or `"float32"`. The default is the model's own.
            device: `"cpu"`, `"cuda"` or `"cuda:N"`. The default is a loaded model's own, or else a GPU if there is one.
            tokenizer: A tokenizer, hub id or folder to use in place of the checkpoint's. With no tokenizer at all, the
                engine works with ids and vectors only.
            quantize: `"int8"` quantises the weights as they are read.
            kv_tokens: The number of positions that the pool holds. The default comes from free memory. On a CPU it is
                half of that memory, which is committed only as it is used.
            speculate: Whether to decode with drafts, which changes speed and not results.
            drafter: The hub id or folder of a small model with the same tokenizer, or of a DFlash head.
            batch_invariant: Whether results must be the same to the bit in any batch, as they always are on a CPU.
                Without it, a GPU still gives the same result for the same call.
            enforce_eager: Launch each kernel by itself, instead of replaying captured graphs.
            gpu_memory_utilization: The share of a GPU's memory that may be in use once the pool is made.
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
        """The number of positions that the KV pool holds."""
        return self.scheduler.allocator.size

    @property
    def kv_tokens_used(self) -> int:
        """The number of those positions that are in use."""
        with self._turns.turn():
            return self.kv_tokens - self.scheduler.allocator.free

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Return the `[n, hidden]` embeddings of token ids, as transformers' `inputs_embeds` would hold them."""
        return self._model().embed(ids)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head to `[..., hidden]` final hidden states, giving `[..., vocabulary]` logits in fp32."""
        with self._turns.turn():
            return self._model().logits(hidden_states)

    def logit_lens(self, vectors: Tensor, k: int = 5, norm: bool = True) -> lens.Tokens:
        """Return (token, probability) pairs for the k likeliest tokens of each vector, by the last norm and LM head.

        Final hidden states have passed that norm already, so they take `norm=False`.
        """
        with self._turns.turn():
            return lens.logit_lens(self.checkpoint, vectors, k, norm)

    def nearest_tokens(self, vectors: Tensor, k: int = 5) -> lens.Tokens:
        """Return the k tokens whose embeddings are nearest to each vector, as (token, cosine) pairs."""
        with self._turns.turn():
            return lens.nearest_tokens(self.checkpoint, vectors, k)

    def prefill(
        self, prompt: Prompt, after: Context | None = None, hidden_states: bool = False, taps: Taps = ()
    ) -> Context:
        """Compute a prompt once, and return it as a `Context` that later calls can continue.

        Args:
            prompt: Raw text, token ids or `[n, hidden]` vectors. Text gets no chat template.
            after: A context that the prompt continues. It stays as it was.
            hidden_states: Whether to keep the new positions' final hidden states in the result.
            taps: Taps that read or edit the new positions.
        """
        parts = [prompt] if after is None else [after, prompt]
        return self.run(lambda model: model.prefill(*parts, hidden_states=hidden_states, taps=taps))

    def score(self, context: Prompt, candidates: Tensor, top_k: int = 10, **wanted: Any) -> Scores:
        """Run G candidate continuations of one context in one pass.

        The candidates are `[G, n, hidden]` vectors or `[G, n]` token ids. The keywords `logits`, `hidden_states` and
        `taps` are those of `Model.score`.
        """
        return self.run(lambda model: model.score(context, candidates, top_k, **wanted))

    def gradient(
        self, context: Prompt, candidates: Tensor, objective: Objective | None = None, top_k: int = 10, **wanted: Any
    ) -> tuple[Tensor, Any]:
        """Return each candidate's value under `objective`, and the exact gradient of their sum.

        The arguments, including the keywords `taps` and `of`, are those of `Model.gradient`.
        """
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
        """Continue one prompt or several, and return a list with an `Output` for each.

        Decoding is greedy unless you give a temperature. The checkpoint's sampling defaults and repetition penalty are
        not used.

        Args:
            prompts: The prompts, which need no padding. Text gets no chat template.
            max_new_tokens: The most tokens that an output may have.
            seed: A prompt's draws depend on this, on its tokens, and on how many equal prompts come before it.
            return_exceptions: Whether a prompt that fails gets its exception in the list, instead of raising it.
            **decoding: Options of `Model.generate`, such as `temperature`, `stop`, `logprobs` and `taps`.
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
        """Answer questions with a method, and return a list with a `Solution` for each.

        Args:
            questions: Each is a string, a `Question`, a `Problem`, or a conversation: a list of messages with a `role`
                and a `content`, of which the last is the user's.
            method: An instance of a method, such as `LTPO()`.
            concurrency: How many questions run at once. The default is 32 on a CPU and 256 on a GPU.
            return_exceptions: Whether a question that fails gets its exception in the list, instead of raising it.
            **settings: Fields of `Question` to set on every question, such as `max_new_tokens`, `seed` and `system`.
        """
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
        """Like `solve`, but yield each question's index and its solution or exception as soon as it finishes.

        Args:
            questions: As in `solve`. Pass `Question`s to set the token cap or the decoding.
            method: As in `solve`.
            concurrency: As in `solve`.
            on_text: Is called with a question's index and each new piece of its answer. It cannot call the engine.
            keep_drafts: Whether earlier calls' answers may serve as drafts. By default they are forgotten, so that a
                run's latency does not depend on what ran before it.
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
        """Run an async function on the `Model` that a method would get, and return its result."""
        [(_, outcome)] = self._drive([("call", job)], 1)
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def forget_drafts(self) -> None:
        """Forget the earlier answers that drafts come from. `solve` starts by doing so, and `generate` does not."""
        with self._turns.turn():
            if speculator := self.scheduler.speculator:
                speculator.forget()

    def warm_up(self) -> None:
        """Compile kernels and capture graphs now, so that timed work need not. The times go into `startup`."""
        with self._turns.turn(), nvtx.annotate("warm-up", domain=DOMAIN):
            self.startup.update(warm_up(self.scheduler))

    @contextmanager
    def pool_released(self) -> Iterator[None]:
        """Within this `with` block, lend a GPU's KV memory to other work, such as training. Contexts stay valid."""
        with self._turns.turn():
            if self.device.type == "cuda":
                self.scheduler.drop_kv()
                self.scheduler.runner.release_pool()
            yield

    def profile(self, path: str | os.PathLike[str]) -> AbstractContextManager[None]:
        """Write a timeline of the calls in this `with` block to `path`. The file opens in Perfetto."""
        return self._timeline.record(Path(path), self.device, self._turns.turn)

    def phase_seconds(self) -> dict[str, float]:
        """Return the last profile's seconds by phase, such as `score` and `generate`."""
        return dict(self._timeline.phase_seconds)

    def describe(self) -> dict[str, Any]:
        """Return the model's name, its dtype and format, the device, the hardware and the kernels in use."""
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
