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
    """A control for LTPO, which answers from LTPO's prompt without moving the latents."""

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = self.lay_out(question, model)
        return Solution(await thoughts.answer(thoughts.start))


@dataclass(frozen=True)
class RandomLatents(Placeholders):
    """A control for LTPO, which adds random noise to the latents and never scores them.

    LTPO's steps add up to noise of deviation `lr * R * sqrt(sum(sigma_t ** -2))`, where R is its reward.
    """

    deviation: float = setting(0.25, "the noise's standard deviation; the default matches LTPO's steps", least=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = self.lay_out(question, model)
        [latents] = model.ops.perturb(thoughts.start, self.deviation, question.key("latents"), 0, 1)
        return Solution(await thoughts.answer(latents))
