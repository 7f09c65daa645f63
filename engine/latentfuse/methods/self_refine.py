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
    rounds: int = setting(1, "critiques and revisions at most; an unchanged answer ends them", least=1, most=1000)
    critique_tokens: int = setting(256, "the cap on a critique", least=1)

    async def solve(self, question: Question, model: Model) -> Solution:
        chat, cap = model.chat, question.max_new_tokens

        async def follow_up(reply: Output, request: str, tokens: int) -> Output:
            later = [{"role": "assistant", "content": chat.CUT}, {"role": "user", "content": request}]
            turn = chat.pieces([*chat.turns(question), *later], question.thinking)[1]
            # The template closes the reply's turn itself, whether or not the reply stopped.
            context = reply.context.cut(len(reply.context) - (reply.finish_reason == "stop"))
            return await model.generate(context, turn, max_new_tokens=tokens, keep_context=True)

        revise = REVISE + question.prompt.removeprefix(question.statement)
        answer = await model.generate(chat.ask(question), max_new_tokens=cap, keep_context=True)
        earlier, critiques = [], []
        for _ in range(self.rounds):
            critique = await follow_up(answer, CRITICISE, self.critique_tokens)
            previous, answer = answer, await follow_up(critique, revise, cap)
            earlier.append(previous.text)
            critiques.append(critique.text)
            if answer.token_ids == previous.token_ids:
                break
        return Solution(replace(answer, context=None), {"earlier_answers": earlier, "critiques": critiques})
