"""What `Engine.generate` and `Engine.solve` do for each prompt or question, and how the outcomes are returned."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from functools import lru_cache, partial
from typing import Any, Protocol
from weakref import WeakValueDictionary

import numpy as np
import torch
from torch import Tensor

from latentfuse.console import add_note
from latentfuse.question import Output, Question, Solution, Turn, as_turn, random_key
from latentfuse.runtime.handle import Model
from latentfuse.runtime.inputs import Prompt
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.speculate.drafter import Topic
from latentfuse.runtime.taps import copied_taps

Job = tuple[str, Callable[[Model], Awaitable[Any]]]  # its name in profiles, and its coroutine
Outcomes = Iterator[tuple[int, Any]]  # each job's index and its result or exception, as it finishes
logger = logging.getLogger("latentfuse")


class Method(Protocol):
    async def solve(self, question: Question, model: Model) -> Solution: ...


def continuations(prompts: Iterable[Prompt], seed: int, decoding: dict[str, Any]) -> Iterator[Job]:
    # The first prompt would use an iterator up.
    decoding = {name: list(value) if isinstance(value, Iterator) else value for name, value in decoding.items()}
    copied: dict[str, Any] = {}
    seen: Counter[int] = Counter()
    topics: WeakValueDictionary[int, Topic] = WeakValueDictionary()  # equal prompts draft from each other

    async def continuation(prompt: Prompt, model: Model) -> Output:
        context = model.context(prompt)
        identity = random_key(len(context), context.token_ids())
        # Taps count their positions from the end of a Context, so a prompt with taps is passed on as it was given.
        if not decoding.get("taps"):
            prompt = context
        elif not copied:
            copied["taps"] = copied_taps(decoding["taps"], model.tap_vectors)
        seen[identity] += 1
        model.topic = topics.setdefault(identity, model.topic)
        return await model.generate(prompt, **{"key": random_key(seed, identity, seen[identity]), **decoding, **copied})

    return ((f"prompt {index}", partial(continuation, prompt)) for index, prompt in enumerate(prompts))


def answers(
    questions: Iterable[Question], method: Method, owner: Model, on_text: Callable[[int, str], None] | None
) -> Iterator[Job]:
    """`owner` holds the contexts that the questions share."""

    @lru_cache(maxsize=8)
    def preamble(system: str | None, thinking: bool, examples: tuple[Turn, ...]) -> Context:
        return owner.context(owner.chat.preamble(system, thinking, examples))

    async def answer(index: int, question: Question, model: Model) -> Solution:
        model.preamble = preamble(question.system, question.thinking, question.examples)
        model.answer_to(question)
        model.on_text = partial(on_text, index) if on_text else None
        solution = await method.solve(question, model)
        if not isinstance(solution, Solution):
            raise TypeError(f"{type(method).__name__}.solve must return a Solution, not {type(solution).__name__}")
        model.show(solution.text)
        trace = _plain(solution.trace)
        model.clock.switch(None)
        phases, account = model.clock.seconds, model.account
        latents = account.latents | solution.latents if question.keep_latents else {}
        return replace(
            solution,
            trace=trace,
            seconds=sum(phases.values()),
            generated_tokens=account.generated_tokens,
            phases=phases,
            compute=account.compute,
            engine_positions=account.engine_positions,
            latents={
                name: it.detach().to("cpu", torch.float32, copy=True).contiguous() for name, it in latents.items()
            },
        )

    return ((f"question {it.id or index}", partial(answer, index, it)) for index, it in enumerate(questions))


def as_questions(questions: Any) -> Iterator[Question]:
    """One or several strings, Questions, conversations or rows of a question file, whose gold answers stay behind."""
    one = isinstance(questions, str | Mapping) or hasattr(questions, "text") or _is_conversation(questions)
    for it in [questions] if one else questions:
        if _is_conversation(it):
            *history, (role, last) = map(as_turn, it)
            if role != "user":
                raise ValueError(f"a conversation must end with the user's turn, not the {role}'s")
            it = Question(last, history=tuple(history))
        text = it if isinstance(it, str) else getattr(it, "text", None)
        if not isinstance(text, str):
            raise TypeError(f"a question is a string, or has a string as its .text, unlike this {type(it).__name__}")
        choices, name = tuple(getattr(it, "choices", None) or ()), str(getattr(it, "id", ""))
        yield it if isinstance(it, Question) else Question(text, choices, name, history=getattr(it, "history", ()))


def _is_conversation(value: Any) -> bool:
    return isinstance(value, list | tuple) and bool(value) and isinstance(value[0], Mapping) and "role" in value[0]


def collect(outcomes: Outcomes, noun: str, return_exceptions: bool) -> list[Any]:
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
        add_note(error, f"This is {noun} {min(failed)} of {len(ordered)}. The error's `results` lists every outcome.")
        raise error
    return ordered


def _plain(value: Any) -> Any:
    """A trace as JSON values."""
    if isinstance(value, Tensor | np.ndarray | np.generic):
        return value.tolist()
    if isinstance(value, dict):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, list | tuple) else value
