"""Chain of thought: one answer."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model


@dataclass(frozen=True)
class CoT:
    """Chain of thought: one ordinary answer, which is the baseline for the other methods."""

    async def solve(self, question: Question, model: Model) -> Solution:
        prompt = model.chat.ask(question)
        return Solution(await model.generate(prompt, max_new_tokens=question.max_new_tokens, final=True))
