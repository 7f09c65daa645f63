"""Soft Thinking: at first, feed back a mix of the likeliest tokens' embeddings instead of one token."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model


@dataclass(frozen=True)
class SoftThinking(Settings):
    """Soft steps, then ordinary text. The response shows the token that each soft step chose."""

    steps: int = setting(64, "soft steps; they count towards the token cap", least=0)
    top_k: int = setting(10, "likeliest tokens in a mix", least=1)
    temperature: float = setting(0.6, "of the mix's weights", above=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        from latentfuse.runtime.schedule.decoding import Feedback

        prompt, feedback = model.chat.ask(question), Feedback("soft", self.steps, self.top_k, self.temperature)
        output = await model.generate(prompt, max_new_tokens=question.max_new_tokens, feedback=feedback, final=True)
        return Solution(output, {"soft_steps": min(self.steps, len(output.token_ids) - 1)})
