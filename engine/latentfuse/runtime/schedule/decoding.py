"""How a generation chooses its next input, and when it ends."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from latentfuse.question import FinishReason
from latentfuse.runtime.execute.batch import Sampling
from latentfuse.runtime.execute.feedback import Moment
from latentfuse.runtime.rules import Fed, Rule


@dataclass(frozen=True)
class Feedback(Rule):
    """Tells `generate` to feed the model a vector instead of a token for its first steps. Ordinary text follows.

    Attributes:
        kind: `"hidden"` feeds the final hidden state back, as Coconut does. Those steps emit no token, and do not count
            towards `max_new_tokens`. `"soft"` feeds a mix of the likeliest tokens' embeddings, weighted by their
            probabilities, and emits the chosen token as usual, which may be a stop token.
        steps: How many steps feed a vector.
        top_k: How many tokens are in a soft mix.
        temperature: The temperature of that mix's weights.
        function: Computes the vector instead, from one position's `[hidden]` final hidden state and `[vocabulary]`
            logits. `kind` still decides whether the step emits a token.
    """

    kind: Literal["hidden", "soft"]
    steps: int
    top_k: int = 10
    temperature: float = 1.0
    function: Callable[[Tensor, Tensor], Tensor] | None = None

    def __post_init__(self) -> None:
        if self.kind not in ("hidden", "soft"):
            hint = "; pass a function as function=" if callable(self.kind) else ""
            raise ValueError(f"feedback kind must be 'hidden' or 'soft', not {self.kind!r}{hint}")
        if not (self.function is None or callable(self.function)):
            raise TypeError(f"feedback's function must be a function of hidden and logits, not {self.function!r}")
        if self.steps < 0 or self.top_k < 1 or not self.temperature > 0:
            raise ValueError(f"feedback needs steps >= 0, top_k >= 1 and temperature > 0, not {self}")

    @property
    def silent(self) -> bool:  # type: ignore[override]
        return self.kind == "hidden"

    @property
    def shared(self) -> bool:  # type: ignore[override]
        return self.function is None

    def next(self, now: Moment) -> Fed:
        if self.function is None:
            return Fed(now.hidden if self.silent else now.mix(self.top_k, self.temperature))
        vector, size = self.function(now.hidden[0].clone(), now.logits[0].clone()), now.hidden.shape[1]
        if not isinstance(vector, Tensor) or vector.numel() != size:
            given = list(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
            raise ValueError(f"feedback's function must return a tensor of shape [{size}], not {given}")
        return Fed(vector.detach().to(now.hidden.device).reshape(1, size))


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    keep_context: bool = False
    feedback: Rule | None = None
    process: Callable[[list[int], Tensor], None] | None = None  # edits a row of logits, given the tokens so far
    on_tokens: Callable[[list[int]], None] | None = None
    has_ended: Callable[[list[int]], bool] | None = None  # a stop that depends on more than the last token

    @property
    def silent_steps(self) -> int:
        """Steps that feed a vector back and emit no token."""
        return int(self.feedback.steps) if self.feedback and self.feedback.silent else 0

    def finish_reason(self, tokens: list[int], cap: float = math.inf) -> FinishReason | None:
        if tokens[-1] in self.stop_ids or (self.has_ended and self.has_ended(tokens)):
            return "stop"
        return "length" if len(tokens) >= min(self.max_new_tokens, cap) else None
