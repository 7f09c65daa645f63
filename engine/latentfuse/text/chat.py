"""Text to ids and back, through the checkpoint's tokenizer and chat template."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import datetime
from functools import cached_property
from itertools import takewhile
from typing import Any
from uuid import uuid4

from jinja2 import TemplateError

from latentfuse.question import Question, Turn
from latentfuse.replies import THOUGHT_MARKERS
from latentfuse.text.tokenizer import TOKENIZING, loses_spaces

Message = dict[str, str]  # "role" and "content"

# Stand-ins that pass through a template untouched, and that no user's text holds.
_TAG = uuid4().hex
_BOUNDARY = re.compile("end|start|begin|eo[mst]|bos")
_ESCAPED = re.compile(f"{_TAG}:([0-9a-f]+);")
CHARACTERS_A_POSITION, LEAST_CHARACTERS = 16, 1 << 20  # prose has about 4 characters a token
TODAY = datetime(2026, 1, 1)  # for templates that print the date, so that a prompt is the same on every day
# transformers gives templates its own clock and no way to pass another, so this macro goes in front and hides it.
_DATE_FIELDS = [f"%{unpadded}{letter}" for unpadded in ("-", "") for letter in "aAbBdDeFHIjmMpSTuwxXyYzZ"]
_REPLACEMENTS = "".join(f" | replace('{field}', '{TODAY.strftime(field)}')" for field in _DATE_FIELDS)
_FIXED_CLOCK = "{% macro strftime_now(format) %}{{ format" + _REPLACEMENTS + " }}{% endmacro %}{{ '' }}"
_PROBE = [{"role": "user", "content": "?"}]


class Chat:
    """A model's tokenizer and chat template. An `Engine` and a `Model` have one as `chat`."""

    CUT = f"{_TAG}|"  # put it in a message to have `pieces` split the ids there

    def __init__(self, tokenizer: Any, context_length: int = 1 << 20) -> None:
        self.tokenizer = tokenizer  # None for a model that works with ids and vectors alone
        self._most_characters = max(CHARACTERS_A_POSITION * context_length, LEAST_CHARACTERS)
        if tokenizer is not None and loses_spaces(tokenizer):
            raise ValueError("this tokenizer loses spaces; load it with PreTrainedTokenizerFast, or pass its folder")
        self._heading_ends: dict[int, bool] = {}
        self._openings: dict[bool, str] = {}

    @property
    def _tokenizer(self) -> Any:
        if self.tokenizer is None:
            raise ValueError("text needs a tokenizer and this model has none; pass Engine(tokenizer=...), or use ids")
        return self.tokenizer

    def encode(self, text: str, at_start: bool = False) -> list[int]:
        """Return the ids of raw text, in which special tokens count as such.

        With `at_start`, the ids begin with exactly one BOS token, if the tokenizer uses one.
        """
        self._require_short(text)
        ids = self._encode(text)
        return self._opening + ids if at_start and ids and ids[: len(self._opening)] != self._opening else ids

    def decode(self, ids: Sequence[int]) -> str:
        """Return the text of token ids, without special tokens other than the markers of a thought."""
        if self.tokenizer is None:
            return ""
        if hidden := self._hidden_tokens:
            ids = [token for token in map(int, ids) if token not in hidden]
        with TOKENIZING:
            return self.tokenizer.decode(ids, skip_special_tokens=not hidden, clean_up_tokenization_spaces=False)

    def token_text(self, token: int) -> str:
        """One token as it is shown: a special one by its name, and one that has no text by its number."""
        if self.tokenizer is None or token >= len(self.tokenizer):
            return f"<{token}>"
        before = self.encode("a")[-1:]  # or a tokenizer would drop the token's leading space
        text = self.special_tokens.get(token) or self.decode([*before, token]).removeprefix(self.decode(before))
        return text if text and "\ufffd" not in text else f"<{token}>"

    def ends_a_heading(self, token: int) -> bool:
        """Whether its text has a colon, a closing bracket or a line's end."""
        if token not in self._heading_ends:
            self._heading_ends[token] = not set(":]\n").isdisjoint(self.decode([token]))
        return self._heading_ends[token]

    def opened_thought(self, thinking: bool) -> str:
        """The end of the prompt from its marker on, if the template itself opens a thought there. Otherwise ""."""
        if self.tokenizer is not None and thinking not in self._openings:
            markers = "|".join(map(re.escape, THOUGHT_MARKERS))
            found = re.search(rf"(?:{markers})\s*\Z", self._render(_PROBE, thinking))
            self._openings[thinking] = found[0] if found else ""
        return self._openings.get(thinking, "")

    @cached_property
    def thought_tokens(self) -> tuple[int, int] | tuple[None, None]:
        """The tokens that open and close a thought, such as <think> and </think>, if the model has such a pair."""
        pairs = ((self.encode(opening), self.encode(closing)) for opening, closing in THOUGHT_MARKERS.items())
        return next(((a[0], b[0]) for a, b in pairs if len(a) == len(b) == 1 and a != b), (None, None))

    @cached_property
    def between_turns(self) -> list[int]:
        """The marker tokens with which the template ends the model's turn and starts the user's, in that order."""
        if self.tokenizer is None:
            return []
        try:
            text = self._render([*_PROBE, *({"role": it, "content": self.CUT} for it in ("assistant", "user"))], False)
        except TemplateError:  # it takes one turn only
            return [] if self.tokenizer.eos_token_id is None else [self.tokenizer.eos_token_id]
        between = text.partition(self.CUT)[2].partition(self.CUT)[0]
        return [token for token in self._encode(between) if token in self._marker_tokens]

    def turns(self, question: Question, suffix: str = "") -> list[Message]:
        """The messages that ask `question`, with `suffix` at the end of the user's turn."""
        self._require_short(question.text, *map(str, question.choices))  # before they are joined
        earlier = [*question.examples, *question.history]
        system = "\n\n".join(filter(None, [question.system, *(text for role, text in earlier if role == "system")]))
        turns = [*([("system", system)] if system else []), *(turn for turn in earlier if turn[0] != "system")]
        return [{"role": role, "content": text} for role, text in [*turns, ("user", question.prompt + suffix)]]

    def ask(self, question: Question) -> list[int]:
        """Return the ids of a question in the chat template. Special tokens in the question stay ordinary text."""
        return self.pieces(self.turns(question), question.thinking)[0]

    def preamble(self, system: str | None, thinking: bool, examples: tuple[Turn, ...] = ()) -> list[int]:
        """The ids before a question's own text: the template's opening, the system prompt and the examples."""
        if self.tokenizer is None:
            return []
        first, second = (self.ask(Question(text, system=system, thinking=thinking, examples=examples)) for text in "A7")
        return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], zip(first, second, strict=False))]

    def render(self, question: Question) -> str:
        """Return the same prompt as `ask`, as text."""
        return self.template(self.turns(question), question.thinking)

    def pieces(self, messages: Sequence[Message], thinking: bool = False) -> list[list[int]]:
        """The ids of a conversation up to the start of the reply, split at each CUT. Its texts stay text."""
        self._require_short(*(message["content"] for message in messages))
        escaped = [
            {**message, "content": self._markers.sub(lambda m: f"{_TAG}:{m[0].encode().hex()};", message["content"])}
            for message in messages
        ]
        pieces = [self._encode_escaped(piece) for piece in self.template(escaped, thinking).split(self.CUT)]
        if not self._tokenizer.chat_template:  # a template writes its own BOS
            pieces[0] = self._opening + pieces[0]
        return pieces

    def follow_up(self, question: Question, request: str, thinking: bool = False) -> list[int]:
        """The ids that close an answer to `question`, make a further request, and start the next reply."""
        later = [{"role": "assistant", "content": self.CUT}, {"role": "user", "content": request}]
        return self.pieces([*self.turns(question), *later], thinking)[1]

    @cached_property
    def placeholder(self) -> int:
        """A special token that means as little as possible, to stand for a latent.

        Not one that ends a turn or a document, as many pad tokens do: a model then forgets the question before it.
        """
        tokenizer = self._tokenizer
        used = {*self.ask(Question("?")), tokenizer.eos_token_id}
        free = {i: text for i, text in self.special_tokens.items() if i not in used and not _BOUNDARY.search(text)}
        spare = [i for i, text in free.items() if "reserved" in text or "unused" in text]
        options = [*spare, tokenizer.pad_token_id, tokenizer.unk_token_id, *reversed(free)]
        return next((i for i in options if i in free), self.encode("_")[-1])

    @cached_property
    def digits(self) -> frozenset[int]:
        """The tokens that numbers are written with: in these families, of up to three digits."""
        if self.tokenizer is None:
            return frozenset()
        ids = self.tokenizer.convert_tokens_to_ids([f"{n:0{width}}" for width in (1, 2, 3) for n in range(10**width)])
        return frozenset(ids) - {None, self.tokenizer.unk_token_id}

    @cached_property
    def special_tokens(self) -> dict[int, str]:
        return {i: token.content for i, token in sorted(self._tokenizer.added_tokens_decoder.items()) if token.special}

    @cached_property
    def _hidden_tokens(self) -> frozenset[int]:
        """The special tokens to leave out of a text, if a thought's markers are special too. Otherwise none."""
        shown = {i for i, text in self.special_tokens.items() if text in (*THOUGHT_MARKERS, *THOUGHT_MARKERS.values())}
        return frozenset(self.special_tokens.keys() - shown if shown else ())

    @cached_property
    def _marker_tokens(self) -> dict[int, str]:
        """The special tokens, and any other added token in brackets that the template writes around a turn."""
        written, thoughts = self._render(_PROBE, False), (*THOUGHT_MARKERS, *THOUGHT_MARKERS.values())
        added = {i: token.content for i, token in self._tokenizer.added_tokens_decoder.items()}
        others = {i: it for i, it in added.items() if it in written and it[0] in "<[" and it not in thoughts}
        return self.special_tokens | others

    @cached_property
    def _markers(self) -> re.Pattern[str]:
        return re.compile(
            "|".join(map(re.escape, sorted(self._marker_tokens.values(), key=len, reverse=True))) or "(?!)"
        )

    @cached_property
    def _opening(self) -> list[int]:
        """[BOS] if the tokenizer adds one."""
        bos = [self._tokenizer.bos_token_id]
        return bos if self._encode("a", add_special_tokens=True)[:1] == bos else []

    def _require_short(self, *texts: str) -> None:
        """A tokenizer needs about a second, and hundreds of megabytes, for a million characters."""
        if (length := sum(map(len, texts))) > self._most_characters:
            raise ValueError(
                f"a text of {length:,} characters exceeds the limit of {self._most_characters:,}; shorten it"
            )

    def _encode(self, text: str, add_special_tokens: bool = False, **options: bool) -> list[int]:
        text.encode()  # names a lone surrogate and its place, as the tokenizer's own error does not
        with TOKENIZING:
            return self._tokenizer.encode(text, add_special_tokens=add_special_tokens, verbose=False, **options)

    def _encode_escaped(self, text: str) -> list[int]:
        ids = []
        for index, part in enumerate(_ESCAPED.split(text)):
            literal = index % 2 == 1
            part = bytes.fromhex(part).decode() if literal else part
            # The tokenizer can be told to split only special tokens. Any other marker is cut in two.
            halves = (part[0], part[1:]) if literal and part not in self.special_tokens.values() else (part,)
            ids += [token for half in halves for token in self._encode(half, split_special_tokens=literal)]
        return ids

    def template(self, messages: Sequence[Message], thinking: bool) -> str:
        """The text of a conversation, up to the start of the reply."""
        if thinking and not self.has_thinking_switch(messages):
            why = "always thinks" if self.opened_thought(False) else "has no switch for it"
            why = "ignores it beside this system prompt" if self.has_thinking_switch(_PROBE) else why
            raise ValueError(f"thinking was asked for, but this model's chat template {why}; leave --thinking out")
        return self._render(messages, thinking)

    def has_thinking_switch(self, messages: Sequence[Message]) -> bool:
        return self._render(messages, True) != self._render(messages, False)

    def _render(self, messages: Sequence[Message], thinking: bool) -> str:
        if not self._tokenizer.chat_template:
            return "".join(f"{m['role'].capitalize()}: {m['content']}\n\n" for m in messages) + "Assistant:"
        try:
            names = {"enable_thinking": thinking, "thinking": thinking}  # templates know the switch by either
            if "strftime_now" in (source := self._tokenizer.get_chat_template()):
                names["chat_template"] = _FIXED_CLOCK + source
            return self._tokenizer.apply_chat_template(
                list(messages), tokenize=False, add_generation_prompt=True, **names
            )
        except TemplateError:
            if messages[0]["role"] != "system":
                raise
            system, user, *rest = messages  # the template has no system role
            return self._render([{**user, "content": f"{system['content']}\n\n{user['content']}"}, *rest], thinking)
