"""One generation's side of a feedback rule: at which steps to ask it, and what it has said."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from latentfuse.runtime.rules import NEVER, Rule


@dataclass(frozen=True)
class Answer:
    """A rule's, at a step that has not been read yet."""

    state: Tensor
    verdict: Callable[[], list[float]]  # waits for the device


class Feeder:
    """A step's number is that of the token that it emits. Silent steps come before those, and are not counted."""

    def __init__(self, rule: Rule | None, vocabulary: int) -> None:
        self._steps = 0 if rule is None or rule.silent else rule.steps
        self._until, self._vocabulary = rule.until if rule else None, vocabulary
        self._wake, self.cap = 0.0, NEVER
        self.state: Tensor | None = None  # on the device, after the last step that was launched
        self._read_state: Tensor | None = None  # after the last one that was read
        self.soft_steps: list[int] = []

    def plain_steps(self, step: int) -> float:
        """How many steps, from this one on, need not ask the rule."""
        # The last step of a rest is asked too. Its token may end the rule, and is read only after the next has begun.
        return math.inf if max(step, self._wake - 1) >= self._steps else max(self._wake - 1 - step, 0)

    def read(self, step: int, answer: Answer) -> tuple[int, bool]:
        """The step's token, and whether a vector was fed in its place."""
        token, soft, wake, cap = answer.verdict()
        if token >= self._vocabulary:
            raise ValueError(f"the feedback rule gave the token {token:.0f}, outside the vocabulary")
        self._wake, self.cap, self._read_state = max(self._wake, wake), min(self.cap, cap), answer.state
        if soft:
            self.soft_steps.append(step)
        return int(token), bool(soft)

    def note(self, token: int) -> None:
        """The token of a step at which the rule was not asked."""
        if token == self._until:
            self._wake = NEVER

    def keep(self, state: Tensor) -> None:
        """The state after a silent step, which is never read."""
        self.state = self._read_state = state

    def abandon_steps(self) -> None:
        self.state = self._read_state
