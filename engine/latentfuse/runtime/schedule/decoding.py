"""How a generation chooses its next input, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import FinishReason
from latentfuse.runtime.execute.batch import Sampling


@dataclass(frozen=True)
class Feedback:
    """For the first `steps` steps, the next input is a vector instead of the chosen token.

    "hidden" feeds the final hidden state back and emits no token. "soft" feeds the `top_k` likeliest tokens'
    embeddings, weighted by their probabilities at `temperature`, and emits the chosen token as usual.
    """

    kind: Literal["hidden", "soft"]
    steps: int
    top_k: int = 10
    temperature: float = 1.0

    def __post_init__(self) -> None:
        if self.kind not in ("hidden", "soft"):
            raise ValueError(f"feedback kind must be 'hidden' or 'soft', not {self.kind!r}")
        if self.steps < 0 or self.top_k < 1 or not self.temperature > 0:
            raise ValueError(f"feedback needs steps >= 0, top_k >= 1 and temperature > 0, not {self}")

    def soft_input(self, logits: Tensor, checkpoint: Checkpoint) -> Tensor:
        """[1, vocabulary] logits to the [1, hidden] mix of embeddings."""
        logprobs, ids = checkpoint.ops.top_k(logits, min(self.top_k, logits.shape[1]))
        embeddings = checkpoint.embed(ids[0].clamp(min=0)).float()
        return ((logprobs[0] / self.temperature).softmax(0)[:, None] * embeddings).sum(0, keepdim=True)


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    keep_context: bool = False
    feedback: Feedback | None = None
    process: Callable[[list[int], Tensor], None] | None = None  # edits a row of logits, given the tokens so far
    on_tokens: Callable[[list[int]], None] | None = None
    has_ended: Callable[[list[int]], bool] | None = None  # a stop that depends on more than the last token

    @property
    def silent_steps(self) -> int:
        """Steps that feed a vector back and emit no token."""
        return self.feedback.steps if self.feedback and self.feedback.kind == "hidden" else 0

    def finish_reason(self, tokens: list[int]) -> FinishReason | None:
        if tokens[-1] in self.stop_ids or (self.has_ended and self.has_ended(tokens)):
            return "stop"
        return "length" if len(tokens) >= self.max_new_tokens else None
