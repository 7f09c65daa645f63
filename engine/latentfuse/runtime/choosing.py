"""How a generation chooses its tokens and ends: a call's own options, checked, or else its question's."""

import math
import reprlib
from collections.abc import Callable, Sequence
from operator import index
from typing import Any

import numpy as np
from torch import Tensor

from latentfuse.question import Question
from latentfuse.runtime.endings import ThinkingBudget
from latentfuse.runtime.execute.batch import Sampling
from latentfuse.runtime.inputs import require_int
from latentfuse.text.chat import Chat

Process = Callable[[list[int], Tensor], None]


def sampling_for(asked: Question, vocabulary: int, key: int, **options: Any) -> Sampling:
    """`options` are `temperature`, `top_p`, `top_k` and `min_p`. One that is None is the question's."""
    chosen = {name: getattr(asked, name) if value is None else value for name, value in options.items()}
    temperature, top_p, min_p = chosen["temperature"], chosen["top_p"], chosen["min_p"]
    if min_p is None or not 0 <= min_p <= 1:
        raise ValueError(f"min_p must be from 0 to 1, not {min_p}")
    if temperature is None or not 0 <= temperature < math.inf:
        raise ValueError(f"temperature must be 0 (greedy) or a positive number, not {temperature}")
    if top_p is None or not 0 < top_p <= 1:
        raise ValueError(f"top_p must be above 0 and at most 1, not {top_p}")
    top_k = min(require_int("top_k", chosen["top_k"], 0), vocabulary)
    # Below this, dividing by the temperature overflows; the draw would be the argmax anyway.
    temperature = float(temperature) if temperature > 1e-12 else 0.0
    return Sampling(temperature, float(top_p), top_k, require_int("key", key, 0, 2**63 - 1), float(min_p))


def as_stop_ids(stop_ids: Any) -> frozenset[int]:
    try:
        return frozenset(map(index, stop_ids if np.iterable(stop_ids) else [stop_ids]))
    except TypeError:
        raise TypeError(f"stop_ids must be token ids, not {reprlib.repr(stop_ids)}") from None


def within_budget(
    process: Process | None, budget: float | None, chat: Chat, opening: str, begun: Sequence[int]
) -> Process | None:
    """`process`, and after it the edit that closes a thought."""
    if budget in (None, math.inf):
        return process
    close = ThinkingBudget(require_int("thinking_budget", budget, 0), chat, opening, begun)

    def both(tokens: list[int], logits: Tensor) -> None:
        if process:
            process(tokens.copy(), logits)
        close(tokens, logits)

    return both
