"""Latent thought tokens at the end of the user's turn, as LTPO and its controls lay them out."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.question import Output, Question

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.context import Context

MOST_TOKENS = 1024
INTRODUCTION = "\n\nThe tokens that follow are private space for your thinking: "


@dataclass(frozen=True)
class Thoughts:
    question: Question
    model: Model
    head: Context  # the text before the latents
    start: Tensor  # [K, hidden] fp32: the placeholder's embedding
    tail: list[int]  # the template's end of the turn
    after: Tensor  # [1, hidden]: the embedding of the first token after the latents

    @classmethod
    def lay_out(cls, question: Question, model: Model, count: int) -> Thoughts:
        chat = model.chat
        head, tail = chat.pieces(chat.turns(question, INTRODUCTION + chat.CUT), question.thinking)
        vectors = model.embed([chat.placeholder] * count + (tail[:1] or [chat.placeholder])).float()
        return cls(question, model, model.context(head), vectors[:count], tail, vectors[count:])

    def rows(self, candidates: Tensor) -> Tensor:
        """[G, K, hidden] to the [G, K + 1, hidden] rows that the reward is measured on."""
        import torch

        return torch.cat([candidates, self.after.expand(len(candidates), -1, -1)], dim=1)

    async def answer(self, latents: Tensor) -> Output:
        cap = self.question.max_new_tokens
        return await self.model.generate(self.head, latents, self.tail, max_new_tokens=cap, final=True)
