"""Self-refine: answer, criticise the answer and revise it, all on one growing context."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Output, Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model

CRITICISE = "Check your answer. Point out any mistake in its reasoning or arithmetic, or say that there is none."
REVISE = "Now answer the question again, putting right whatever you found."


@dataclass(frozen=True)
class SelfRefine(Settings):
    """Answers, criticises that answer and revises it, until a revision changes nothing or the context is full."""

    rounds: int = setting(1, "the most rounds of critique and revision", least=1, most=1000)
    critique_tokens: int = setting(256, "the most tokens in a critique", least=1)

    async def solve(self, question: Question, model: Model) -> Solution:
        chat, cap = model.chat, question.max_new_tokens

        async def follow_up(reply: Output, request: str, tokens: int) -> Output | None:
            """None if the context has no room for the whole of it."""
            turn = chat.follow_up(question, request, question.thinking)
            # The template closes the reply's turn itself, whether or not the reply stopped.
            context = reply.context.cut(len(reply.context) - (reply.finish_reason == "stop"))
            if (room := model.room - len(context) - len(turn)) < 1:
                return None
            output = await model.generate(context, turn, max_new_tokens=min(tokens, room), keep_context=True)
            return None if room < tokens and output.finish_reason == "length" else output

        revise = REVISE + question.prompt.removeprefix(question.statement)
        answer = await model.generate(chat.ask(question), max_new_tokens=cap, keep_context=True)
        earlier, critiques, out_of_room = [], [], False
        for _ in range(self.rounds):
            critique = await follow_up(answer, CRITICISE, self.critique_tokens)
            revision = critique and await follow_up(critique, revise, cap)
            if critique is None or revision is None:
                out_of_room = True
                break
            previous, answer = answer, revision
            earlier.append(previous.text)
            critiques.append(critique.text)
            if answer.token_ids == previous.token_ids:
                break
        trace = {"earlier_answers": earlier, "critiques": critiques, "out_of_room": out_of_room}
        return Solution(replace(answer, context=None), trace)
