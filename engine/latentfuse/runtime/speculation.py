"""Decides how many draft rows a step is worth, from what steps are measured to cost."""

import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from heapq import merge
from itertools import islice
from typing import Any

from latentfuse.runtime.drafts import History, Reader
from latentfuse.runtime.generation import Generate
from latentfuse.runtime.requests import Request
from latentfuse.runtime.step import Picks, Step
from latentfuse.runtime.tree import Tree
from latentfuse_kernels import Ops

MAX_DRAFT = 15  # a sequence's, so that 16 rows are verified
MAX_ROWS = 256  # past this, a row costs its arithmetic on every device
STALE_STEPS = 200
# Drafting runs on credit, counted in plain steps: what it saves is paid in, and what it wastes is paid out.
# While in debt it rests, and each plain step then pays a little in. That bounds the loss on any text.
FIRST_CREDIT, MAX_CREDIT, MAX_DEBT, ALLOWANCE = 1.0, 8.0, 1.0, 0.01


class StepCosts:
    """Seconds a step by its rows. Unmeasured sizes are guessed low, so that they get tried."""

    def __init__(self, bucket: Callable[[int], int]) -> None:
        self._bucket = bucket
        self._measured: dict[int, tuple[float, int]] = {}  # seconds, and when
        self._sizes: list[int] = []
        self._seconds: list[float] = []
        self._clock = 0

    def __bool__(self) -> bool:
        return bool(self._sizes)

    def record(self, rows: int, seconds: float) -> None:
        size = self._bucket(rows)
        self._clock += 1
        known = self._measured.get(size, (seconds, 0))[0]
        # Noise only ever slows a step down, so believe a faster one sooner.
        self._measured[size] = (
            known + (min(seconds, 2 * known) - known) * (0.7 if seconds < known else 0.2),
            self._clock,
        )
        self._measured = {size: it for size, it in self._measured.items() if self._clock - it[1] < STALE_STEPS}
        self._sizes = sorted(self._measured)
        self._seconds = [self._measured[size][0] for size in self._sizes]
        for index in range(len(self._sizes) - 2, -1, -1):  # fewer rows never cost more
            self._seconds[index] = min(self._seconds[index : index + 2])

    def __call__(self, rows: int) -> float:
        size, sizes, seconds = self._bucket(rows), self._sizes, self._seconds
        above = bisect_left(sizes, size)
        if above in (0, len(sizes)):
            nearest = min(above, len(sizes) - 1)
            return float(seconds[nearest] * (size / sizes[nearest]) ** 0.3)
        share = (size - sizes[above - 1]) / (sizes[above] - sizes[above - 1])
        return seconds[above - 1] + share * (seconds[above] - seconds[above - 1])


class ModelledCosts:
    """A step's cost in plain steps, with no clock. The figures are an H100's, for Qwen3-8B's shape."""

    drafting = 0.18  # the host's work, during which the device idles

    def __init__(self, bucket: Callable[[int], int]) -> None:
        self._bucket = bucket

    def record(self, rows: int, seconds: float) -> None:
        pass

    def __call__(self, rows: int) -> float:
        return 1 + self._bucket(rows) / 300


