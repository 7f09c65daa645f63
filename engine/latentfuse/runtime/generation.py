"""The request that continues a context token by token, verifying drafts as it goes."""

from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import groupby
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import FinishReason, Output
from latentfuse.runtime.batch import Batch, Sampling
from latentfuse.runtime.context import Context, Inputs
from latentfuse.runtime.drafts import Notes, Reader
from latentfuse.runtime.requests import Request
from latentfuse.runtime.step import Step
from latentfuse.runtime.tree import Tree

SLOT_RUN = 16  # slots are taken in runs, so that a sequence's KV stays close together
# Slots kept free for each running answer. Fewer admit answers that are then preempted and computed again: for
# answers of about 270 tokens in a full pool, 16 cost 15 to 24% more rows, and this many 2 to 4%.
GROWTH = 96
# A plain step makes few objects that outlive it. Hundreds of sequences would otherwise set off a full garbage
# collection every few seconds, and with torch and transformers imported, each one stalls a GPU for 0.4 s.
NO_DRAFT = Tree()
Row = int | Tensor  # a token, or a [1, hidden] vector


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


@dataclass(frozen=True)
class Decoding:
    max_new_tokens: int
    stop_ids: frozenset[int]
    sampling: Sampling
    hidden_states: int = 0
    keep_context: bool = False
    feedback: Feedback | None = None
    process: Callable[[list[int], Tensor], None] | None = None  # edits a row of logits, given the tokens so far
    on_tokens: Callable[[list[int]], None] | None = None
    has_ended: Callable[[list[int]], bool] | None = None  # a stop that depends on more than the last token

    @property
    def silent_steps(self) -> int:
        return self.feedback.steps if self.feedback and self.feedback.kind == "hidden" else 0


@dataclass(slots=True)
class _Ticket:
    """Its part in a step whose tokens have not been read yet."""

    first_row: int
    first_output: int
    tree: Tree
    slots: Sequence[int]  # of the tree's rows
    feeds_vector: bool
    step: Step | None = None
    hidden: Tensor | None = None


