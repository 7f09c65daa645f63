"""Latent thought tokens at the end of the user's turn, as LTPO and its controls lay them out."""

from __future__ import annotations

from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import Settings, setting
from latentfuse.question import Output, Question

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.kv.context import Context
    from latentfuse.text.chat import Chat, Message

INTRODUCTION = "\n\nThe tokens that follow are private space for your thinking: "
PLACEHOLDER = "_"  # ordinary text: a spare special token has an untrained embedding, which can derail the answer


def thought_turns(question: Question, chat: Chat) -> list[Message]:
    """The messages that ask the question, with `chat.CUT` where the latents stand."""
    return chat.turns(question, INTRODUCTION + chat.CUT)


@dataclass(frozen=True)
class Thoughts:
    """LTPO's prompt for one question, with K latent tokens at the end of the user's turn.

    Attributes:
        head: The context before the latents.
        start: The `[K, hidden]` fp32 vectors that the latents start as.
        tail: The ids after the latents, with which the chat template ends the turn.
        after: The `[1, hidden]` embedding of the first of those ids.
    """

    question: Question
    model: Model
    head: Context
    start: Tensor
    tail: list[int]
    after: Tensor

    @classmethod
    def lay_out(cls, question: Question, model: Model, count: int, placeholder: str | None = PLACEHOLDER) -> Thoughts:
        """Build the prompt around `count` latents, which start as the embeddings of `placeholder`."""
        chat = model.chat
        ids = [chat.placeholder] if placeholder is None else chat.encode(placeholder)
        if not ids:
            raise ValueError(f"this tokenizer has no token for placeholder={placeholder!r}; give other text, or none")
        head, tail = chat.pieces(thought_turns(question, chat), question.thinking)
        vectors = model.embed((ids * count)[:count] + (tail or ids)[:1]).float()
        return cls(question, model, model.context(head), vectors[:count], tail, vectors[count:])

    def rows(self, candidates: Tensor) -> Tensor:
        """Append `after` to `[G, K, hidden]` candidates, giving the rows on which LTPO measures its reward."""
        import torch

        return torch.cat([candidates, self.after.expand(len(candidates), -1, -1)], dim=1)

    async def answer(self, latents: Tensor) -> Output:
        """Generate the method's answer, with these `[K, hidden]` latents in the prompt."""
        cap = self.question.max_new_tokens
        return await self.model.generate(self.head, latents, self.tail, max_new_tokens=cap, final=True)


@dataclass(frozen=True)
class ThoughtSettings(Settings):
    """The settings of a method that answers after latent thought tokens."""

    tokens: int = setting(8, "latent tokens, K", least=1, most=1024)
    _: KW_ONLY
    placeholder: str | None = setting(PLACEHOLDER, "text that the latents start as; none takes a spare special token")

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.placeholder is not None and not (isinstance(self.placeholder, str) and self.placeholder):
            raise self._refusal("placeholder", "some text, or none")

    def lay_out(self, question: Question, model: Model) -> Thoughts:
        return Thoughts.lay_out(question, model, self.tokens, self.placeholder)
