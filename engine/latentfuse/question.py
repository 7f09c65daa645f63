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
    """The work that a method asked for. It owes nothing to the machine, the batch or speculation."""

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
    """A question as every method gets it. It has no gold answer."""

    text: str
    choices: tuple[str, ...] = ()
    id: str = ""  # names it in profiles; draws do not depend on it
    instruction: str | None = None  # None: the default for its kind
    system: str | None = None
    thinking: bool = False  # the switch in templates that have one, such as Qwen3's
    max_new_tokens: int = 512
    seed: int = 0
    # How its answers are decoded, where a method has no setting of its own.
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    stop: tuple[str, ...] = ()
    thinking_budget: int | None = None
    examples: tuple[Turn, ...] = ()  # solved examples, as the turns that the chat starts with
    history: tuple[Turn, ...] = ()  # the conversation that `text` continues
    keep_latents: bool = False  # whether its Solution gets `latents`

    def __post_init__(self) -> None:
        object.__setattr__(self, "stop", stop_strings(self.stop))
        for name in ("examples", "history"):
            object.__setattr__(self, name, tuple(map(as_turn, getattr(self, name))))

    @property
    def statement(self) -> str:
        """The text, and the options under their letters."""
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
        """The user's turn."""
        default = CHOICE_INSTRUCTION if self.choices else OPEN_INSTRUCTION
        instruction = default if self.instruction is None else self.instruction
        return f"{self.statement}\n\n{instruction}" if instruction else self.statement

    def key(self, *purpose: object) -> int:
        """The key of this question's draws for one purpose, whatever its place in a batch or a file."""
        return random_key(self.seed, self.statement, *purpose)


@dataclass(frozen=True)
class Output:
    """One generation. The stop token is in `token_ids`, not in `text`."""

    token_ids: list[int]
    text: str
    finish_reason: FinishReason
    steps: int = 0  # forward passes that gave tokens: fewer than the tokens where drafts were accepted
    hidden_states: Any = None  # [n, hidden], if asked for: the final states that predict the first n tokens
    context: Any = None  # if asked for: the prompt and these tokens, to continue from
    readings: tuple[Any, ...] = ()  # [positions, hidden] for each tap that reads, at the rows that were computed
    logprobs: list[float] | None = None  # if asked for: each token's, under the model's own distribution
    flops: int = 0  # of generating it, without those of its prompt
    soft_steps: tuple[int, ...] = ()  # the places in `token_ids` where feedback fed a vector, and not the token


@dataclass(frozen=True)
class Solution:
    """A method's answer. The engine fills in the fields from `seconds` to `engine_positions`, and adds latents."""

    output: Output
    trace: dict[str, Any] = field(default_factory=dict)  # JSON values; tensors in it become lists
    seconds: float = 0.0  # from the method's first line to its last, waiting for the engine included
    generated_tokens: int = 0  # by all of the method's generations, kept or discarded
    phases: dict[str, float] = field(default_factory=dict)  # seconds by phase; they add up to `seconds`
    compute: Compute = Compute()
    engine_positions: int = 0  # those that the engine ran for it, rejected drafts and recomputation included
    _: KW_ONLY
    samples: Sequence[Output] = ()  # a sampling method's answers, in the order in which they were drawn
    latents: dict[str, Any] = field(default_factory=dict)  # [n, hidden] tensors by name, with `keep_latents`

    @property
    def text(self) -> str:
        return self.output.text

    @property
    def token_ids(self) -> list[int]:
        return self.output.token_ids

    @property
    def finish_reason(self) -> FinishReason:
        return self.output.finish_reason
