"""The prompt that a method answers from, worked out with no weights: for --dry-run, and to check that it fits."""

from __future__ import annotations

from typing import TYPE_CHECKING

from latentfuse.methods.thoughts import ThoughtSettings, thought_turns
from latentfuse.question import Question

if TYPE_CHECKING:
    from latentfuse.model.chat import Chat


def first_prompt(method: object, question: Question, chat: Chat) -> str:
    """Its text, with a mark where its latent tokens stand."""
    if not isinstance(method, ThoughtSettings):
        return chat.render(question)
    text = chat.template(thought_turns(question, chat), question.thinking)
    return text.replace(chat.CUT, "".join(f"[latent {number + 1}]" for number in range(method.tokens)))


def prompt_length(method: object, question: Question, chat: Chat) -> int:
    """Its positions, latent tokens included."""
    if not isinstance(method, ThoughtSettings):
        return len(chat.ask(question))
    return method.tokens + sum(map(len, chat.pieces(thought_turns(question, chat), question.thinking)))