class Speculator:
    """Where a row's rounding depends on the size of its step, drafts must not make results depend on timing. So they
    then stay within the sizes that round alike, do not hasten a waiting request's turn, and are not sized by a clock.
    """

    alternatives = 4  # of each verified row's predictions, kept as drafts for later

    def __init__(self, ops: Ops, digits: frozenset[int] = frozenset()) -> None:
        self._digits, self._invariant = digits, ops.invariant_rows is None
        self._max_rows = ops.invariant_rows or MAX_ROWS
        self.costs: Any = (StepCosts if self._invariant else ModelledCosts)(lambda rows: ops.bucket(rows, rows)[0])
        self._unfiled: list[tuple[Picks, Reader, History, int, Tree]] = []
        self.restart()

    def restart(self) -> None:
        """Forget how well drafts did, as the next text may be of another kind."""
        self._credit = FIRST_CREDIT
        self._accepted = self._expected = 4.0  # running sums, whose ratio corrects the drafts' stated chances
        self._attempt: tuple[int, float] | None = None  # the rows of a plain step, and the tokens expected beyond it
        self._drafted_step: Step | None = None
        self._spent = 0.0  # host seconds not yet paid for

    def awake(self, running: list[Request[Any]], others_wait: bool) -> bool:
        """Whether a draft might pay. If not, a GPU's step need not wait for the tokens of the one before."""
        if self._credit < 0 or not self.costs or len(running) > MAX_ROWS // 2 or (others_wait and not self._invariant):
            return False
        generations = sum(isinstance(request, Generate) for request in running)
        self._plain = sum(request.rows_wanted() for request in running)
        self._most = min(self._max_rows - self._plain, MAX_DRAFT * generations)
        if self._most < 1 or self._plain > MAX_ROWS // 2:
            return False
        plain_cost = self.costs(self._plain)
        extras = {min(self._most, 2**power) for power in range(max(self._plain.bit_length() - 2, 0), 9)}
        row_cost = min((self.costs(self._plain + extra) - plain_cost) / extra for extra in extras)
        self._floor = max(0.02, row_cost * self._plain / plain_cost)  # the chance at which a row pays for itself
        return self._floor < 0.8

    def draft(self, running: list[Request[Any]]) -> None:
        began = time.perf_counter()
        requests = [request for request in running if isinstance(request, Generate) and request.draft_room]
        trust = min(self._accepted / self._expected, 1.0)
        nodes = list(
            islice(merge(*(self._nodes(i, r, self._floor / trust) for i, r in enumerate(requests))), self._most)
        )
        best_rate, count, expected, best_expected = self._plain / self.costs(self._plain), 0, 0.0, 0.0
        for size, node in enumerate(nodes, 1):
            expected -= node[0]
            rate = (self._plain + trust * expected) / self.costs(self._plain + size)
            if rate > best_rate:
                best_rate, count, best_expected = rate, size, expected
        chosen: dict[int, list[tuple[int, int]]] = {}
        for _, index, parent, token in nodes[:count]:
            chosen.setdefault(index, []).append((parent, token))
        for index, pairs in chosen.items():
            requests[index].draft = Tree.of(pairs)
        self._attempt = self._plain, best_expected
        self._spent += time.perf_counter() - began

    def study(self, running: list[Request[Any]], step: Step | None) -> None:
        """File the latest tokens and predictions. A GPU is busy with `step` meanwhile, which hides the time."""
        began = time.perf_counter()
        if step:  # a GPU stood still meanwhile, as it would not have for a plain step
            self._spent += step.staging_seconds
        for request in running:
            if isinstance(request, Generate):
                request.reader = request.reader or Reader(request.notes, request.prompt.token_ids(), self._digits)
                request.reader.catch_up(request.token_ids)
        for picks, reader, history, first, tree in self._unfiled:
            rows = slice(first, first + 1 + len(tree))
            ids, chances = picks.top_ids[rows].tolist(), picks.top_logprobs[rows].exp().tolist()
            histories = {-1: history}
            for node, (parent, token) in enumerate(zip(tree.parents, tree.tokens, strict=True)):
                histories[node] = reader.extend(histories[parent], token)
            for seen, tokens, weights in zip(histories.values(), ids, chances, strict=True):
                if weights[0] > 0.02:
                    reader.recycle(seen, {t: w for t, w in zip(tokens, weights, strict=True) if w > 0.02})
        self._unfiled.clear()
        hidden = self.costs(step.rows) if step and step.logits.is_cuda else 0.0
        self._spent += max(time.perf_counter() - began - hidden, 0.0)
        self._drafted_step = step

    def observe(self, step: Step, parts: dict[Generate, tuple[int, Tree, int]]) -> None:
        """Settle up for a step. A request's part is its first output, its tree and its count of new tokens."""
        if step.rows == sum(1 + len(tree) for _, tree, _ in parts.values()):
            self.costs.record(step.rows, step.ended.since(step.began))
        if self._attempt is None or step is not self._drafted_step:
            self._credit = min(self._credit + ALLOWANCE, max(self._credit, FIRST_CREDIT))
            return
        (plain, expected), self._attempt, self._drafted_step = self._attempt, None, None
        accepted = sum(count - 1 for *_, count in parts.values())
        self._accepted, self._expected = (
            0.97 * self._accepted + accepted + 0.01,
            0.97 * self._expected + expected + 0.01,
        )
        spent = self._spent if self._invariant else ModelledCosts.drafting
        cost = (self.costs(step.rows) + spent) / self.costs(plain)
        # One stall, such as a garbage collection, must not end drafting for good.
        self._credit = min(max(self._credit + ALLOWANCE + 1 + accepted / plain - cost, -MAX_DEBT), MAX_CREDIT)
        self._spent = 0.0
        for request, (first, tree, count) in parts.items():
            if request.reader:
                history = request.reader.history(request.token_ids, len(request.token_ids) - count)
                self._unfiled.append((step.picks, request.reader, history, first, tree))

    @staticmethod
    def _nodes(index: int, request: Generate, floor: float) -> Iterator[tuple[float, int, int, int]]:
        if request.reader:
            proposals = request.reader.propose(request.token_ids, request.draft_room, floor)
            for chance, parent, token in islice(proposals, MAX_DRAFT):
                yield -chance, index, parent, token
