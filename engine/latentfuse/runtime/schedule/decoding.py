"""How a generation chooses its next input, and when it ends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import FinishReason
from latentfuse.runtime.execute.batch import Sampling


@dataclass(frozen=True)
class Feedback:
    """For the first `steps` steps, the next input is a vector instead of the chosen token.

    "hidden" feeds the final hidden state back and emits no token. "soft" feeds the `top_k` likeliest tokens'
    embeddings, weighted by their probabilities at `temperature`, and emits the chosen token as usual.
    With a `function` of the final hidden state [hidden] and the logits [vocabulary], either kind feeds its result.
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

    def next_input(self, hidden: Tensor, logits: Tensor, checkpoint: Checkpoint) -> Tensor:
        """[1, hidden] fp32, from one row of a step's final hidden states and logits, which the next step overwrites."""
        if self.function is None and self.kind == "soft":
            return self.soft_input(logits[None], checkpoint)
        vector = hidden.to(torch.float32, copy=True)
        if self.function:
            vector = self.function(vector, logits.clone())
            if not isinstance(vector, Tensor) or vector.numel() != len(hidden):
                given = list(vector.shape) if isinstance(vector, Tensor) else type(vector).__name__
                raise ValueError(f"feedback's function must return a tensor of shape [{len(hidden)}], not {given}")
            vector = vector.detach().to(hidden.device, torch.float32, copy=True)
        return vector.reshape(1, -1)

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
