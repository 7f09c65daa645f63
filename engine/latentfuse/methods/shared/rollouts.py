"""Answers that go on from given openings. No opening is decoded or judged twice."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from latentfuse.methods.shared.judge import Judge
from latentfuse.question import Output, Question

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model

Opening = tuple[int, ...]


class Rollouts:
    def __init__(self, question: Question, model: Model, judge: Judge) -> None:
        self._model, self._judge, self._cap = model, judge, question.max_new_tokens
        self._prompt = model.context(model.chat.ask(question))
        self._answers: dict[Opening, Output] = {}
        self._quality: dict[Opening, float] = {}
        self._asked, self._question = 0, question

    async def greedy(self, tokens: int, states: int) -> Output:
        """The first `tokens` of the likeliest answer, and the hidden states that predict the first `states`."""
        cap = min(tokens, self._cap)
        return await self._model.generate(self._prompt, max_new_tokens=cap, temperature=0, hidden_states=states)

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
            self._answers[opening] = Output(answer.token_ids, answer.text, answer.finish_reason, answer.steps)

    async def answer(self, opening: Opening) -> Output:
        if opening not in self._answers:
            model, tokens, steps = self._model, list(opening), 0
            if model.stop_ids.isdisjoint(tokens[-1:]) and len(tokens) < self._cap:
                room, key = self._cap - len(tokens), self._question.key("rest", opening)
                rest = await model.generate(self._prompt, tokens, max_new_tokens=room, key=key, begun=tokens)
                tokens, steps = tokens + rest.token_ids, rest.steps
            stopped = tokens[-1] in model.stop_ids
            text = model.chat.decode(tokens[:-1] if stopped else tokens)
            output = Output(tokens, text, "stop" if stopped else "length", steps)
            self._answers[opening] = model.as_reply(self._prompt, output)
        return self._answers[opening]

    async def quality(self, openings: list[Opening]) -> list[float]:
        """Q of each opening's answer. The new ones are decoded side by side, and then judged side by side."""
        self._asked += len(openings)
        new = [opening for opening in dict.fromkeys(openings) if opening not in self._quality]
        answers = await self._model.gather(map(self.answer, new))
        self._quality.update(zip(new, await self._judge.quality(answers), strict=True))
        return [self._quality[opening] for opening in openings]

    def trace(self, before: Opening, after: Opening) -> dict[str, Any]:
        """What it cost to move from one opening to the other, which has been answered."""
        decode, generated = self._model.chat.decode, self._model.account.generated_tokens
        # An opening's tokens were generated only if they are the greedy ones.
        kept = len(self._answers[after].token_ids) - (0 if after == before else len(after))
        return {
            "opening_before": decode(before),
            "opening_after": decode(after),
            "rollouts": self._asked,
            "distinct_answers": len(self._answers),
            "judge_calls": self._judge.calls,
            "unreadable_verdicts": self._judge.unreadable,
            "discarded_tokens": generated - kept,
        }
