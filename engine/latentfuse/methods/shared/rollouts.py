"""Answers that go on from given openings. No opening is decoded or judged twice."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from latentfuse.methods.shared.judge import FollowUpJudge, Judge
from latentfuse.question import Output, Question

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.kv.context import Context

Opening = tuple[int, ...]


class Rollouts:
    def __init__(self, question: Question, model: Model, judge: Judge) -> None:
        self._model, self._judge, self._cap = model, judge, question.max_new_tokens
        self._prompt = model.context(model.chat.ask(question))
        self._answers: dict[Opening, Output] = {}
        self._quality: dict[Opening, float] = {}
        self._generated: dict[Opening, Context] = {}  # the openings that `opening` made, each with its KV
        self._asked, self._question = 0, question
        self._keeps_kv = isinstance(judge, FollowUpJudge)  # as a cache, which the engine drops when its pool is short

    async def greedy(self, tokens: int, states: int) -> Output:
        """The first `tokens` of the likeliest answer, and the hidden states that predict the first `states`."""
        cap = min(tokens, self._cap)
        return await self._model.generate(
            self._prompt, max_new_tokens=cap, temperature=0, hidden_states=states, keep_context=self._keeps_kv
        )

    async def opening(self, length: int, shift: Tensor | None = None, temperature: float = 0, key: int = 0) -> Output:
        """An answer's first tokens, drawn in sequence. Row t of `shift` is added to the state that predicts token t.

        The output's `hidden_states` include the shift. The answer to this opening goes on from its KV.
        """
        from latentfuse.runtime.taps import Tap

        length = min(length, self._cap)
        output = await self._model.generate(
            self._prompt,
            max_new_tokens=length,
            temperature=temperature,
            top_p=1,
            top_k=0,
            min_p=0,
            key=key,
            stop=(),  # `answer` applies stop strings and ends invented turns, once it has the whole text
            stop_ids=self._model.stop_ids,
            hidden_states=length,
            keep_context=True,
            taps=() if shift is None else Tap.add("final", shift, slice(length)),
        )
        self._generated.setdefault(tuple(output.token_ids), output.context)
        return replace(output, context=None)

    def openings(self, tokens: Tensor) -> list[Opening]:
        """Each row of `tokens`, up to its first stop token."""
        rows, stops = tokens.tolist(), self._model.stop_ids
        if min(map(min, rows)) < 0:
            raise FloatingPointError("the latents' logits are not finite; lower lr, or use bfloat16 instead of float16")
        ends = (next((at + 1 for at, token in enumerate(row) if token in stops), None) for row in rows)
        return [tuple(row[:end]) for row, end in zip(rows, ends, strict=True)]

    def remember(self, opening: Opening, answer: Output) -> None:
        """A greedy answer is its opening's own, unless the question's answers are sampled."""
        if not self._question.temperature:
            self._answers[opening] = replace(answer, hidden_states=None, flops=0)

    async def answer(self, opening: Opening) -> Output:
        if opening not in self._answers:
            model, tokens, steps = self._model, list(opening), 0
            context = self._generated.get(opening) or model.context(self._prompt, tokens)
            if model.stop_ids.isdisjoint(tokens[-1:]) and len(tokens) < self._cap:
                room, key = self._cap - len(tokens), self._question.key("rest", opening)
                rest = await model.generate(
                    context, max_new_tokens=room, key=key, begun=tokens, keep_context=self._keeps_kv
                )
                tokens, steps, context = tokens + rest.token_ids, rest.steps, rest.context
            stopped = tokens[-1] in model.stop_ids
            text = model.chat.decode(tokens[:-1] if stopped else tokens)
            output = Output(tokens, text, "stop" if stopped else "length", steps)
            output = replace(output, context=context) if self._keeps_kv else output
            self._answers[opening] = model.as_reply(self._prompt, output)
        return self._answers[opening]

    async def answers(self, openings: Sequence[Opening]) -> list[Output]:
        """Each opening's answer. The new ones are decoded side by side."""
        self._asked += len(openings)
        await self._model.gather(map(self.answer, dict.fromkeys(openings)))
        return [self._answers[opening] for opening in openings]

    async def quality(self, openings: Sequence[Opening]) -> list[float]:
        """Q of each opening's answer."""
        await self.answers(openings)
        return await self.judged(openings)

    async def judged(self, openings: Sequence[Opening]) -> list[float]:
        """The judge's score for each of these answered openings. The new ones are judged side by side."""
        new = [opening for opening in dict.fromkeys(openings) if opening not in self._quality]
        scores = await self._judge.quality([self._answers[opening] for opening in new])
        self._quality.update(zip(new, scores, strict=True))
        return [self._quality[opening] for opening in openings]

    def trace(self, before: Opening, after: Opening) -> dict[str, Any]:
        """What it cost to move from one opening to the other, which has been answered."""
        decode, generated = self._model.chat.decode, self._model.account.generated_tokens
        # An opening that the LM head made from latents was not generated.
        kept = len(self._answers[after].token_ids) - (0 if after == before or after in self._generated else len(after))
        return {
            "opening_before": decode(before),
            "opening_after": decode(after),
            "rollouts": self._asked,
            "distinct_answers": len(self._answers),
            "judge_calls": self._judge.calls,
            "unreadable_verdicts": self._judge.unreadable,
            "discarded_tokens": generated - kept,
        }
