"""Decides how many draft rows a step is worth, from what steps cost and how well drafts have done."""

import time
from collections.abc import Iterator, Mapping, Sequence
from heapq import merge
from itertools import islice
from typing import Any
from weakref import WeakKeyDictionary

from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.speculate.costs import Account, ModelledCosts, RunningRatio, costs_for
from latentfuse.runtime.speculate.drafter import Drafter, Generation, Prices, Verified
from latentfuse.runtime.speculate.tree import Tree
from latentfuse_kernels import Ops

MAX_VERIFIED_ROWS = 256  # past this, a row costs its arithmetic on every device


class Speculator:
    """Where a row's rounding depends on the size of its step, drafts must not make results depend on timing. So they
    then stay within the sizes that round alike, do not hasten a waiting request's turn, and are not sized by a clock.
    """

    def __init__(self, drafter: Drafter, ops: Ops) -> None:
        self.drafter, self._invariant = drafter, ops.invariant_rows is None
        self._max_rows = ops.invariant_rows or MAX_VERIFIED_ROWS
        self.costs: Any = costs_for(ops)
        self._unlearnt: WeakKeyDictionary[Generation, Verified] = WeakKeyDictionary()  # or it would keep KV alive
        self.restart()

    def restart(self) -> None:
        """Forget how well drafts did, as the next text may be of another kind."""
        self._account = Account()
        # Tokens accepted over tokens expected, without a model and with one. It corrects the drafts' stated chances.
        self._trust = RunningRatio(), RunningRatio()
        self._speed_up = RunningRatio()
        self._attempt: tuple[int, float] | None = None  # the rows of a plain step, and the tokens expected beyond it
        self._drafted_step: Step | None = None
        self._spent = 0.0  # host seconds not yet paid for
        self._prepared: float | None = None  # the cost of the drafter's own model, for which it keeps its own account

    def should_draft(self, plain_rows: int, generations: int, others_wait: bool) -> bool:
        """Whether a draft might pay. If not, a GPU's step need not wait for the tokens of the one before."""
        self._plain, most = plain_rows, min(self._max_rows - plain_rows, self.drafter.most_nodes * generations)
        if self._account.in_debt or not self.costs or most < 1 or plain_rows > MAX_VERIFIED_ROWS // 2:
            return False
        if others_wait and not self._invariant:
            return False
        plain_cost = self.costs(plain_rows)
        extras = {min(most, 2**power) for power in range(max(plain_rows.bit_length() - 2, 0), 9)}
        row_cost = min((self.costs(plain_rows + extra) - plain_cost) / extra for extra in extras)
        self._least_chance = max(0.02, row_cost * plain_rows / plain_cost)  # at which a row pays for itself
        return self._least_chance < 0.8

    def draft(self, depths: Mapping[Generation, int]) -> dict[Generation, Tree]:
        """The trees, of at most these depths, that together give the most expected tokens a second."""
        generations, plain_cost = list(depths), self.costs(self._plain)
        token, few = plain_cost / self._plain / max(float(self._speed_up), 1.0), 4 * max(len(generations), 1)
        row = (self.costs(self._plain + few) - plain_cost) / few
        prices = Prices(plain_cost, token, row, self._least_chance / min(float(self._trust[False]), 1.0))
        self._prepared = self.drafter.prepare(depths, prices)
        began, trust = time.perf_counter(), min(float(self._trust[self._prepared is not None]), 1.0)

        def proposals(index: int, generation: Generation) -> Iterator[tuple[float, int, int, int]]:
            proposed = self.drafter.propose(generation, depths[generation], self._least_chance / trust)
            return ((-chance, index, up, path[-1]) for chance, up, path in islice(proposed, self.drafter.most_nodes))

        nodes = list(islice(merge(*map(proposals, range(len(generations)), generations)), self._max_rows - self._plain))
        best_saving, count, expected, best_expected = 0.0, 0, 0.0, 0.0
        for size, node in enumerate(nodes, 1):
            expected -= node[0]
            saving = trust * expected * prices.token - (self.costs(self._plain + size) - plain_cost)
            if saving > best_saving:
                best_saving, count, best_expected = saving, size, expected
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
        self.drafter.settle(verified)
        if self._attempt is None or step is not self._drafted_step:
            self._account.rest()
            return
        (plain, expected), self._attempt, self._drafted_step = self._attempt, None, None
        accepted = sum(len(generation.token_ids) - part.known - 1 for generation, part in verified.items())
        self._trust[self._prepared is not None].add(accepted + 0.01, expected + 0.01)
        spent, plain_cost = self._spent if self._invariant else ModelledCosts.drafting, self.costs(plain)
        gained, paid = 1 + accepted / plain, (self.costs(step.rows) + spent) / plain_cost
        self._account.pay(gained - paid if self._prepared is None else max(gained - paid, 0.0))
        self._speed_up.add(gained, min(paid + (self._prepared or 0.0) / plain_cost, 4.0))  # a stall is no guide
        self._spent = 0.0
        self._unlearnt.update(verified)
