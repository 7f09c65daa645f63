"""The prompt that a method answers from, worked out with no weights: for --dry-run, and to check that it fits."""

from __future__ import annotations

from collections.abc import Iterable
from typing import TYPE_CHECKING

from latentfuse.methods.latentmas import LatentMAS
from latentfuse.methods.thoughts import ThoughtSettings, thought_turns
from latentfuse.question import Question

if TYPE_CHECKING:
    from latentfuse.text.chat import Chat


def first_prompt(method: object, question: Question, chat: Chat) -> str:
    """Its text, with a mark where its latent tokens stand."""
    if isinstance(method, LatentMAS):
        text = chat.template(method.turns(question, chat), question.thinking)
        return text.replace(chat.CUT, f"[{method.steps} latent steps]")
    if not isinstance(method, ThoughtSettings):
        return chat.render(question)
    text = chat.template(thought_turns(question, chat), question.thinking)
    return text.replace(chat.CUT, "".join(f"[latent {number + 1}]" for number in range(method.tokens)))


def most_latents(methods: Iterable[object]) -> int:
    """The most latent tokens that any of them puts in its prompt."""
    return max((method.tokens for method in methods if isinstance(method, ThoughtSettings)), default=0)


def prompt_length(question: Question, latents: int, chat: Chat) -> int:
    """The positions of a prompt with that many latent tokens."""
    turns = thought_turns(question, chat) if latents else chat.turns(question)
    return latents + sum(map(len, chat.pieces(turns, question.thinking)))
