"""The model as a method sees it: the engine's operations for one question, as awaitables."""

from __future__ import annotations

from collections.abc import Awaitable, Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from copy import copy
from dataclasses import replace
from typing import Any, TypeVar

import torch
from torch import Tensor

from latentfuse.console import plural
from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import Output, Question, random_key, stop_strings
from latentfuse.runtime.account import Account
from latentfuse.runtime.answering import Reply
from latentfuse.runtime.choosing import Process, as_stop_ids, sampling_for, within_budget
from latentfuse.runtime.endings import StopStrings
from latentfuse.runtime.execute.gradient import GradientRunner, backward_bytes
from latentfuse.runtime.inputs import Prompt, PromptReader, require_int, require_switches
from latentfuse.runtime.kv.budget import require_memory
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.kv.edits import Edit, Reading, Site
from latentfuse.runtime.lens import head_logits, latents_in, token_logprobs
from latentfuse.runtime.rules import Rule
from latentfuse.runtime.schedule.decoding import Decoding
from latentfuse.runtime.schedule.generate import Generate
from latentfuse.runtime.schedule.gradient import DifferentiableScore, Gradient, Objective
from latentfuse.runtime.schedule.prefill import Prefill, Request
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.schedule.score import Candidates, Score, Scores
from latentfuse.runtime.sources import Of, named_sources, tracked_sources
from latentfuse.runtime.speculate.drafter import Topic
from latentfuse.runtime.taps import OwnRows, Taps, as_taps, place_taps
from latentfuse.runtime.tasks.driver import Place, Wait
from latentfuse.runtime.tasks.timeline import Clock
from latentfuse.text.detokenizer import Detokenizer

Result = TypeVar("Result")
_UNASKED = Question("")  # how a generation that answers no question is decoded


