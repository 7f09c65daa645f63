"""Rules that choose a generation's next input on the device. No torch here, so that a method's file can define one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse.runtime.execute.feedback import Moment

NEVER = math.inf


@dataclass(frozen=True)
class Fed:
    """A rule's answer for R generations. Each field but `vector` and `state` is [R], or one value for all."""

    vector: Tensor  # [R, hidden]
    soft: Tensor | bool = True  # whether the next input is `vector`, and not the token
    state: tuple[Tensor, ...] = ()  # [R] each, for the rule's next call
    wake: Tensor | float = 0  # the steps before this one are ordinary, and may be drafted: the rule rests
    token: Tensor | None = None  # emitted in place of the one that was chosen
    cap: Tensor | float = NEVER  # the answer ends once it has this many tokens


class Rule:
    """Generations with equal rules share each call, so a rule is a frozen dataclass.

    On a GPU `next` is captured in a CUDA graph. It must therefore have no effects, and read no tensor's values.
    """

    steps: float  # it is asked at this many steps at most, the first ones
    silent = False  # those steps emit no token, and always feed the vector
    state_size = 0  # numbers that each generation carries from call to call; they start at 0
    until: int | None = None  # a token that, if chosen while the rule rests, makes it rest for good
    shared = True  # otherwise it is called for each generation alone, and is not captured

    def next(self, now: Moment) -> Fed:
        raise NotImplementedError
