"""Two controls that show how much of LTPO's effect needs no optimisation."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import setting
from latentfuse.methods.thoughts import ThoughtSettings
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model


@dataclass(frozen=True)
class Placeholders(ThoughtSettings):
    """LTPO's prompt, with zero steps."""

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = self.lay_out(question, model)
        return Solution(await thoughts.answer(thoughts.start))


@dataclass(frozen=True)
class RandomLatents(Placeholders):
    """LTPO's prompt, with noise that is never scored.

    LTPO's steps add up to noise of deviation `lr * R * sqrt(sum(sigma_t ** -2))`.
    """

    deviation: float = setting(0.25, "of the noise, absolute; LTPO's defaults reach this at a reward of 4.5", least=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = self.lay_out(question, model)
        [latents] = model.ops.perturb(thoughts.start, self.deviation, question.key("latents"), 0, 1)
        return Solution(await thoughts.answer(latents))
