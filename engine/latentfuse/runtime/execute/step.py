"""A launched step: its results on the device, and the way back to the host."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.execute.batch import Sampling
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Draws, Layout


def to_device(array: np.ndarray, device: torch.device, out: Tensor | None = None) -> Tensor:
    """Upload without waiting for the device, which a copy from pageable memory would."""
    host = torch.from_numpy(array)
    if device.type == "cuda":
        host = host.pin_memory()
    return host.to(device, non_blocking=device.type == "cuda") if out is None else out.copy_(host, non_blocking=True)


class Mark:
    """A point in the device's queue of work."""

    def __init__(self, device: torch.device) -> None:
        self.host_time = time.perf_counter()
        self._event: Any = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event:
            self._event.record()

    def wait(self) -> None:
        if self._event:
            self._event.synchronize()

    def since(self, earlier: "Mark") -> float:
        """Seconds on the device. Waits for it."""
        self.wait()
        return earlier._event.elapsed_time(self._event) / 1e3 if earlier._event else self.host_time - earlier.host_time


@dataclass(frozen=True)
class Picks:
    """What a step chose, and its likeliest alternatives, for each output row."""

    tokens: list[int]  # -1 where the logits are not finite
    top_ids: Tensor
    top_logprobs: Tensor


class Step:
    """Its tensors last only until the next step is launched. `top` and `picks` give lasting copies."""

    def __init__(
        self,
        ops: Ops,
        streams: dict[int, Tensor],
        logits: Tensor,
        rows: int,
        began: Mark,
        staging_seconds: float,
        unpack: Callable[[], tuple[Layout, Any]],
    ) -> None:
        self.stream = streams.__getitem__  # [rows, hidden] at a point that was read
        self.hidden = streams[max(streams)]  # the final hidden states, which every step has
        self.logits = logits  # [outputs, vocabulary]
        self.rows = rows
        self.began, self.staging_seconds = began, staging_seconds
        self.ended = Mark(logits.device)
        self._ops, self._unpack = ops, unpack
        self._tops: dict[int, tuple[Tensor, Tensor]] = {}

    @property
    def layout(self) -> Layout:
        return self._unpack()[0]

    def top(self, k: int) -> tuple[Tensor, Tensor]:
        """`Ops.top_k` for every output, computed once for all the requests that ask."""
        if k not in self._tops:
            self._tops[k] = self._ops.top_k(self.logits, k)
        return self._tops[k]

    def pick(self, draws: list[tuple[int, Sampling, int]], alternatives: int, relative: bool = False) -> None:
        """Choose every output's token on the device, and start copying them back with the likeliest alternatives.

        With `relative`, every row is an output, and its position is added to its draw's counter.
        """
        device, offsets = self.logits.device, self.layout.positions[: self.rows] if relative and draws else None
        # Not `top`, whose result may be from before a request edited its logits.
        logprobs, ids = self._ops.top_k(self.logits, min(alternatives, self.logits.shape[1]))
        self.tokens = ids[:, 0]
        if len(draws) == len(self.logits):
            self.tokens = self._sample(self.logits, draws, offsets)
        elif draws:
            rows = to_device(np.array([row for row, _, _ in draws], np.int64), device)
            drawn = self._sample(self.logits[rows], draws, None if offsets is None else offsets[rows])
            self.tokens = self.tokens.index_copy(0, rows, drawn)
        self._copies = [t.to("cpu", non_blocking=device.type == "cuda") for t in (self.tokens, ids, logprobs)]
        self.ended = Mark(device)

    def peek(self, output: int, sampling: Sampling, counter: int) -> int:
        """The token that `pick` will choose for one output. Waits for the device."""
        row = self.logits[output : output + 1]
        return int(self._sample(row, [(0, sampling, counter)]) if sampling.temperature else self._ops.top_k(row, 1)[1])

    def _sample(self, logits: Tensor, draws: list[tuple[int, Sampling, int]], offsets: Tensor | None = None) -> Tensor:
        keys = to_device(np.array([how.key for _, how, _ in draws], np.int64), logits.device)
        ints = to_device(np.array([[at, how.top_k] for _, how, at in draws], np.int32).T.copy(), logits.device)
        reals = np.array([[how.temperature, how.top_p] for _, how, _ in draws], np.float32).T.copy()
        temperature, top_p = to_device(reals, logits.device)
        drawn = Draws(keys, ints[0] if offsets is None else ints[0] + offsets, temperature, ints[1], top_p)
        tokens = self._ops.sample(logits, drawn)
        if not any(how.min_p for _, how, _ in draws):
            return tokens
        # Every filter keeps the likeliest tokens. So if min_p rules the drawn one out, it is the strictest of them,
        # and the same noise picks the right token from those that it keeps.
        gaps = [how.temperature * math.log(how.min_p) if how.min_p else -math.inf for _, how, _ in draws]
        below = logits < logits.amax(1, keepdim=True) + to_device(np.array(gaps, np.float32), logits.device)[:, None]
        again = self._ops.sample(logits.masked_fill(below, -math.inf), replace(drawn, top_p=torch.ones_like(top_p)))
        return again.where(below.gather(1, tokens.clamp(min=0).long()[:, None])[:, 0], tokens)

    @cached_property
    def picks(self) -> Picks:
        """Waits for the device."""
        self.ended.wait()
        return Picks(self._copies[0].tolist(), *self._copies[1:])
