"""Soft Thinking: while the model thinks, feed back a mix of the likeliest tokens' embeddings instead of one token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution
from latentfuse.runtime.rules import NEVER, Fed, Rule

if TYPE_CHECKING:
    from latentfuse import Model
    from latentfuse.runtime.execute.feedback import Moment


@dataclass(frozen=True)
class SoftThinking(Settings):
    """Feeds back a mix of the likeliest tokens' embeddings for the first steps, and then writes ordinary text.

    The response shows the token that each soft step chose.
    """

    steps: int | None = setting(64, "the most soft steps; none sets no limit, as in the paper", least=0)
    top_k: int = setting(10, "likeliest tokens in a mix", least=1)
    temperature: float = setting(0.6, "the temperature of the mix's weights", above=0)
    cold_entropy: float = setting(0.01, "a step is cold if its entropy is below this", least=0, added=True)
    cold_steps: int = setting(256, "this many cold steps in a row end the soft steps", least=1, added=True)

    async def solve(self, question: Question, model: Model) -> Solution:
        chat, cap = model.chat, question.max_new_tokens
        thinks = question.thinking or bool(chat.opened_thought(False))
        rule = SoftSteps(self, NEVER if self.steps is None else self.steps, chat.thought_tokens[1], thinks)
        output = await model.generate(chat.ask(question), max_new_tokens=cap, feedback=rule, final=True)
        return Solution(output, {"soft_steps": len(output.soft_steps)})


@dataclass(frozen=True)
class SoftSteps(Rule):
    settings: SoftThinking
    steps: float
    end_of_thought: int | None
    thinks: bool  # a cold stop must then close the thought
    state_size = 1

    def next(self, now: Moment) -> Fed:
        it, [cold_run], token = self.settings, now.state, now.token
        if it.cold_steps <= self.steps:
            cold_run = (cold_run + 1) * (now.entropy(it.temperature) < it.cold_entropy)
        done = cold_run >= it.cold_steps
        if self.end_of_thought is not None:
            token = token.masked_fill(done & self.thinks, self.end_of_thought)
            done = done | (token == self.end_of_thought)
        wake = now.step.masked_fill(done, NEVER)
        return Fed(now.mix(it.top_k, it.temperature), ~done, (cold_run,), wake, token)
