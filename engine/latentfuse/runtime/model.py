"""The model as a method sees it: the engine's operations for one question, as awaitables."""

from __future__ import annotations

import math
import reprlib
from collections.abc import Awaitable, Callable, Iterable, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field, replace
from operator import index
from typing import Any, TypeVar
from weakref import WeakSet

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.detokenizer import Detokenizer
from latentfuse.question import Output, Question, random_key
from latentfuse.runtime.answering import Reply
from latentfuse.runtime.batch import Sampling
from latentfuse.runtime.context import Context
from latentfuse.runtime.drafts import Notes
from latentfuse.runtime.driver import Place, Wait
from latentfuse.runtime.generation import Decoding, Feedback, Generate
from latentfuse.runtime.gradient import DifferentiableScore, Gradient, Objective, backward_bytes
from latentfuse.runtime.memory import require_memory
from latentfuse.runtime.prompts import Prompt, PromptReader, require_int, require_switches
from latentfuse.runtime.requests import Prefill, Request, Score, Scores
from latentfuse.runtime.scheduler import Scheduler
from latentfuse.runtime.timeline import Clock

Result = TypeVar("Result")


@dataclass
class Account:
    """What one question has used."""

    generated_tokens: int = 0
    contexts: WeakSet[Context] = field(default_factory=WeakSet)
    streamed: int = 0  # characters of the answer that have been shown


