"""Runs feedback rules after a step: each rule once, for all of its generations, and on a GPU as a captured graph."""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from dataclasses import dataclass, field
from functools import cache, lru_cache, partial

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.decoder import Decoder
from latentfuse.runtime.execute.batch import RuleCall
from latentfuse.runtime.execute.pressure import is_out_of_memory
from latentfuse.runtime.execute.step import Mark, Step, to_device
from latentfuse.runtime.rules import NEVER, Rule
from latentfuse_kernels import Ops
from latentfuse_kernels.matrix import Matrix

ROWS = 128  # of one call; it holds a few [ROWS, vocabulary] tensors
GATHERED = 64  # a mix of more tokens than this is a product with the whole table
MOST_STATE = 15  # numbers in a rule's state
GRAPHS_KEPT = 64
Results = tuple[Tensor, Tensor, Tensor]  # inputs, states, and verdicts: a token, and `Fed`'s soft, wake and cap


@dataclass(frozen=True)
class Moment:
    """What a rule sees of R generations at one step. Nothing here gives a row bits that depend on the other rows."""

    ops: Ops
    table: Matrix  # the embeddings
    step: Tensor  # [R] fp32: how many steps each has had before this one
    token: Tensor  # [R] int64: the one that was chosen
    hidden: Tensor  # [R, hidden] fp32: the final hidden states
    logits: Tensor  # [R, vocabulary]
    state: tuple[Tensor, ...]  # [R] fp32 each
    _softmaxes: dict[float, tuple[Tensor, Tensor]] = field(default_factory=dict)

    def embed(self, tokens: Tensor | int) -> Tensor:
        """Their embeddings, in fp32."""
        ids = tokens if isinstance(tokens, Tensor) else self.token.new_full((1,), tokens)
        return self.table.rows(ids.clamp(0, len(self.table) - 1))

    def entropy(self, temperature: float = 1.0) -> Tensor:
        """[R], of the whole softmax."""
        return self._softmax(temperature)[1]

    def mix(self, top_k: int | None = None, temperature: float = 1.0) -> Tensor:
        """[R, hidden]: the embeddings of the likeliest tokens, or of all, weighted by their probabilities."""
        ops, table = self.ops, self.table
        if top_k is None or top_k >= self.logits.shape[1]:
            return ops.back_project(self._softmax(temperature)[0], table)
        logprobs, ids = ops.top_k(self.logits, top_k)
        shares = ops.softmax(logprobs, temperature)[0]
        if top_k > GATHERED:
            return ops.back_project(torch.zeros_like(self.logits).scatter_(1, ids.clamp(min=0).long(), shares), table)
        return (shares[..., None] * self.embed(ids)).cumsum(1)[:, -1]  # `sum` would add in an order that R decides

    def _softmax(self, temperature: float) -> tuple[Tensor, Tensor]:
        if temperature not in self._softmaxes:
            self._softmaxes[temperature] = self.ops.softmax(self.logits, temperature)
        return self._softmaxes[temperature]


class _Inputs:
    """The static buffers from which rules read.

    A generation's state is a row of `states`: the step at which its rule wakes, and then the rule's own numbers.
    """

    def __init__(self, decoder: Decoder, ops: Ops) -> None:
        self.ops, self.table = ops, decoder.weights.embedding
        zeros = partial(torch.zeros, dtype=torch.float32, device=self.table.device)
        self.steps, self.tokens, self.hidden = zeros(ROWS), zeros(ROWS).long(), zeros(ROWS, decoder.spec.hidden)
        self.logits = self.steps.new_empty(ROWS, decoder.spec.vocabulary)
        self.states, self.first_state = zeros(ROWS, 1 + MOST_STATE), zeros(1, 1 + MOST_STATE)

    def fill(self, calls: list[RuleCall], step: Step) -> None:
        count, places = len(calls), np.array([(it.row, it.output, it.step) for it in calls], np.int64).T.copy()
        rows, outputs, steps = to_device(places, self.steps.device)
        self.steps[:count], self.tokens[:count], self.hidden[:count] = steps, step.tokens[outputs], step.hidden[rows]
        torch.index_select(step.logits, 0, outputs, out=self.logits[:count])
        torch.cat([self.first_state if it.state is None else it.state for it in calls], out=self.states[:count])

    def apply(self, rule: Rule, rows: int) -> Results:
        step, chosen, states = self.steps[:rows], self.tokens[:rows], self.states[:rows].clone()
        wake, *own = states[:, : 1 + rule.state_size].unbind(1)
        now = Moment(self.ops, self.table, step, chosen, self.hidden[:rows], self.logits[:rows], tuple(own))
        fed = rule.next(now)
        # The host learns of a rest one step late, so the rule can be asked during one. Its answer then does not count.
        awake = step >= wake
        token, soft = chosen if fed.token is None else fed.token.where(awake, chosen), awake & fed.soft
        resting = wake if rule.until is None else wake.masked_fill(chosen == rule.until, NEVER)
        wake = torch.where(awake, fed.wake, resting)
        columns = [wake, *(torch.where(awake, new, old) for new, old in zip(fed.state, own, strict=True))]
        states[:, : len(columns)] = torch.stack(columns, 1)
        verdicts = [token.float(), soft.float(), wake, torch.where(awake, fed.cap, torch.full_like(step, NEVER))]
        return fed.vector.float().where(soft[:, None], now.embed(token)), states, torch.stack(verdicts, 1)


class FeedbackRunner:
    def __init__(self, decoder: Decoder, ops: Ops) -> None:
        self._ops = ops
        self._inputs = inputs = cache(partial(_Inputs, decoder, ops))  # most runs never need them
        self._graph = lru_cache(GRAPHS_KEPT)(lambda rule, rows: ops.capture_apart(partial(inputs().apply, rule, rows)))

    def run(self, calls: Sequence[RuleCall], step: Step) -> None:
        """After the step's tokens have been picked. Nothing here waits for the device."""
        groups: defaultdict[Hashable, list[RuleCall]] = defaultdict(list)
        for call in calls:
            groups[call.rule if call.rule.shared else id(call)].append(call)
        for part in (group[at : at + ROWS] for group in groups.values() for at in range(0, len(group), ROWS)):
            try:
                self._run(part, step)
            except Exception as error:
                if is_out_of_memory(error):
                    raise
                for call in part:
                    call.fail(error)

    def _run(self, calls: list[RuleCall], step: Step) -> None:
        rule, count, inputs = calls[0].rule, len(calls), self._inputs()
        inputs.fill(calls, step)
        results = self._graph(rule, self._ops.bucket(count, count)[0])() if rule.shared else inputs.apply(rule, count)
        vectors, states, verdicts = (it[:count].clone() for it in results)  # the next call overwrites them
        verdicts, copied = verdicts.to("cpu", non_blocking=verdicts.is_cuda), Mark(vectors.device)

        def verdict(number: int) -> list[float]:
            copied.wait()
            return verdicts[number].tolist()

        for number, (call, vector, state) in enumerate(zip(calls, vectors.split(1), states.split(1), strict=True)):
            call.feed(vector, state, partial(verdict, number))
