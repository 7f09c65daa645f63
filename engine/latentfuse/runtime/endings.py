"""Ends an answer at a stop string, and a thought at its budget."""

from bisect import bisect_left
from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from latentfuse.question import Output
from latentfuse.replies import THOUGHT_MARKERS, after_thought
from latentfuse.runtime.kv.context import Context
from latentfuse.text.chat import Chat

MARKER_TOKENS = 12  # a model that thinks has opened its thought within this many


def ended_at(output: Output, end: int, chat: Chat, stop: list[int]) -> Output:
    """With the `stop` token in place of all after the first `end` characters, as if the model had stopped by itself."""
    ids = output.token_ids
    kept = bisect_left(range(len(ids)), end, key=lambda count: len(chat.decode(ids[:count])))
    states = None if output.hidden_states is None else output.hidden_states[: kept + len(stop)]
    context = output.context
    if context is not None:
        context = Context(context.allocator, stop, context, len(context) - len(ids) + kept)
    logprobs = output.logprobs and output.logprobs[:kept] + [0.0] * len(stop)  # that token was not drawn
    soft = tuple(step for step in output.soft_steps if step < kept)
    output = replace(output, hidden_states=states, context=context, logprobs=logprobs, soft_steps=soft)
    return replace(output, token_ids=ids[:kept] + stop, text=chat.decode(ids[:kept]), finish_reason="stop")


class StopStrings:
    """The text ends before the first of them. The tokens end with the one that completed it."""

    def __init__(self, strings: tuple[str, ...], chat: Chat) -> None:
        if chat.tokenizer is None:
            raise ValueError("stop strings need a tokenizer and this model has none; use stop_ids")
        self._strings, self._chat = strings, chat
        self.longest = max(len(it.encode()) for it in strings)

    def has_ended(self, ids: list[int]) -> bool:
        # A token has at least a byte. Two more are read, as a tokenizer drops a space at the start of a text.
        return self._start(ids[-self.longest - 2 :]) is not None and self._start(ids) is not None

    def ended(self, output: Output, stop: list[int]) -> Output:
        """A `stop` token, if there is one, takes the string's place among the tokens, and so closes a reply's turn."""
        if (end := self._start(output.token_ids)) is None:
            return output
        text = self._chat.decode(output.token_ids)[:end]
        output = ended_at(output, end, self._chat, stop) if stop else output
        return replace(output, text=text, finish_reason="stop")

    def _start(self, ids: list[int]) -> int | None:
        text = self._chat.decode(ids)
        return min((at for it in self._strings if (at := text.find(it)) >= 0), default=None)


class ThinkingBudget:
    """Edits logits so that a thought that is still open after `budget` tokens of the answer is closed."""

    def __init__(self, budget: int, chat: Chat, opening: str, begun: Sequence[int]) -> None:
        """`opening` is the marker that the template left open, and `begun` the answer's tokens in the prompt."""
        self._budget, self._chat = max(budget - len(begun), 0), chat
        self._before = opening + chat.decode(begun)
        self._forced: dict[int, int] = {}  # tokens by their place

    def __call__(self, tokens: list[int], logits: Tensor) -> None:
        if not self._forced and self._budget <= len(tokens) <= max(self._budget, MARKER_TOKENS):
            text = self._before + self._chat.decode(tokens)
            if after_thought(text) is None:
                closing = next(closing for marker, closing in THOUGHT_MARKERS.items() if marker in text)
                self._forced = dict(enumerate(self._chat.encode(f"\n{closing}\n\n"), len(tokens)))
        if (token := self._forced.get(len(tokens))) is not None:
            logits.fill_(-torch.inf)[token : token + 1].zero_()
