"""Decides how many draft rows a step is worth, from what steps cost and how well drafts have done."""

import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from heapq import merge
from itertools import accumulate, islice
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import numpy as np

from latentfuse.runtime.execute.step import Mark, Step
from latentfuse.runtime.speculate.costs import Account, ModelledCosts, RunningRatio, costs_for
from latentfuse.runtime.speculate.draft_model import SCRATCH_SLOTS
from latentfuse.runtime.speculate.drafter import Drafter, Generation, Prices, TreeAhead, UnreadTree, Verified
from latentfuse.runtime.speculate.tree import Tree
from latentfuse_kernels import Ops

if TYPE_CHECKING:  # it imports Triton
    from latentfuse.runtime.speculate.ahead import DeviceDrafter, DeviceTrees

MAX_VERIFIED_ROWS = 256  # past this, a row costs its arithmetic on every device


@dataclass
class _Attempt:
    """A step with drafts, until it is read."""

    plain: int  # the rows that it would have had without them
    prices: Prices
    model_cost: float | None  # of the drafter's own model, if that ran. The drafter keeps its account
    expected: float = 0.0  # tokens beyond a plain step's
    ahead: "DeviceTrees | None" = None  # if the device drafted
    after: Mark | None = None  # then, the end of the step before


class Speculator:
    """Where a row's rounding depends on the size of its step, drafts must not make results depend on timing. So they
    then stay within the sizes that round alike, do not hasten a waiting request's turn, and are not sized by a clock.
    """

    def __init__(
        self, drafter: Drafter, ops: Ops, on_device: "DeviceDrafter | None" = None, repeats_drafts: bool = False
    ) -> None:
        """With `repeats_drafts`, as under recurrent states, the next step also has the rows that were accepted."""
        self.drafter, self.on_device, self._invariant = drafter, on_device, ops.invariant_rows is None
        self._max_rows = ops.invariant_rows // (1 + repeats_drafts) if ops.invariant_rows else MAX_VERIFIED_ROWS
        self.costs: Any = costs_for(ops)
        self._unlearnt: WeakKeyDictionary[Generation, Verified] = WeakKeyDictionary()  # or it would keep KV alive
        self.restart()

    def forget(self) -> None:
        """Drop all that earlier answers have taught."""
        self.drafter.forget()
        if self.on_device:
            self.on_device.forget()
        self.restart()

    def restart(self) -> None:
        """Forget how well drafts did, as the next text may be of another kind."""
        self._account = Account()
        # Tokens accepted over tokens expected, without a model and with one. It corrects the drafts' stated chances.
        self._trust = RunningRatio(), RunningRatio()
        self._speed_up, self._crowd = RunningRatio(), 1  # from drafts, with about this many generations
        self._by_rank = 0.5 / np.arange(1, 64)  # the mean chance of a tree's likeliest node, of its second, and so on
        self._attempt: _Attempt | None = None  # for the step that is about to be launched
        self._attempts: WeakKeyDictionary[Step, _Attempt] = WeakKeyDictionary()
        self._spent = 0.0  # host seconds not yet paid for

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

    def _prices(self, generations: int) -> Prices:
        if generations > 2 * self._crowd or 0 < 2 * generations < self._crowd:
            self._speed_up, self._crowd = RunningRatio(), generations
        plain_cost, few = self.costs(self._plain), 4 * max(generations, 1)
        token = plain_cost / self._plain / max(float(self._speed_up), 1.0)
        row = (self.costs(self._plain + few) - plain_cost) / few
        return Prices(plain_cost, token, row, self._least_chance / self._trusted(with_model=False))

    def _trusted(self, with_model: bool) -> float:
        return min(float(self._trust[with_model]), 1.0)

    def _savings(self, attempt: _Attempt, chances: Iterable[float], rows_each: int) -> list[float]:
        """What drafts save, for each count of them from 1. Each takes `rows_each` rows."""
        worth = rows_each * attempt.prices.token * self._trusted(attempt.model_cost is not None)
        return [
            worth * expected - (self.costs(self._plain + count * rows_each) - attempt.prices.step)
            for count, expected in enumerate(accumulate(chances), 1)
        ]

    def draft(self, depths: Mapping[Generation, int]) -> dict[Generation, Tree]:
        """The trees, of at most these depths, that together save the most time."""
        generations, prices = list(depths), self._prices(len(depths))
        self._attempt = attempt = _Attempt(self._plain, prices, self.drafter.prepare(depths, prices))
        began, floor = time.perf_counter(), self._least_chance / self._trusted(attempt.model_cost is not None)

        def proposals(index: int, generation: Generation) -> Iterator[tuple[float, int, int, int]]:
            proposed = islice(self.drafter.propose(generation, depths[generation], floor), self.drafter.most_nodes)
            return ((-chance, index, parent, path[-1]) for chance, parent, path in proposed)

        nodes = list(islice(merge(*map(proposals, range(len(generations)), generations)), self._max_rows - self._plain))
        savings = [0.0, *self._savings(attempt, (-node[0] for node in nodes), 1)]
        chosen: dict[int, list[tuple[int, int]]] = {}
        for chance, index, parent, token in nodes[: savings.index(max(savings))]:
            chosen.setdefault(index, []).append((parent, token))
            attempt.expected -= chance
        trees = {generations[index]: Tree.of(pairs) for index, pairs in chosen.items()}
        self._spent += time.perf_counter() - began
        return trees

    @property
    def can_draft_ahead(self) -> bool:
        """A small model's passes depend on each other through the host, so not while one is at work."""
        return self.on_device is not None and (bool(self.on_device.head) or self.drafter.model_cost(1) is None)

    def draft_ahead(
        self, unread: Mapping[Generation, UnreadTree], step: Step, most_rows: int
    ) -> Mapping[Generation, TreeAhead]:
        """Trees for the step after `step`, which is still running. Their size must go by how earlier ones did."""
        assert self.on_device
        count, head = len(unread), self.on_device.head
        block_rows = count * head.head.block_size if head else 0
        cost = self.drafter.model_cost(block_rows) if 0 < block_rows <= SCRATCH_SLOTS else None
        most = head.most_nodes if head and cost is not None else Drafter.most_nodes
        self._attempt = attempt = _Attempt(self._plain, self._prices(count), cost, after=step.ended)
        fitting = min(most, min(most_rows, self._max_rows) // count - 1)
        savings = self._savings(attempt, self._by_rank[:fitting].tolist(), count)
        nodes = 1 + savings.index(max(savings))
        trees = self.on_device.draft(unread, step, nodes, min(2 * nodes + 1, most), cost is not None)
        attempt.ahead = trees[0].trees
        return dict(zip(unread, trees, strict=True))

    def launched(self, step: Step | None, running: Sequence[Generation]) -> None:
        """After drafting: let the drafter learn while a GPU is busy with `step`, which hides the time."""
        began = time.perf_counter()
        if step and self._attempt:  # a GPU stood still meanwhile, as it would not have for a plain step
            self._attempts[step], self._spent = self._attempt, self._spent + step.staging_seconds
        self.drafter.learn(running, self._unlearnt)
        self._unlearnt.clear()
        if self.on_device:
            self.on_device.send_changes()
        hidden = self.costs(step.rows) if step and step.logits.is_cuda else 0.0
        self._spent += max(time.perf_counter() - began - hidden, 0.0)

    def settle(self, step: Step, verified: Mapping[Generation, Verified]) -> None:
        """Note what a step cost, and pay for its drafts with the tokens that they gained."""
        attempt = self._attempts.pop(step, None)
        if (attempt and attempt.ahead) or step.rows == sum(1 + len(part.tree) for part in verified.values()):
            self.costs.record(step.rows, step.ended.since(step.began))
        if attempt is None:
            self.drafter.settle(verified, None, None)
            self._account.rest()
            return
        spent, self._spent = self._spent if self._invariant else ModelledCosts.drafting, 0.0
        if attempt.ahead:
            spent = self._settle_ahead(attempt, attempt.ahead, step)
        self.drafter.settle(verified, attempt.prices, attempt.model_cost)
        accepted = sum(len(generation.token_ids) - part.known - 1 for generation, part in verified.items())
        self._trust[attempt.model_cost is not None].add(accepted + 0.01, attempt.expected + 0.01)
        plain_cost = self.costs(attempt.plain)
        gained, paid = 1 + accepted / attempt.plain, (self.costs(step.rows) + spent) / plain_cost
        self._account.pay(gained - paid if attempt.model_cost is None else max(gained - paid, 0.0))
        self._speed_up.add(gained, min(paid + (attempt.model_cost or 0.0) / plain_cost, 4.0))  # a stall is no guide
        self._unlearnt.update(verified)

    def _settle_ahead(self, attempt: _Attempt, trees: "DeviceTrees", step: Step) -> float:
        """Returns what the device spent between the two steps, unless that is the head's cost."""
        chances = trees.chances
        attempt.expected = float(chances[:, : trees.nodes].sum())
        self._by_rank[: chances.shape[1]] += 0.1 * (chances.mean(0) - self._by_rank[: chances.shape[1]])
        if not (self._invariant and attempt.after):
            return ModelledCosts.drafting_ahead
        between = step.began.since(attempt.after)
        if attempt.model_cost is None:
            return between
        attempt.model_cost = between
        return 0.0
