"""Continuous batching: which requests run in each step, and which give way when the pool is full."""

from collections import deque
from typing import Any

from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.feedback import FeedbackRunner
from latentfuse.runtime.execute.modes import NO_GRAD
from latentfuse.runtime.execute.pressure import RowLimit, is_out_of_memory
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.kv.allocator import SlotAllocator
from latentfuse.runtime.kv.sequence import SLOT_RUN
from latentfuse.runtime.schedule.generate import Generate
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.speculate.drafter import UnreadTree, Verified
from latentfuse.runtime.speculate.policy import MAX_VERIFIED_ROWS, Speculator
from latentfuse.runtime.tasks.timeline import Timeline

MAX_OUTPUTS = 512  # bounds a step's logits


class Scheduler:
    """First come, first served. The oldest request always makes progress: younger ones are preempted for it."""

    def __init__(
        self, runner: Runner, allocator: SlotAllocator, speculator: Speculator | None, timeline: Timeline
    ) -> None:
        self.runner, self.allocator, self.speculator, self.timeline = runner, allocator, speculator, timeline
        self._feedback = FeedbackRunner(runner.decoder, runner.ops)
        self.max_rows = runner.ops.step_rows
        # A GPU's tokens are read one step late, while the next step runs on the tokens that it fed itself.
        self.read_late = runner.device.type == "cuda"
        self.waiting: deque[Request[Any]] = deque()
        self.running: list[Request[Any]] = []
        self._unread: tuple[Step, list[Generate]] | None = None
        self._unread_drafts = False  # they decide the next positions, so only a step that the device drafts can follow
        # After a preemption no request joins those that run until one finishes. So the oldest, at worst alone in an
        # empty pool, always finishes.
        self._crowded = False
        self._row_limit = RowLimit()

    @property
    def busy(self) -> bool:
        return bool(self.waiting or self.running or self._unread)

    def submit(self, request: Request[Any]) -> None:
        if not self.busy:
            self._row_limit.lift()
            self._crowded = False
        self.waiting.append(request)

    def cancel(self, request: Request[Any]) -> None:
        request.on_done, request.done = None, True
        self._retire()

    def step(self) -> None:
        batch = Batch(min(self.max_rows, self._row_limit.rows), MAX_OUTPUTS)
        try:
            try:
                NO_GRAD.call(self._step, batch)
                self._row_limit.passed()
            except Exception as error:
                if not is_out_of_memory(error):
                    raise
                # The traceback would keep the failed step's tensors alive.
                NO_GRAD.call(self._back_off, len(batch), error.with_traceback(None))
        except BaseException:
            self.drop_kv()
            raise

    def _back_off(self, rows: int, error: Exception) -> None:
        """Go on with smaller steps. If the step had one row, its request fails."""
        oldest = next(iter([*self.running, *self.waiting]), None)
        self._accept()
        self.drop_kv()
        if rows > 1:
            self._row_limit.failed(rows)
        elif oldest:
            self._row_limit.lift()
            oldest.finish(MemoryError(f"out of memory even in a step of one row ({error}); lower kv_tokens"))
            self._retire()

    def _step(self, batch: Batch) -> None:
        if not self.runner.has_pool:
            self.allocator.resize(self.runner.restore_pool())
        self._admit()
        speculator = self._draft(batch)
        members = self._schedule(batch)
        step = self._run(batch, members, speculator.drafter.alternatives if speculator else 1)
        self._accept()  # the step before, if it is still unread
        if step and batch.picks:
            self._unread = step, [request for request, _ in members if isinstance(request, Generate)]
        if speculator:
            speculator.launched(step, self._generations())
        self._unread_drafts = batch.drafted
        if not self.read_late or (batch.drafted and not self._unread_trees()):
            self._accept()
        self._retire()

    def _generations(self) -> list[Generate]:
        return [request for request in self.running if isinstance(request, Generate)]

    def _draft(self, batch: Batch) -> Speculator | None:
        """Offer drafts to the batch. Returns the speculator if it tried."""
        speculator, drafts = self.speculator, False
        if speculator and len(self.running) <= MAX_VERIFIED_ROWS // 2:
            rows = sum(request.rows_wanted() for request in self.running)
            drafts = speculator.should_draft(rows, len(self._generations()), bool(self.waiting))
        if not (speculator and drafts):
            if self._unread_drafts:
                self._accept()
            return None
        if self._unread and 2 * len(self.running) <= batch.room and (unread := self._unread_trees()):
            batch.drafts, batch.ahead = speculator.draft_ahead(unread, self._unread[0], batch.room), True
        else:
            self._accept()
            batch.drafts = speculator.draft({it: room for it in self._generations() if (room := it.draft_room)})
        return speculator

    def _unread_trees(self) -> dict[Any, UnreadTree]:
        """Every running request's, if the device can draft the next step by itself. Otherwise none."""
        if not (self._unread and self.speculator and self.speculator.can_draft_ahead):
            return {}
        found = {it: part for it in self._generations() if (part := it.unread_tree(self._unread[0]))}
        slots = len(found) * SLOT_RUN + min(MAX_VERIFIED_ROWS, self.max_rows)
        return found if len(found) == len(self.running) and self.allocator.has_room(slots) else {}

    def _run(self, batch: Batch, members: list[tuple[Request[Any], int]], alternatives: int) -> Step | None:
        step = None
        if len(batch):
            with self.timeline.step(members) as record:
                step = self.runner.run(batch, self._unread[0] if self._unread else None)
                record(step)
            if self.speculator:
                self.speculator.drafter.follow(batch, step)
        for request, rows in members:
            request.rows_run += rows
            self._guard(request, request.launched, step)
        if step and batch.picks:
            step.pick(batch.draws, alternatives, batch.ahead)
            self._feedback.run(batch.rule_calls, step)
        return step

    def _admit(self) -> None:
        if not self.waiting:
            return
        rows = sum(request.rows_wanted() for request in self.running)
        headroom = sum(request.growth() for request in self.running)
        while self.waiting and rows < self.max_rows and len(self.running) < MAX_OUTPUTS:
            request = self.waiting[0]
            if self.running:
                if self._crowded or not self._place(request, headroom):
                    return
            else:
                self._accept()  # a preempted request may still be owed a token
                if request.done:
                    continue
                if not self._place(request, headroom=0):
                    self.allocator.evict_all()  # its own ancestors can hold more rows than it uses
                    if not request.admit(headroom=0):  # it was checked against a larger pool
                        request.finish(
                            MemoryError(f"the KV pool shrank to {self.allocator.size:,} slots, too few for this")
                        )
                        self._retire()
                        continue
            self.running.append(self.waiting.popleft())
            rows += request.rows_wanted()
            headroom += request.growth()

    def _place(self, request: Request[Any], headroom: int) -> bool:
        if short_length := self.runner.short_length:
            request.choose_rotation(short_length)
        return request.admit(headroom)

    def _schedule(self, batch: Batch) -> list[tuple[Request[Any], int]]:
        """Fill the batch. Returns the requests that have a part in it, each with its count of rows."""
        members: list[tuple[Request[Any], int]] = []
        for request in self.running:  # preemption shortens the list from its end
            before = len(batch)
            while not request.schedule(batch):
                if self.running[-1] is request and len(batch):
                    break  # it tries again in the next step, with nothing lost
                self._preempt()
                if request is self.waiting[0]:
                    return members
            members.append((request, len(batch) - before))
        return members

    def _preempt(self) -> None:
        victim = self.running.pop()
        victim.release()
        self.waiting.appendleft(victim)
        self._crowded = True
        if not self.running:
            self.allocator.evict_all()

    def _accept(self) -> None:
        """Give the unread step's tokens to its generations."""
        if self._unread is None:
            return
        (step, requests), self._unread = self._unread, None
        verified: dict[Any, Verified] = {it: part for it in requests if (part := self._guard(it, it.accept, step))}
        if self.speculator:
            self.speculator.settle(step, verified)
        self._retire()

    def _retire(self) -> None:
        if any(request.done for request in self.waiting):
            self.waiting = deque(request for request in self.waiting if not request.done)
        for request in [request for request in self.running if request.done or request.outgrown]:
            self.running.remove(request)
            request.release()
            self._crowded = False
            if not request.done:
                self.waiting.appendleft(request)
        if self._unread:  # or it would keep finished requests, and so their contexts' KV, alive
            owed = [request for request in self._unread[1] if not request.done]
            self._unread = (self._unread[0], owed) if owed else None

    def drop_kv(self) -> None:
        """Start again from the inputs that every context keeps, as when a step broke off with its KV unwritten."""
        self._unread = None
        self.waiting = deque(r for r in dict.fromkeys([*self.running, *self.waiting]) if not r.done)
        self.running = []
        for request in self.waiting:
            request.forget()
            request.abandon_steps()
        self.allocator.clear()

    @staticmethod
    def _guard(request: Request[Any], action: Any, step: Step | None) -> Any:
        """A caller's hook that raises fails its own request alone."""
        try:
            return None if request.done else action(step)
        except Exception as error:
            request.finish(error)
