"""Self-consistency: sample answers from one shared prefill, and vote."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.answers import vote
from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model


@dataclass(frozen=True)
class SelfConsistency(Settings):
    """Samples several answers from one prefill, and returns one whose final answer has the most votes."""

    samples: int = setting(8, "answers that vote", least=1, most=16_384)
    temperature: float = setting(0.7, "sampling temperature", least=0)
    top_p: float = setting(0.95, "probability mass that is sampled from", above=0, most=1)
    top_k: int = setting(0, "likeliest tokens that are sampled from; 0 for all", least=0)

    async def solve(self, question: Question, model: Model) -> Solution:
        prompt = model.context(model.chat.ask(question))
        outputs = await model.gather(
            model.generate(
                prompt,
                max_new_tokens=question.max_new_tokens,
                temperature=self.temperature,
                top_p=self.top_p,
                top_k=self.top_k,
                key=question.key("sample", sample),
            )
            for sample in range(self.samples)
        )
        texts, cut_off = [it.text for it in outputs], [it.finish_reason == "length" for it in outputs]
        result = await model.wait(vote(texts, question.choices, cut_off, question.text))
        return Solution(outputs[result.winner], {"answers": result.answers, "votes": result.count}, samples=outputs)
