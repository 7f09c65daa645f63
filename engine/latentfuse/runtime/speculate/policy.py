"""Decides how many draft rows a step is worth, from what steps cost and how well drafts have done."""

import time
from collections.abc import Iterator, Mapping, Sequence
from heapq import merge
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.speculate.costs import ModelledCosts, StepCosts
from latentfuse.runtime.speculate.drafter import Drafter, Generation, Verified
from latentfuse.runtime.speculate.tree import Tree
from latentfuse_kernels import Ops

MAX_DRAFT = 15  # for one sequence, so that 16 rows are verified
MAX_VERIFIED_ROWS = 256  # past this, a row costs its arithmetic on every device
# Drafting runs on credit, counted in plain steps: what it saves is paid in, and what it wastes is paid out.
# While in debt it rests, and each plain step then pays a little in. That bounds the loss on any text.
FIRST_CREDIT, MAX_CREDIT, MAX_DEBT, ALLOWANCE = 1.0, 8.0, 1.0, 0.01


class Speculator:
    """Where a row's rounding depends on the size of its step, drafts must not make results depend on timing. So they
    then stay within the sizes that round alike, do not hasten a waiting request's turn, and are not sized by a clock.
    """

    def __init__(self, drafter: Drafter, ops: Ops) -> None:
        self.drafter, self._invariant = drafter, ops.invariant_rows is None
        self._max_rows = ops.invariant_rows or MAX_VERIFIED_ROWS
        self.costs: Any = (StepCosts if self._invariant else ModelledCosts)(lambda rows: ops.bucket(rows, rows)[0])
        self._unlearnt: WeakKeyDictionary[Generation, Verified] = WeakKeyDictionary()  # or it would keep KV alive
        self.restart()

    def restart(self) -> None:
        """Forget how well drafts did, as the next text may be of another kind."""
        self._credit = FIRST_CREDIT
        self._accepted = self._expected = 4.0  # running sums, whose ratio corrects the drafts' stated chances
        self._attempt: tuple[int, float] | None = None  # the rows of a plain step, and the tokens expected beyond it
        self._drafted_step: Step | None = None
        self._spent = 0.0  # host seconds not yet paid for

    def should_draft(self, plain_rows: int, generations: int, others_wait: bool) -> bool:
        """Whether a draft might pay. If not, a GPU's step need not wait for the tokens of the one before."""
        self._plain, self._most = plain_rows, min(self._max_rows - plain_rows, MAX_DRAFT * generations)
        if self._credit < 0 or not self.costs or self._most < 1 or plain_rows > MAX_VERIFIED_ROWS // 2:
            return False
        if others_wait and not self._invariant:
            return False
        plain_cost = self.costs(plain_rows)
        extras = {min(self._most, 2**power) for power in range(max(plain_rows.bit_length() - 2, 0), 9)}
        row_cost = min((self.costs(plain_rows + extra) - plain_cost) / extra for extra in extras)
        self._least_chance = max(0.02, row_cost * plain_rows / plain_cost)  # at which a row pays for itself
        return self._least_chance < 0.8

    def draft(self, depths: Mapping[Generation, int]) -> dict[Generation, Tree]:
        """The trees, of at most these depths, that together give the most expected tokens a second."""
        began, generations = time.perf_counter(), list(depths)
        trust = min(self._accepted / self._expected, 1.0)

        def proposals(index: int, generation: Generation) -> Iterator[tuple[float, int, int, int]]:
            proposed = self.drafter.propose(generation, depths[generation], self._least_chance / trust)
            return ((-chance, index, parent, token) for chance, parent, token in islice(proposed, MAX_DRAFT))

        nodes = list(islice(merge(*map(proposals, range(len(generations)), generations)), self._most))
        best_rate, count, expected, best_expected = self._plain / self.costs(self._plain), 0, 0.0, 0.0
        for size, node in enumerate(nodes, 1):
            expected -= node[0]
            rate = (self._plain + trust * expected) / self.costs(self._plain + size)
            if rate > best_rate:
                best_rate, count, best_expected = rate, size, expected
        chosen: dict[int, list[tuple[int, int]]] = {}
        for _, index, parent, token in nodes[:count]:
            chosen.setdefault(index, []).append((parent, token))
        trees = {generations[index]: Tree.of(pairs) for index, pairs in chosen.items()}
        self._attempt = self._plain, best_expected
        self._spent += time.perf_counter() - began
        return trees

    def launched(self, step: Step | None, running: Sequence[Generation]) -> None:
        """After `draft`: let the drafter learn while a GPU is busy with `step`, which hides the time."""
        began = time.perf_counter()
        if step:  # a GPU stood still meanwhile, as it would not have for a plain step
            self._spent += step.staging_seconds
        self.drafter.learn(running, self._unlearnt)
        self._unlearnt.clear()
        hidden = self.costs(step.rows) if step and step.logits.is_cuda else 0.0
        self._spent += max(time.perf_counter() - began - hidden, 0.0)
        self._drafted_step = step

    def settle(self, step: Step, verified: Mapping[Generation, Verified]) -> None:
        """Note what a step cost, and pay for its drafts with the tokens that they gained."""
        if step.rows == sum(1 + len(part.tree) for part in verified.values()):
            self.costs.record(step.rows, step.ended.since(step.began))
        if self._attempt is None or step is not self._drafted_step:
            self._credit = min(self._credit + ALLOWANCE, max(self._credit, FIRST_CREDIT))
            return
        (plain, expected), self._attempt, self._drafted_step = self._attempt, None, None
        accepted = sum(len(generation.token_ids) - part.known - 1 for generation, part in verified.items())
        self._accepted, self._expected = (
            0.97 * self._accepted + accepted + 0.01,
            0.97 * self._expected + expected + 0.01,
        )
        spent = self._spent if self._invariant else ModelledCosts.drafting
        cost = (self.costs(step.rows) + spent) / self.costs(plain)
        # One stall, such as a garbage collection, must not end drafting for good.
        self._credit = min(max(self._credit + ALLOWANCE + 1 + accepted / plain - cost, -MAX_DEBT), MAX_CREDIT)
        self._spent = 0.0
        self._unlearnt.update(verified)
