"""What a method receives and returns. No torch here, so that commands that need no model start quickly."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from numbers import Integral
from string import ascii_uppercase
from typing import Any, Literal

FinishReason = Literal["stop", "length"]
Turn = tuple[str, str]  # a role and what it says
ROLES = ("system", "user", "assistant")

OPEN_INSTRUCTION = "Work through the problem step by step, then give the final answer inside \\boxed{}."
CHOICE_INSTRUCTION = (
    "Work through the question step by step, then give the letter of the right option inside \\boxed{}."
)


def random_key(*parts: object) -> int:
    """A 63-bit key for the counter-based generator, from values with a stable repr."""
    plain = tuple(int(it) if isinstance(it, Integral) and not isinstance(it, int) else it for it in parts)  # numpy's
    return int.from_bytes(hashlib.blake2b(repr(plain).encode(), digest_size=8).digest(), "big") >> 1


def stop_strings(stop: Any) -> tuple[str, ...]:
    strings = tuple(stop) if isinstance(stop, list | tuple) else (stop,)
    if not all(isinstance(it, str) and it for it in strings):
        raise ValueError(f"stop must be a string or a list of strings, none of them empty, not {stop!r:.60}")
    return strings


def as_turn(turn: Any) -> Turn:
    """From a pair, or from a message as transformers writes it."""
    pair = (turn.get("role"), turn.get("content")) if isinstance(turn, Mapping) else turn
    if not (isinstance(pair, list | tuple) and len(pair) == 2 and pair[0] in ROLES and isinstance(pair[1], str)):
        raise ValueError(f"a turn needs a role ({', '.join(ROLES)}) and text as its content, unlike {turn!r:.60}")
    return pair[0], pair[1]


@dataclass(frozen=True)
class Compute:
    """The work that a method asked for. It does not depend on the machine, the batch or speculation.

    Attributes:
        forward_positions: The positions that were sent forward through a model.
        backward_positions: The positions that a gradient went back through.
        flops: The floating-point operations of both.
    """

    forward_positions: int = 0
    backward_positions: int = 0
    flops: int = 0

    def __add__(self, other: Compute) -> Compute:
        return Compute(
            self.forward_positions + other.forward_positions,
            self.backward_positions + other.backward_positions,
            self.flops + other.flops,
        )


@dataclass(frozen=True)
class Question:
    """A question, with the prompt and decoding that every method gets. It never holds the gold answer.

    A method's own sampling settings take precedence over those given here.

    Attributes:
        text: The question itself.
        choices: The options of a multiple-choice question, at most 26.
        id: A name for it in profiles. Random draws do not depend on it.
        instruction: The text that follows the question. None asks for steps and a boxed answer.
        system: The system prompt.
        thinking: Switches on thinking mode, in a chat template that has one, such as Qwen3's.
        max_new_tokens: The most tokens that an answer may have.
        seed: The seed of all noise and sampling.
        temperature: The sampling temperature. At 0, decoding is greedy.
        top_p: Sample only from the likeliest tokens that make up this much probability.
        top_k: Sample only from this many of the likeliest tokens. 0 keeps them all.
        min_p: Leave out tokens whose probability is below this share of the highest.
        stop: Strings that end an answer.
        thinking_budget: Close a thought that is still open after this many tokens.
        examples: Solved examples, as the turns that the chat starts with. A turn is a `(role, text)` pair, or a message
            with a `role` and a `content`.
        history: The earlier turns of the conversation that `text` continues.
        keep_latents: Whether its `Solution` gets `latents`.
    """

    text: str
    choices: tuple[str, ...] = ()
    id: str = ""
    instruction: str | None = None
    system: str | None = None
    thinking: bool = False
    max_new_tokens: int = 512
    seed: int = 0
    # How its answers are decoded, where a method has no setting of its own.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    examples: tuple[Turn, ...] = ()
    history: tuple[Turn, ...] = ()
    keep_latents: bool = False

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", stop_strings(self.stop))
        for name in ("examples", "history"):
            object.__setattr__(self, name, tuple(map(as_turn, getattr(self, name))))

    @property
    def statement(self) -> str:
        """The question's text, followed by its options under their letters."""
        if len(self.choices) > len(ascii_uppercase):
            raise ValueError(f"a question has {len(self.choices):,} choices but there are 26 letters to name them")
        options = (f"{letter}. {choice}" for letter, choice in zip(ascii_uppercase, self.choices, strict=False))
        return "\n".join([self.text, *options])

    @property
    def transcript(self) -> str:
        """The earlier turns as text to put before the question, for a reader who is not in the chat."""
        return "".join(f"{role.capitalize()}: {text}\n\n" for role, text in self.history)

    @property
    def prompt(self) -> str:
        """The user's turn: the statement, followed by the instruction."""
        default = CHOICE_INSTRUCTION if self.choices else OPEN_INSTRUCTION
        instruction = default if self.instruction is None else self.instruction
        return f"{self.statement}\n\n{instruction}" if instruction else self.statement

    def key(self, *purpose: object) -> int:
        """Return a key for random draws, such as `question.key("sample", 3)`.

        The key depends only on the seed, the statement and `purpose`. Draws are therefore the same in any batch, at any
        place in a file, and after resuming.
        """
        return random_key(self.seed, self.statement, *purpose)