class Model:
    """The model as a method sees it. The engine passes one to a method's `solve`, for one question.

    A prompt is given in parts, which are read in order: first a `Context`, if there is one, and then any raw text,
    token ids and `[n, hidden]` vectors.

    Attributes:
        chat: The model's tokenizer and chat template, as a `Chat`.
        device: The device that the model runs on.
        ops: The kernels. `ops.perturb(latents, sigma, key, step, count)` returns `count` copies of `latents` with
            Gaussian noise of deviation `sigma`. Equal keys and steps give equal noise.
        checkpoint: The loaded model. `checkpoint.embedding_rms` is a unit for step sizes that carries across models.
    """

    def __init__(
        self, checkpoint: Checkpoint, scheduler: Scheduler, gradients: GradientRunner, clock: Clock, check_values: bool
    ) -> None:
        self.checkpoint, self.chat, self.ops = checkpoint, checkpoint.chat, checkpoint.ops
        self.device, self.stop_ids = checkpoint.device, checkpoint.stop_ids
        self.account = Account(checkpoint.decoder.weights)
        self.topic, self.clock = Topic(), clock
        self.on_text: Callable[[str], None] | None = None
        self.preamble: Context | None = None  # the start of every question's prompt, computed once for the run
        self._scheduler, self._gradients = scheduler, gradients
        self._reader = PromptReader(checkpoint, scheduler.allocator, check_values)
        self._phase: str | None = None
        self._reply: Reply | None = None

    @property
    def room(self) -> int:
        """The most positions that a prompt and its answer can have together."""
        return min(self.checkpoint.decoder.spec.context_length, self._scheduler.allocator.size)

    def answer_to(self, question: Question) -> None:
        """From now on, generations are replies to this question in the chat template."""
        self._reply = Reply(self.checkpoint, question)
        self.stop_ids = self._reply.stop_ids

    def as_reply(self, prompt: Context, output: Output) -> Output:
        """What `generate` does last, for an answer to `prompt` that a method has put together from several parts."""
        if self._reply is None:
            return output
        output = self._reply.ended(output)
        if strings := self._stop_strings(None):
            output = strings.ended(output, self._reply.last_stop)
        return replace(output, text=self._reply.opening(prompt) + output.text)

    def named(self, phase: str) -> Model:
        """Return a view of this model whose calls are timed under their own phase, such as `"judge"`."""
        view = copy(self)
        view._phase = phase
        return view

    def embed(self, ids: Sequence[int] | Tensor) -> Tensor:
        """Return the `[n, hidden]` embeddings of token ids, in the model's dtype.

        Convert them to fp32 before you optimise them, because small updates vanish in bf16.
        """
        return self._reader.embed(ids)

    def logits(self, hidden_states: Tensor) -> Tensor:
        """Apply the LM head to `[..., hidden]` final hidden states. The fp32 logits are not differentiable."""
        logits = head_logits(self.checkpoint, hidden_states)
        self.account.head(logits.shape[:-1].numel())
        return logits

    def context(self, *parts: Prompt) -> Context:
        """Return a context without computing it. The first call that uses it computes it, and later ones share it."""
        shared, first = self.preamble, parts[0] if parts else None
        if shared and isinstance(first, list) and first[: len(shared)] == shared.inputs:
            parts = (shared, first[len(shared) :], *parts[1:])
        return self._own(self._reader.context(parts), _known(parts))

    async def prefill(self, *parts: Prompt, hidden_states: bool = False, taps: Taps = ()) -> Context:
        """Compute a context now.

        Args:
            *parts: The prompt.
            hidden_states: Whether to keep the final hidden states of the positions after a leading `Context`.
            taps: Taps that read or edit those positions.
        """
        require_switches(hidden_states=hidden_states)
        known, taps = _known(parts), as_taps(taps)
        context = self._prompt(parts, private=hidden_states or bool(taps))
        self._reader.require_room(len(context))
        if hidden_states and len(context) == known:
            raise ValueError("hidden_states=True needs new tokens or vectors after the context")
        edits, sites = self._place(taps, OwnRows(known, len(context) - known))
        _edit_new_links(context, known, edits)
        readings = self._readings(sites, range(known, len(context)) if hidden_states else None)
        self.account.read(context)
        await self._submit(Prefill(context, readings))
        if readings:
            values = [reading.values(len(context)) for reading in readings]
            context.hidden_states, context.readings = values.pop() if hidden_states else None, tuple(values)
        return context

    async def score(
        self,
        context: Prompt,
        candidates: Tensor,
        top_k: int = 10,
        *,
        logits: bool = False,
        hidden_states: bool = False,
        taps: Taps = (),
    ) -> Scores:
        """Run G candidate continuations of one context in one pass.

        If the candidates or a tap's vectors require a gradient, autograd can differentiate the scores.

        Args:
            context: The prompt that every candidate continues.
            candidates: `[G, n, hidden]` vectors, or `[G, n]` token ids.
            top_k: How many of the likeliest next tokens to return at each position.
            logits: Whether to return all the logits too.
            hidden_states: Whether to return the final hidden states too.
            taps: Taps that read or edit the candidates' positions.
        """
        require_switches(logits=logits, hidden_states=hidden_states)
        candidates, taps = self._reader.candidates(candidates), as_taps(taps)
        sources = tracked_sources(candidates, taps) if torch.is_grad_enabled() else []
        context, placed, top_k = self._scoring(context, candidates, taps, top_k, logits, bool(sources))
        if sources:
            request = DifferentiableScore(context, placed, top_k, self._gradients, sources)
            scores, count_backward = await self._submit(request), self._backward_counter(request, placed)
            scores.logits.grad_fn.register_hook(count_backward)
            return scores
        return await self._submit(Score(context, placed, top_k, logits, hidden_states))

    async def gradient(
        self,
        context: Prompt,
        candidates: Tensor,
        objective: Objective | None = None,
        top_k: int = 10,
        *,
        taps: Taps = (),
        of: Of = "candidates",
    ) -> tuple[Tensor, Any]:
        """Return the candidates' `[G]` values under `objective`, and the exact gradient of their sum.

        Args:
            context: The prompt that every candidate continues. It is a constant.
            candidates: `[G, n, hidden]` vectors, or `[G, n]` token ids, whose gradient is taken at their embeddings.
            objective: A differentiable function from `Scores` to `[G]`. Its scores include logits, hidden states and
                readings. The default is `Scores.confidence`.
            top_k: How many of the likeliest next tokens the scores hold at each position.
            taps: Taps that read or edit the candidates' positions.
            of: What to differentiate: `"candidates"`, one of `taps` that adds or replaces, or a list of these, which
                gives a list. A gradient has the shape of the vectors that it is for.
        """
        candidates, taps = self._reader.candidates(candidates), as_taps(taps)
        context, placed, top_k = self._scoring(context, candidates, taps, top_k, True, True)
        sources, objective = named_sources(of, candidates, taps), objective or (lambda scores: scores.confidence)
        request = Gradient(context, placed, top_k, self._gradients, sources, objective=objective)
        values, gradients = await self._submit(request)
        self._backward_counter(request, placed)()
        return values, gradients if isinstance(of, list | tuple) else gradients[0]

    async def last(self, *parts: Prompt) -> tuple[Tensor, Tensor]:
        """Return the `[vocabulary]` logits and the `[hidden]` final hidden state at a prompt's last position."""
        context = _nonempty(self.context(*parts))
        row, edits = context.last_row()
        vector = row if isinstance(row, Tensor) else self.embed(row).float()
        self._reader.require_room(len(context))
        self.account.read(context)
        self.account.head(1)
        request = Score(context.cut(len(context) - 1), Candidates(vector[None], edits), 1, True, True)
        scores = await self._submit(request)
        assert scores.logits is not None and scores.hidden_states is not None
        return scores.logits[0, 0], scores.hidden_states[0, 0]

    async def generate(
        self,
        *parts: Prompt,
        max_new_tokens: int,
        temperature: float | None = None,
        top_p: float | None = None,
        top_k: int | None = None,
        min_p: float | None = None,
        stop: Sequence[str] | str | None = None,
        thinking_budget: float | None = None,
        begun: Sequence[int] | None = None,
        logprobs: bool = False,
        key: int | None = None,
        stop_ids: Iterable[int] | int | None = None,
        hidden_states: int = 0,
        keep_context: bool = False,
        feedback: Rule | None = None,
        process: Process | None = None,
        final: bool = False,
        taps: Taps = (),
    ) -> Output:
        """Continue a prompt.

        The options from `temperature` to `thinking_budget` default to the question's. The filters apply in the order
        `top_k`, `top_p`, `min_p`, as in transformers.

        Args:
            *parts: The prompt.
            max_new_tokens: The most tokens to generate. With 0, only the prompt and any silent feedback steps run.
            temperature: The sampling temperature. At 0, decoding is greedy.
            top_p: Sample only from the likeliest tokens that make up this much probability.
            top_k: Sample only from this many of the likeliest tokens. 0 keeps them all.
            min_p: Leave out tokens whose probability is below this share of the highest.
            stop: One string or several. The text ends before the first that occurs.
            thinking_budget: Close a thought that is still open after this many tokens.
            begun: Tokens at the prompt's end with which the answer starts. They count towards the thinking budget. The
                caller joins them to the output, and passes the whole to `as_reply`.
            logprobs: Whether to return each token's log-probability, before the temperature, filters and `process`.
            key: A key from `Question.key`. A draw depends only on it and on the token's position. With no key, each
                call draws afresh from the question's seed. `Engine.generate` takes `seed` instead.
            stop_ids: The tokens that end the output. The default is all those that the checkpoint's config, generation
                config and tokenizer name.
            hidden_states: Return the final hidden states that predict this many of the first tokens, or all if True.
            keep_context: Whether to return the prompt and the output as a `Context`.
            feedback: A `Feedback`, which feeds vectors back in place of tokens.
            process: Is called once for each new token, with the tokens so far and the logits, which it may edit in
                place. It cannot call the engine.
            final: Marks the generation that is the method's answer, so that it is streamed.
            taps: Taps on the prompt and the output. Position 0 is the first after a leading `Context`, or that
                context's last position if nothing follows it.
        """
        require_switches(logprobs=logprobs)
        cap, asked = require_int("max_new_tokens", max_new_tokens, 0), self._question
        hidden_states = cap if hidden_states is True else require_int("hidden_states", hidden_states, 0)
        if not isinstance(feedback, Rule | None):
            raise TypeError(f"feedback must be a Feedback(kind, steps), not {feedback!r}")
        if key is None:
            sampled = asked.temperature if temperature is None else temperature
            key = (asked.key if self._reply else random_key)("call", *await Place()) if sampled else 0
        vocabulary = self.checkpoint.decoder.spec.vocabulary
        sampling = sampling_for(asked, vocabulary, key, temperature=temperature, top_p=top_p, top_k=top_k, min_p=min_p)
        stops = self.stop_ids if stop_ids is None else as_stop_ids(stop_ids)
        prompt = self._prompt(parts, private=bool(taps := as_taps(taps)))
        reply = self._reply if self._reply and self._reply.runs_on and stop_ids is None else None
        opening, strings = self._reply.opening(prompt) if self._reply else "", self._stop_strings(stop)
        on_tokens = self._streamer(opening, reply is not None, strings) if final and self.on_text else None
        endings = [it.has_ended for it in (reply, strings) if it]
        has_ended = (lambda ids: any(ending(ids) for ending in endings)) if endings else None
        budget = asked.thinking_budget if thinking_budget is None else thinking_budget
        process = within_budget(process, budget, self.chat, opening, begun or ()) if cap else None
        hooks = process, on_tokens, has_ended
        # With a cap of 0 it picks one token, which costs no row, and drops it.
        decoding = Decoding(max(cap, 1), stops, sampling, keep_context or asked.keep_latents, feedback, *hooks)
        self._reader.require_room(len(prompt), cap + decoding.silent_steps, "max_new_tokens")
        last, known = len(prompt) - 1, min(_known(parts), len(prompt) - 1)
        edits, sites = self._place(taps, OwnRows(known, len(prompt) - known, cap + decoding.silent_steps))
        # The request computes the prompt's last row and the new ones, and applies the edits to those itself.
        _edit_new_links(prompt, _known(parts), tuple(edit.before(last) for edit in edits))
        first, states = last + decoding.silent_steps, max(hidden_states, cap * logprobs)
        readings = self._readings(sites, range(first, first + states) if states else None)
        self.account.read(prompt)
        output = await self._submit(Generate(prompt, decoding, self.checkpoint, self.topic, edits, readings))
        if states:
            output = replace(output, hidden_states=output.readings[-1], readings=output.readings[:-1])
        output = self._accounted(output if cap else _without_tokens(output), len(prompt), first + 1, keep_context)
        if logprobs:
            output = replace(output, logprobs=token_logprobs(self.checkpoint, output.hidden_states, output.token_ids))
        if states:
            output = replace(output, hidden_states=output.hidden_states[:hidden_states] if hidden_states else None)
        output = reply.ended(output) if reply and cap else output
        if strings and begun is None:
            output = strings.ended(output, self._reply.last_stop if self._reply else [])
        if sites:  # whose last rows may have been an invented turn's
            spans = (site.within(0, first + len(output.token_ids)) for site in sites)
            output = replace(output, readings=tuple(it[span] for it, span in zip(output.readings, spans, strict=True)))
        if keep_context:
            self._own(output.context, len(prompt) - 1)
        if final:
            self.show(opening + output.text)
        return replace(output, text=opening + output.text) if opening else output

    async def gather(self, awaitables: Iterable[Awaitable[Result]]) -> list[Result]:
        """Run several calls side by side, and return their results in order. The first exception cancels the rest."""
        return await Wait(list(awaitables))

    async def wait(self, future: Future[Result]) -> Result:
        """Wait for work on another thread or process, while the engine serves other questions."""
        return await Wait(future)

    def show(self, text: str, start: int = 0) -> None:
        """Stream what has not been shown of `text`, which is the answer from its character `start` on."""
        if self.on_text and (new := text[self.account.streamed - start :]):
            self.account.streamed += len(new)
            self.on_text(new)

    def free_contexts(self) -> None:
        """Drop the KV of the contexts that it made. They stay valid."""
        for context in self.account.contexts:
            context.evict()

    @property
    def _question(self) -> Question:
        return self._reply.question if self._reply else _UNASKED

    def _stop_strings(self, stop: Sequence[str] | str | None) -> StopStrings | None:
        strings = self._question.stop if stop is None else stop_strings(stop)
        return StopStrings(strings, self.chat) if strings else None

    def _accounted(self, output: Output, prompt: int, start: int, keep_context: bool) -> Output:
        """Count a generation whose first token stands at `start`. Its last token has not been computed."""
        account, before, count = self.account, self.account.compute, len(output.token_ids)
        end = start + max(count - 1, 0)
        account.generated_tokens += count
        account.forward(prompt, end)
        account.head(count)
        if output.context is not None:
            account.settle(computed := output.context.cut(end))
            if self._question.keep_latents:
                account.latents = latents_in(computed, len(self.checkpoint.decoder.spec.layers)) or account.latents
        flops = account.compute.flops - before.flops
        return replace(output, flops=flops, context=output.context if keep_context else None)

    def _backward_counter(self, request: Gradient | DifferentiableScore, candidates: Candidates) -> Callable[..., None]:
        """It holds numbers alone, since an autograd graph keeps it."""
        account, start, lowest, (count, rows, _) = (
            self.account,
            len(request.context),
            request.lowest,
            candidates.rows.shape,
        )
        return lambda *_: account.backward(start, start + rows, count, lowest)

    def _streamer(self, opening: str, runs_on: bool, strings: StopStrings | None) -> Callable[[list[int]], None]:
        detokenizer, length = (
            Detokenizer(self.chat.decode, runs_on, strings.longest - 1 if strings else 0),
            len(opening),
        )
        self.show(opening)

        def stream(ids: list[int]) -> None:
            nonlocal length
            self.show(text := detokenizer.new_text(ids), length)
            length += len(text)

        return stream

    def tap_vectors(self, vectors: Tensor) -> Tensor:
        """The engine's own checked copy."""
        return self._reader.private(vectors, "a tap's vectors")

    def _prompt(self, parts: Sequence[Prompt], private: bool) -> Context:
        """Rows that are read or edited must be `private`, so they cannot be the shared preamble's."""
        return _nonempty(self._own(self._reader.context(parts), _known(parts)) if private else self.context(*parts))

    def _own(self, context: Context, known: int) -> Context:
        """Note its links from position `known` on as this question's."""
        self.account.contexts.update(_new_links(context, known))
        return context

    def _place(self, taps: Taps, rows: OwnRows) -> tuple[tuple[Edit, ...], tuple[Site, ...]]:
        return place_taps(taps, self.checkpoint.decoder.spec, rows, self.tap_vectors)

    def _readings(self, sites: Sequence[Site], hidden_states: range | None) -> list[Reading]:
        """One for each site, and then one for the final hidden states at those positions."""
        spec = self.checkpoint.decoder.spec
        sites = [*sites, Site(len(spec.layers), hidden_states)] if hidden_states else sites
        return [Reading(site, spec.hidden, self.device) for site in sites]

    def _scoring(
        self, prompt: Prompt, candidates: Tensor, taps: Taps, top_k: int, logits: bool, differentiable: bool
    ) -> tuple[Context, Candidates, int]:
        """The context, a private copy of the candidates and their taps, and `top_k`, if the request can fit."""
        decoder, (count, rows, hidden) = self.checkpoint.decoder, candidates.shape
        context, top_k = self.context(prompt), require_int("top_k", top_k, 1, decoder.spec.vocabulary)
        self._reader.require_room(len(context), rows, "a candidate's rows")
        size = 8 * count * rows * (hidden + 2 * top_k + logits * decoder.spec.vocabulary)  # in parts, and then joined
        size += backward_bytes(decoder.spec, count, rows, len(context)) if differentiable else 0
        what = "gradients" if differentiable else "logits" if logits else f"top_k={top_k:,} scores"
        sizes = f"{plural(count, 'candidate')} of {plural(rows, 'row')}"
        require_memory(f"{what} for {sizes}", size, self.device, "pass fewer at once")
        edits, reads = self._place(taps, OwnRows(len(context), rows, candidates=count))
        self.account.read(context)
        self.account.forward(len(context), len(context) + rows, count)
        self.account.head(count * rows)
        return context, Candidates(self._reader.private(candidates, "candidates"), edits, reads), top_k

    async def _submit(self, request: Request[Any]) -> Any:
        request.phase = self._phase or request.phase
        result = await request
        self.account.engine_positions += request.rows_run
        return result


def _without_tokens(output: Output) -> Output:
    context = output.context and output.context.cut(len(output.context) - 1)
    states = None if output.hidden_states is None else output.hidden_states[:0]
    return Output([], "", "length", 0, states, context, output.readings)


def _known(parts: Sequence[Prompt]) -> int:
    """The length of a leading Context."""
    return len(parts[0]) if parts and isinstance(parts[0], Context) else 0


def _new_links(context: Context | None, known: int) -> Iterator[Context]:
    while context is not None and context.start >= known:
        yield context
        context = context.parent


def _edit_new_links(context: Context, known: int, edits: tuple[Edit, ...]) -> None:
    for link in _new_links(context, known) if edits else ():
        link.edits = edits


def _nonempty(context: Context) -> Context:
    if not len(context):
        raise ValueError("the prompt is empty; give it at least one token or vector")
    return context