class Generate(Request[Output]):
    """It owns the prompt's last row too, so it gets the first logits however the prompt was computed."""

    phase = "generate"

    def __init__(self, prompt: Context, decoding: Decoding, checkpoint: Checkpoint, notes: Notes) -> None:
        super().__init__(prompt.cut(len(prompt) - 1))
        self.prompt, self.decoding, self.notes, self._checkpoint = prompt, decoding, notes, checkpoint
        self.token_ids: list[int] = []
        self.draft = NO_DRAFT
        self.reader: Reader | None = None  # the speculator's, once it drafts for this request
        last = prompt.last_input()
        self._inputs: list[Row] = [last if isinstance(last, Tensor) else last[0]]  # its own rows
        self._computed = 0  # of them; one more than there are while a token is fed on the device
        self._spare: list[int] = []
        self._tickets: deque[_Ticket] = deque()
        self._hidden: list[Tensor] = []
        self._steps = 0
        self.reserve = 1

    @property
    def draft_room(self) -> int:
        """How deep a draft for the next step can be. Valid once all steps are read."""
        settled = self._computed == len(self._inputs) - 1 and not self._unfilled and not self._feeds_vector()
        return self.decoding.max_new_tokens - len(self.token_ids) - 1 if settled and self.token_ids else 0

    def admit(self, headroom: int) -> bool:
        self.reserve = len(self._inputs)
        if not super().admit(headroom):
            return False
        most = self.decoding.max_new_tokens + self.decoding.silent_steps
        self._table = np.concatenate([self._table, np.zeros(most, np.int32)])
        return True

    def forget(self) -> list[int]:
        start = len(self.context)
        slots = self._table[start : start + self._computed].tolist() + self._spare
        for ticket in self._tickets:
            slots, ticket.slots = [*slots, *ticket.slots], ()
        self._computed, self._spare = 0, []
        return slots

    def abandon_steps(self) -> None:
        """Fall back to what is known on the host, after an interruption."""
        self._tickets.clear()
        del self._inputs[1 + self.decoding.silent_steps + len(self.token_ids) :]

    def rows_wanted(self) -> int:
        return super().rows_wanted() + max(len(self._inputs) - self._computed, 1)

    def growth(self) -> int:
        lost = max(len(self._inputs) - 1 - self._computed, 0)  # rows to compute again after a preemption
        return lost + min(self.decoding.max_new_tokens - len(self.token_ids), GROWTH)

    def _feeds_vector(self) -> bool:
        return self.decoding.feedback is not None and len(self._inputs) <= self.decoding.feedback.steps

    def _next_slots(self, count: int) -> list[int] | None:
        missing = count - len(self._spare)
        if missing > 0:
            roomy = self.cache.free >= 4 * SLOT_RUN
            slots = self.cache.take(max(missing, SLOT_RUN) if roomy else missing)
            if slots is None:
                return None
            self._spare += slots.tolist()
        taken, self._spare = self._spare[:count], self._spare[count:]
        return taken

    def _schedule_own(self, batch: Batch) -> bool:
        tree, self.draft = self.draft, NO_DRAFT
        if len(self.token_ids) + len(self._tickets) >= self.decoding.max_new_tokens or not batch.output_room:
            return True
        if self._tickets and self.decoding.process:  # it needs the token on the host
            return True
        count = min(max(len(self._inputs) - self._computed, 1), batch.room)
        slots = self._next_slots(count)
        if slots is None:
            return False
        start = len(self.context) + self._computed
        self._table[start : start + count] = slots
        if self._computed == len(self._inputs):
            batch.fed.append((len(batch), self._tickets[-1].first_output))
        rows = self._inputs[self._computed : self._computed + count] or [0]
        for offset, inputs in _runs(rows):
            batch.add(inputs, self._table[: start + offset + len(inputs)])
        self._computed += count
        if self._computed >= len(self._inputs):
            self._schedule_outputs(batch, tree)
        return True

    def _schedule_outputs(self, batch: Batch, tree: Tree) -> None:
        """The row just added is the tree's root. Each branch below it attends to its own ancestors."""
        slots = self._next_slots(len(tree)) if tree.tokens and len(tree) < batch.output_room else None
        tree = tree if slots else NO_DRAFT
        ticket = _Ticket(len(batch) - 1, len(batch.outputs), tree, slots or (), self._feeds_vector())
        batch.outputs.append(ticket.first_row)
        if slots:
            self._schedule_draft(batch, tree, slots)
        if self.decoding.sampling.temperature > 0:
            drawn = len(self.token_ids) + len(self._tickets)
            for output, depth in enumerate([0, *tree.depths], ticket.first_output):
                batch.draws.append((output, self.decoding.sampling, drawn + depth))
        batch.picks = True
        self._tickets.append(ticket)

    def _schedule_draft(self, batch: Batch, tree: Tree, slots: list[int]) -> None:
        trunk = self._table[: len(self.context) + self._computed]
        for first, last in tree.branches():
            path, tokens = np.array([slots[node] for node in tree.path(last)], np.int32), tree.tokens[first : last + 1]
            # In depth-first order, the previous row has all of this branch's ancestors.
            batch.add(tokens, np.concatenate([trunk, path]), len(tokens), shared=len(trunk) + tree.depths[first] - 1)
        batch.drafted = True

    def launched(self, step: Step | None) -> None:
        if step is None or not self._tickets or self._tickets[-1].step is not None:
            return
        ticket, decoding = self._tickets[-1], self.decoding
        ticket.step = step
        if len(self._inputs) <= decoding.silent_steps:
            self._inputs.append(step.hidden[ticket.first_row : ticket.first_row + 1].to(torch.float32, copy=True))
            self._tickets.pop()
            return
        if len(self._hidden) < decoding.hidden_states:
            ticket.hidden = step.hidden[ticket.first_row : ticket.first_row + 1 + len(ticket.tree)].clone()
        if decoding.process:
            self._process(decoding.process, ticket, step)
        if ticket.feeds_vector:
            assert decoding.feedback is not None
            logits = step.logits[ticket.first_output : ticket.first_output + 1]
            logprobs, ids = self._checkpoint.ops.top_k(logits, min(decoding.feedback.top_k, logits.shape[1]))
            embeddings = self._checkpoint.embed(ids[0].clamp(min=0)).float()
            weights = (logprobs[0] / decoding.feedback.temperature).softmax(0)
            self._inputs.append((weights[:, None] * embeddings).sum(0, keepdim=True))

    def _process(self, process: Callable[[list[int], Tensor], None], ticket: _Ticket, step: Step) -> None:
        """Call the hook once for each token of the answer, in order, and so never for a draft that is rejected."""
        tokens, node = self.token_ids.copy(), -1
        while True:
            output = ticket.first_output + 1 + node
            process(tokens.copy(), step.logits[output])
            if node not in ticket.tree.parents:
                return
            tokens.append(step.peek(output, self.decoding.sampling, len(tokens)))
            child = ticket.tree.child(node, tokens[-1])
            if child is None or self._finish_reason(tokens):
                return
            node = child

    def read(self, step: Step) -> tuple[int, Tree, int] | None:
        """Accept the step's tokens. If it had a part in it, returns its first output, its tree and their count."""
        if self.done or not self._tickets or self._tickets[0].step is not step:
            return None
        ticket, picked = self._tickets.popleft(), step.picks.tokens
        self._steps += 1
        node, finish = -1, None
        while True:
            token = picked[ticket.first_output + 1 + node]
            if token < 0:
                cause = "a NaN among the input vectors, or float16 overflow (use bfloat16)"
                finish = FloatingPointError(f"logits for new token {len(self.token_ids)} are not finite: {cause}")
                break
            self.token_ids.append(token)
            if not ticket.feeds_vector:
                self._inputs.append(token)
            if ticket.hidden is not None and len(self._hidden) < self.decoding.hidden_states:
                self._hidden.append(ticket.hidden[1 + node])
            child = ticket.tree.child(node, token) if ticket.tree.tokens else None
            if child is None or self._finish_reason(self.token_ids):
                break
            node = child
            self._table[len(self.context) + self._computed] = ticket.slots[node]
            self._computed += 1
        accepted = ticket.tree.path(node)
        if ticket.slots:
            self._spare[:0] = [slot for index, slot in enumerate(ticket.slots) if index not in accepted]
        if finish is not None:
            self.finish(finish)
        elif reason := self._finish_reason(self.token_ids):
            self.finish(self._output(reason))
        elif self.decoding.on_tokens:
            self.decoding.on_tokens(self.token_ids)
        return None if finish else (ticket.first_output, ticket.tree, len(accepted) + 1)

    def _finish_reason(self, tokens: list[int]) -> FinishReason | None:
        decoding = self.decoding
        if tokens[-1] in decoding.stop_ids or (decoding.has_ended and decoding.has_ended(tokens)):
            return "stop"
        return "length" if len(tokens) >= decoding.max_new_tokens else None

    def _output(self, reason: FinishReason) -> Output:
        text = self._checkpoint.chat.decode(self.token_ids[:-1] if reason == "stop" else self.token_ids)
        hidden = torch.stack(self._hidden).float() if self._hidden else None
        context = self._hand_over() if self.decoding.keep_context else None
        return Output(self.token_ids, text, reason, self._steps, hidden, context)

    def _hand_over(self) -> Context:
        """The prompt and its new rows as a context, which takes over the slots that are computed."""
        start, context = len(self.context), self.context
        rows = self._inputs[: 1 + self.decoding.silent_steps + len(self.token_ids)]
        kept = min(self._computed, len(rows))
        slots = self._table[start : start + self._computed].copy()
        self._spare += slots[kept:].tolist()
        self._computed = 0
        for offset, inputs in _runs(rows):
            context = Context(self.cache, inputs, context)
            if offset < kept:
                self.cache.adopt(context.residence, slots[offset : min(offset + len(inputs), kept)])
        return context


def _runs(rows: list[Row]) -> list[tuple[int, Inputs]]:
    """Single rows joined into runs of tokens and runs of vectors, each with its offset."""
    if len(rows) == 1:
        return [(0, [rows[0]] if isinstance(rows[0], int) else rows[0])]
    runs: list[tuple[int, Inputs]] = []
    offset = 0
    for kind, group in groupby(rows, type):
        run: list[Any] = list(group)
        runs.append((offset, run if kind is int else torch.cat(run)))
        offset += len(run)
    return runs