@dataclass(frozen=True)
class Output:
    """The result of one generation.

    Attributes:
        token_ids: The new tokens, including the stop token.
        text: Their text, without the stop token.
        finish_reason: `"stop"` if the answer ended, or `"length"` if it reached `max_new_tokens`.
        steps: The forward passes that gave tokens. Accepted drafts make this less than the number of tokens.
        hidden_states: If asked for, the `[n, hidden]` final hidden states that predict the first n tokens.
        context: If asked for, a `Context` of the prompt and these tokens, to continue from.
        readings: A `[positions, hidden]` tensor for each tap that reads.
        logprobs: If asked for, each token's log-probability under the model's own distribution.
        flops: The floating-point operations of generating it, without those of its prompt.
        soft_steps: The places in `token_ids` where feedback fed a vector instead of the token.
    """

    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    steps: int = 0
    hidden_states: Any = None
    context: Any = None
    readings: tuple[Any, ...] = ()
    logprobs: list[float] | None = None
    flops: int = 0
    soft_steps: tuple[int, ...] = ()


@dataclass(frozen=True)
class Solution:
    """A method's answer to one question.

    A method returns `Solution(output, trace)`, and may add `samples` and `latents`. The engine fills in the rest.

    Attributes:
        output: The generation that is the answer.
        trace: What the method wants to record, as JSON values. Tensors in it become lists.
        seconds: The time from the method's first line to its last, including waits for the engine.
        generated_tokens: The tokens of all the method's generations, whether kept or discarded.
        phases: Seconds by phase, such as `score` and `generate`. They add up to `seconds`.
        compute: The work that the method asked for.
        engine_positions: The positions that the engine really ran, including rejected drafts and recomputation.
        samples: All the answers of a method that samples several, in the order in which they were drawn.
        latents: With `keep_latents`, `[n, hidden]` tensors by name.
    """

    output: Output
    trace: dict[str, Any] = field(default_factory=dict)
    seconds: float = 0.0
    generated_tokens: int = 0
    phases: dict[str, float] = field(default_factory=dict)
    compute: Compute = Compute()
    engine_positions: int = 0
    _: KW_ONLY
    samples: Sequence[Output] = ()
    latents: dict[str, Any] = field(default_factory=dict)

    @property
    def text(self) -> str:
        """The answer's text."""
        return self.output.text

    @property
    def token_ids(self) -> list[int]:
        """The answer's tokens, including the stop token."""
        return self.output.token_ids

    @property
    def finish_reason(self) -> FinishReason:
        """`"stop"` if the answer ended, or `"length"` if it was cut off."""
        return self.output.finish_reason
