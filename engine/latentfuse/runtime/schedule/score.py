"""The request that runs candidates after one context, and reduces their logits on the device."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.kv.allocator import NO_SLOTS
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.kv.edits import Edit, Site, select_rows
from latentfuse.runtime.schedule.request import Request
from latentfuse_kernels.arguments import Ints


@dataclass(frozen=True)
class Scores:
    """What the model predicts at each of the n positions of G candidates.

    On a GPU the tensors may still be being computed, and reading a value waits for them.

    Attributes:
        top_logprobs: `[G, n, top_k]` log-probabilities of the likeliest next tokens, the highest first.
        top_ids: `[G, n, top_k]` ids of those tokens.
        logits: `[G, n, vocabulary]`, if asked for.
        hidden_states: `[G, n, hidden]` final hidden states, if asked for.
        readings: A `[G, positions, hidden]` tensor for each tap that reads.
    """

    top_logprobs: Tensor
    top_ids: Tensor
    logits: Tensor | None = None
    hidden_states: Tensor | None = None
    readings: tuple[Tensor, ...] = ()

    @property
    def confidence(self) -> Tensor:
        """LTPO's reward, `[G]`: minus the mean of `top_logprobs`. It rises as probability gathers on one token."""
        return -self.top_logprobs.mean((1, 2))


@dataclass(frozen=True)
class Candidates:
    """G continuations of one context, and the taps on their rows."""

    rows: Tensor  # [G, n, hidden] fp32
    edits: tuple[Edit, ...] = ()  # here their vectors may have a first axis of G, for a set to each candidate
    reads: tuple[Site, ...] = ()

    def edits_of(self, candidate: int) -> Sequence[Edit]:
        return [replace(it, vectors=it.vectors[candidate]) if it.vectors.ndim == 3 else it for it in self.edits]


class Score(Request[Scores]):
    """Candidates continue one context side by side, each in slots of its own for as long as its rows run."""

    phase = "score"

    def __init__(self, context: Context, candidates: Candidates, top_k: int, logits: bool, hidden_states: bool) -> None:
        super().__init__(context)
        self._candidates, self._top_k, self._logits, self._hidden_states = candidates, top_k, logits, hidden_states
        count, self.reserve, _ = candidates.rows.shape
        self._total = count * self.reserve
        self._held: list[Ints] = []
        self.forget()

    def forget(self) -> Ints:
        slots, self._held = np.concatenate([NO_SLOTS, *self._held]), []
        self._scheduled = self._collected = 0  # rows, candidate by candidate
        self._parts: list[dict[str | int, Tensor]] = []  # of each step: its rows of each field, and of each point read
        return slots

    def rows_wanted(self) -> int:
        return super().rows_wanted() + self._total - self._scheduled

    def _schedule_own(self, batch: Batch) -> bool:
        if self._scheduled % self.reserve == 0 and not self._catch_up(batch, self._table):
            return True
        candidates, self._first_row, self._first_output = self._candidates, len(batch), len(batch.outputs)
        while batch.output_room and self._scheduled < self._total:
            number, first = divmod(self._scheduled, self.reserve)
            if first == 0:
                if not self._has_state(self._table):
                    break
                if not self.allocator.has_room(self.reserve):
                    return self._scheduled > self._collected
                self._held.append(self._take(self.reserve))
            last = min(self.reserve, first + batch.output_room)
            table = np.concatenate([self._table, self._held[-1][:last]])
            inputs, edits = candidates.rows[number, first:last], candidates.edits_of(number)
            self._add(batch, inputs, table, edits, last - first, advances=last < self.reserve)
            for site in candidates.reads:
                batch.taps.read(site.point)
            self._scheduled += last - first
        return True

    def launched(self, step: Step | None) -> None:
        count, self._collected = self._scheduled - self._collected, self._scheduled
        if step is None or not count:
            return
        rows, outputs = (slice(first, first + count) for first in (self._first_row, self._first_output))
        logprobs, ids = step.top(self._top_k)
        wanted: dict[str | int, Tensor] = {site.point: step.stream(site.point)[rows] for site in self._candidates.reads}
        if self._logits:
            wanted["logits"] = step.logits[outputs]
        if self._hidden_states:
            wanted["hidden_states"] = step.hidden[rows]
        part = {name: it.to(torch.float32, copy=True) for name, it in wanted.items()}
        part["top_logprobs"], part["top_ids"] = logprobs[outputs], ids[outputs]
        self._parts.append(part)
        # The device runs steps in order, so the next one can already have the finished candidates' slots.
        while len(self._held) > (self._scheduled % self.reserve > 0):
            self.allocator.give(self._held.pop(0))
        if self._scheduled == self._total:
            self.finish(self._scores())

    def _scores(self) -> Scores:
        first, *later = self._parts
        joined = {name: torch.cat([part[name] for part in self._parts]) for name in first} if later else first
        shaped = {name: rows.unflatten(0, (-1, self.reserve)) for name, rows in joined.items()}
        reads, start = self._candidates.reads, len(self.context)
        readings = tuple(select_rows(shaped[site.point], site.positions, -start) for site in reads)
        return Scores(**{name: it for name, it in shaped.items() if isinstance(name, str)}, readings=readings)