class Model:
    """A prompt is raw text, token ids, [n, hidden] vectors or a Context. Several parts are read in order."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        scheduler: Scheduler,
        notes: Notes,
        clock: Clock,
        check_values: bool,
    ) -> None:
        self.checkpoint, self.chat, self.ops = checkpoint, checkpoint.chat, checkpoint.ops
        self.device, self.stop_ids = checkpoint.device, checkpoint.stop_ids
        self.account = Account()
        self.notes, self.clock = notes, clock
        self.on_text: Callable[[str], None] | None = None
        self.preamble: Context | None = None  # the start of every question's prompt, computed once for the run
        self._scheduler = scheduler
        self._reader = PromptReader(checkpoint, scheduler.cache, check_values)
        self._phase: str | None = None
        self._reply: Reply | None = None

    @property
    def room(self) -> int:
        """The most positions that a prompt and its answer can have together."""
        return min(self.checkpoint.decoder.spec.context_length, self._scheduler.cache.size)

    def answer_to(self, question: Question) -> None:
        """From now on, generations are replies to this question in the chat template."""
        self._reply = Reply(self.checkpoint, question)
        self.stop_ids = self._reply.stop_ids

    def opened_thought(self, prompt: Context) -> str:
        """What a reply's text starts with: the marker of a thought that the template left open in `prompt`, or ""."""
        return self._reply.opening(prompt) if self._reply else ""

    def named(self, phase: str) -> Model:
        """The same model, with its requests' time counted under `phase`."""
        view = copy(self)
        view._phase = phase
        return view

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """[n, hidden] in the model's dtype, as transformers' `inputs_embeds`."""
        return self._reader.embed(ids)

    def context(self, *parts: Prompt) -> Context:
        """A context that is computed when first used, in the same step as the request that uses it."""
        shared, first = self.preamble, parts[0] if parts else None
        if shared and isinstance(first, list) and first[: len(shared)] == shared.inputs:
            parts = (shared, first[len(shared) :], *parts[1:])
        return self._own(self._reader.context(parts), _known(parts))

    async def prefill(self, *parts: Prompt, hidden_states: bool = False) -> Context:
        """Compute a context now. Its `hidden_states` cover the positions after a leading Context."""
        require_switches(hidden_states=hidden_states)
        known = _known(parts)
        # Hidden states come only from rows that this request computes, so none can be the preamble's.
        context = _nonempty(self._own(self._reader.context(parts), known) if hidden_states else self.context(*parts))
        self._reader.require_room(len(context))
        if hidden_states and len(context) == known:
            raise ValueError("hidden_states=True needs new tokens or vectors after the context")
        states = await self._submit(
            Prefill(context, lambda _, states: states, known if hidden_states else len(context))
        )
        if hidden_states:
            context.hidden_states = torch.cat(states).float()
        return context

    async def score(
        self, context: Prompt, candidates: Tensor, top_k: int = 10, *, logits: bool = False, hidden_states: bool = False
    ) -> Scores:
        """Run [G, n, hidden] candidates after the context. It resumes once they are enqueued on the device.

        If the candidates require a gradient, autograd can differentiate every field of the scores.
        """
        require_switches(logits=logits, hidden_states=hidden_states)
        candidates = self._reader.candidates(candidates)
        differentiable = candidates.requires_grad and torch.is_grad_enabled()
        context, rows, top_k = self._scoring(context, candidates, top_k, logits, differentiable)
        if differentiable:
            tracked = candidates.to(rows, copy=True)
            return await self._submit(DifferentiableScore(context, tracked, top_k, self._scheduler.runner))
        return await self._submit(Score(context, rows, top_k, logits, hidden_states))

    async def gradient(
        self, context: Prompt, candidates: Tensor, objective: Objective | None = None, top_k: int = 10
    ) -> tuple[Tensor, Tensor]:
        """The candidates' [G] `objective(scores)`, by default their confidence, and its [G, n, hidden] gradient."""
        context, rows, top_k = self._scoring(context, self._reader.candidates(candidates), top_k, True, True)
        objective = objective or (lambda scores: scores.confidence)
        return await self._submit(Gradient(context, rows, top_k, self._scheduler.runner, objective))

    async def last(self, *parts: Prompt) -> tuple[Tensor, Tensor]:
        """The logits [vocabulary] and final hidden state [hidden] at a prompt's last position."""
        context = _nonempty(self.context(*parts))
        row = context.last_input()
        vector = row if isinstance(row, Tensor) else self.embed(row)
        scores = await self.score(context.cut(len(context) - 1), vector[None], 1, logits=True, hidden_states=True)
        assert scores.logits is not None and scores.hidden_states is not None
        return scores.logits[0, 0], scores.hidden_states[0, 0]

    async def generate(
        self,
        *parts: Prompt,
        max_new_tokens: int,
        temperature: float = 0.0,
        top_p: float = 1.0,
        top_k: int = 0,
        key: int | None = None,
        stop_ids: Iterable[int] | int | None = None,
        hidden_states: int = 0,
        keep_context: bool = False,
        feedback: Feedback | None = None,
        process: Callable[[list[int], Tensor], None] | None = None,
        final: bool = False,
    ) -> Output:
        """Continue a prompt: greedily, or with draws that depend on `key` and the token's position alone.

        With no `key`, each call draws afresh, from the question's seed. `stop_ids` replaces the checkpoint's.
        `process(tokens so far, logits)` is called once for each new token, and may edit its logits in place.
        `final` marks the generation that is the method's answer, so that it is streamed.
        """
        max_new_tokens = require_int("max_new_tokens", max_new_tokens, 1)
        hidden_states = max_new_tokens if hidden_states is True else require_int("hidden_states", hidden_states, 0)
        if not isinstance(feedback, Feedback | None):
            raise TypeError(f"feedback must be a Feedback(kind, steps), not {feedback!r}")
        if key is None:
            key = (
                (self._reply.question.key if self._reply else random_key)("call", *await Place()) if temperature else 0
            )
        sampling, stops = self._sampling(temperature, top_p, top_k, key), self._stops(stop_ids)
        prompt = _nonempty(self.context(*parts))

        reply = self._reply if self._reply and self._reply.runs_on and stop_ids is None else None
        opening = self.opened_thought(prompt)
        on_tokens = self._streamer(opening, reply is not None) if final and self.on_text else None
        hooks = process, on_tokens, reply.has_ended if reply else None
        decoding = Decoding(max_new_tokens, stops, sampling, hidden_states, keep_context, feedback, *hooks)
        self._reader.require_room(len(prompt), max_new_tokens + decoding.silent_steps, "max_new_tokens")
        output = await self._submit(Generate(prompt, decoding, self.checkpoint, self.notes))
        self.account.generated_tokens += len(output.token_ids)
        output = reply.ended(output) if reply else output
        if keep_context:
            self._own(output.context, len(prompt) - 1)
        if final:
            self.show(opening + output.text)
        return replace(output, text=opening + output.text) if opening else output

    async def gather(self, awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
        """Run them side by side, in the same steps. The first exception cancels the rest."""
        return await Wait(list(awaitables))

    async def wait(self, future: Future[Result]) -> Result:
        """The result of work on another thread or process, while the engine serves other questions."""
        return await Wait(future)

    def show(self, text: str, start: int = 0) -> None:
        """Stream what has not been shown of `text`, which is the answer from its character `start` on."""
        if self.on_text and (new := text[self.account.streamed - start :]):
            self.account.streamed += len(new)
            self.on_text(new)

    def free_contexts(self) -> None:
        """Drop the KV of the contexts that it made. They stay valid."""
        for context in self.account.contexts:
            context.cache.evict(context.residence)

    def _streamer(self, opening: str, runs_on: bool) -> Callable[[list[int]], None]:
        detokenizer, length = Detokenizer(self.chat.decode, runs_on), len(opening)
        self.show(opening)

        def stream(ids: list[int]) -> None:
            nonlocal length
            self.show(text := detokenizer.new_text(ids), length)
            length += len(text)

        return stream

    def _own(self, context: Context, known: int) -> Context:
        """Note its links from position `known` on as this question's."""
        node: Context | None = context
        while node is not None and node.start >= known:
            self.account.contexts.add(node)
            node = node.parent
        return context

    def _scoring(
        self, prompt: Prompt, candidates: Tensor, top_k: int, logits: bool, differentiable: bool
    ) -> tuple[Context, Tensor, int]:
        """The context, a private copy of the candidates and `top_k`, if the request can fit."""
        decoder, (count, rows, hidden) = self.checkpoint.decoder, candidates.shape
        context, top_k = self.context(prompt), require_int("top_k", top_k, 1, decoder.spec.vocabulary)
        self._reader.require_room(len(context), rows, "a candidate's rows")
        size = 8 * count * rows * (hidden + 2 * top_k + logits * decoder.spec.vocabulary)  # in parts, and then joined
        size += backward_bytes(decoder, count, rows, len(context)) if differentiable else 0
        what = "gradients" if differentiable else "logits" if logits else f"top_k={top_k:,} scores"
        require_memory(f"{what} for {count:,} candidates of {rows:,} rows", size, self.device, "pass fewer at once")
        return context, self._reader.private(candidates, "candidates"), top_k

    def _sampling(self, temperature: float, top_p: float, top_k: int, key: int) -> Sampling:
        if temperature is None or not 0 <= temperature < math.inf:
            raise ValueError(f"temperature must be 0 (greedy) or a positive number, not {temperature}")
        if top_p is None or not 0 < top_p <= 1:
            raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
        top_k = min(require_int("top_k", top_k, 0), self.checkpoint.decoder.spec.vocabulary)
        # Below this, dividing by the temperature overflows; the draw would be the argmax anyway.
        temperature = float(temperature) if temperature > 1e-12 else 0.0
        return Sampling(temperature, float(top_p), top_k, require_int("key", key, 0, 2**63 - 1))

    def _stops(self, stop_ids: Any) -> frozenset[int]:
        if stop_ids is None:
            return self.stop_ids
        try:
            return frozenset(map(index, stop_ids if np.iterable(stop_ids) else [stop_ids]))
        except TypeError:
            raise TypeError(f"stop_ids must be token ids, not {reprlib.repr(stop_ids)}") from None

    def _submit(self, request: Request[Any]) -> Request[Any]:
        request.phase = self._phase or request.phase
        return request


def _known(parts: Sequence[Prompt]) -> int:
    """The length of a leading Context."""
    return len(parts[0]) if parts and isinstance(parts[0], Context) else 0


def _nonempty(context: Context) -> Context:
    if not len(context):
        raise ValueError("the prompt is empty; give it at least one token or vector")
    return context
