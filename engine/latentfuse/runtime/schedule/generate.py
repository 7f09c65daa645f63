"""The request that continues a context token by token, verifying drafts as it goes."""

import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np
from torch import Tensor

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.question import FinishReason, Output
from latentfuse.runtime.execute.batch import Batch, RuleCall
from latentfuse.runtime.execute.step import Step
from latentfuse.runtime.kv.context import Context, Inputs
from latentfuse.runtime.kv.edits import Edit, Reading
from latentfuse.runtime.kv.sequence import GrowingSequence, runs
from latentfuse.runtime.schedule.decoding import Decoding
from latentfuse.runtime.schedule.feeder import Answer, Feeder
from latentfuse.runtime.schedule.request import Request
from latentfuse.runtime.speculate.drafter import DEEPEST_AHEAD, Topic, TreeAhead, UnreadTree, Verified
from latentfuse.runtime.speculate.tree import NO_DRAFT, ROOT, Tree
from latentfuse_kernels.arguments import Ints

# Slots kept free for each running answer. Fewer admit answers that are then preempted and computed again: for
# answers of about 270 tokens in a full pool, 16 cost 15 to 24% more rows, and this many 2 to 4%.
GROWTH = 96


@dataclass(slots=True)
class _Pending:
    """Its part in a step whose tokens have not been read yet. The root's row is followed by those of the tree."""

    root_row: int
    root_output: int
    tree: Tree | TreeAhead
    slots: Sequence[int]  # of the tree's rows; first the root's too, until the step before has been read
    step: Step | None = None
    answer: Answer | None = None  # of the feedback rule, if it was asked


class Generate(Request[Output]):
    """It owns the prompt's last row too, so it gets the first logits however the prompt was computed.

    `edits` and `readings` are for the rows from that one on. Its Output has every reading's values in `readings`.
    """

    phase = "generate"

    def __init__(
        self,
        prompt: Context,
        decoding: Decoding,
        checkpoint: Checkpoint,
        topic: Topic,
        edits: tuple[Edit, ...] = (),
        readings: Sequence[Reading] = (),
    ) -> None:
        super().__init__(prompt.cut(len(prompt) - 1), readings)
        self.prompt, self.decoding, self.topic, self._checkpoint = prompt, decoding, topic, checkpoint
        self.token_ids: list[int] = []
        last, last_edits = prompt.last_row()
        # The prompt's last row keeps its own edits, but one that this call repeats applies only once.
        again = [part for edit in edits for part in edit.at(len(self.context))] if last_edits else []
        self._edits = (*(edit for edit in last_edits if not any(map(edit.repeats, again))), *edits)
        self._rows = GrowingSequence(self.allocator, len(self.context), last if isinstance(last, Tensor) else last[0])
        self._pending: deque[_Pending] = deque()
        self._feeder = Feeder(decoding.feedback, checkpoint.decoder.spec.vocabulary)
        self._steps = 0
        self._longest: float = math.inf  # the length that it can reach in its present rotation

    @property
    def draft_room(self) -> int:
        """How deep a draft for the next step can be. Valid once all steps are read."""
        rows = self._rows
        if rows.computed != len(rows.inputs) - 1 or self._unfilled or not self.token_ids:
            return 0
        left, plain = self.decoding.max_new_tokens - len(self.token_ids), self._feeder.plain_steps(len(self.token_ids))
        return int(max(min(left, plain, self._longest - rows.end) - 1, 0))

    def unread_tree(self, step: Step) -> UnreadTree | None:
        """Its part in `step`, if that is its latest, and if the next needs nothing from the host but its slots."""
        decoding, rows = self.decoding, self._rows
        if len(self._pending) != 1 or (pending := self._pending[0]).step is not step:
            return None
        if decoding.feedback or decoding.process or self._edits or self.readings or rows.computed < len(rows.inputs):
            return None
        depth, positions = pending.tree.depth, self._checkpoint.decoder.spec.context_length - rows.end
        fits = depth < min(decoding.max_new_tokens - len(self.token_ids) - 1, positions - DEEPEST_AHEAD)
        return UnreadTree(pending.tree, pending.slots, pending.root_output) if fits and depth <= DEEPEST_AHEAD else None

    @property
    def slots(self) -> Ints:
        return self._rows.slots

    @property
    def length(self) -> int:
        return len(self.context) + len(self._rows.inputs)

    def choose_rotation(self, short_length: int) -> None:
        super().choose_rotation(short_length)
        self._longest, self.outgrown = math.inf if self.context.long else short_length, False

    def admit(self, headroom: int) -> bool:
        self.reserve = len(self._rows.inputs)
        if admitted := super().admit(headroom):
            self._rows.attach(self._table, self.decoding.max_new_tokens + self.decoding.silent_steps)
        return admitted

    def forget(self) -> list[int]:
        super().forget()
        slots = self._rows.forget()
        for pending in self._pending:
            slots, pending.slots = [*slots, *pending.slots], ()
        return slots

    def abandon_steps(self) -> None:
        self._pending.clear()
        self._feeder.abandon_steps()
        del self._rows.inputs[1 + self.decoding.silent_steps + len(self.token_ids) :]

    def rows_wanted(self) -> int:
        return super().rows_wanted() + max(len(self._rows.inputs) - self._rows.computed, 1)

    def growth(self) -> int:
        lost = max(len(self._rows.inputs) - 1 - self._rows.computed, 0)  # rows to compute again after a preemption
        return lost + min(self.decoding.max_new_tokens - len(self.token_ids), GROWTH)

    def _pieces(self, first: int) -> Iterator[tuple[int, Inputs, Sequence[Edit]]]:
        yield from super()._pieces(first)
        first = max(first, self._rows.start)
        for offset, inputs in runs(self._rows.inputs[first - self._rows.start :]):
            yield first + offset, inputs, self._edits

    def _schedule_own(self, batch: Batch) -> bool:
        rows, decoding = self._rows, self.decoding
        if batch.ahead:
            return self._schedule_ahead(batch, batch.drafts[self])
        if len(self.token_ids) + len(self._pending) >= decoding.max_new_tokens or not batch.output_room:
            return True
        if self._pending and decoding.process:  # it needs the token on the host
            return True
        if max(self.length, rows.end + 1) > self._longest:
            self.outgrown = not self._pending
            return True
        if not self._catch_up(batch, rows.slots) or not batch.output_room:  # accepted drafts are not in a state yet
            return True
        first = rows.computed
        slots = rows.take(min(max(len(rows.inputs) - first, 1), batch.room))
        if slots is None:
            return False
        if first == len(rows.inputs):
            batch.fed.append((len(batch), self._pending[-1].root_output))
        rows.extend(slots)
        table, start = rows.slots, rows.start + first
        for offset, inputs in runs(rows.inputs[first : rows.computed] or [0]):
            self._add(batch, inputs, table[: start + offset + len(inputs)], self._edits)
        if rows.computed >= len(rows.inputs):
            self._schedule_outputs(batch, batch.drafts.get(self, NO_DRAFT))
        return True

    def _schedule_ahead(self, batch: Batch, tree: TreeAhead) -> bool:
        """The device finds the rows' positions, and so the counters of their draws."""
        slots, first, sampling = self._rows.take(1 + tree.nodes), len(batch), self.decoding.sampling
        assert slots is not None
        self._pending.append(_Pending(first, first, tree, slots))
        tree.add_rows(batch, self._rows.slots, slots)
        if sampling.temperature > 0:
            at_position_zero = len(self.token_ids) + 1 - self._rows.end
            batch.draws += [(output, sampling, at_position_zero) for output in range(first, len(batch))]
        batch.picks = batch.drafted = True
        return True

    def _schedule_outputs(self, batch: Batch, tree: Tree) -> None:
        """The row just added is the tree's root. Each branch below it attends to its own ancestors."""
        slots = self._rows.take(len(tree)) if tree.tokens and len(tree) < batch.output_room else None
        tree = tree if slots else NO_DRAFT
        pending = _Pending(len(batch) - 1, len(batch.outputs), tree, slots or ())
        batch.outputs.append(pending.root_row)
        if slots:
            self._schedule_draft(batch, tree, slots)
        drawn = len(self.token_ids) + len(self._pending)
        if self.decoding.sampling.temperature > 0:
            for output, depth in enumerate([0, *tree.depths], pending.root_output):
                batch.draws.append((output, self.decoding.sampling, drawn + depth))
        batch.picks = True
        rule, silent = self.decoding.feedback, len(self._rows.inputs) <= self.decoding.silent_steps
        if rule and (silent or not self._feeder.plain_steps(drawn)):
            place = pending.root_row, pending.root_output, len(self._rows.inputs) - 1
            feed = partial(self._feed, None if silent else pending)
            batch.rule_calls.append(RuleCall(rule, *place, self._feeder.state, feed, self.finish))
        if not silent:
            self._pending.append(pending)

    def _feed(
        self, pending: _Pending | None, vector: Tensor, state: Tensor, verdict: Callable[[], list[float]]
    ) -> None:
        self._rows.inputs.append(vector)
        if pending:
            pending.answer, self._feeder.state = Answer(state, verdict), state
        else:
            self._feeder.keep(state)

    def _schedule_draft(self, batch: Batch, tree: Tree, slots: list[int]) -> None:
        trunk = self._rows.slots
        for first, last in tree.branches():
            path, tokens = np.array([slots[node] for node in tree.path(last)], np.int32), tree.tokens[first : last + 1]
            shared = len(trunk) + tree.depths[first] - 1  # in depth-first order, the row before has its ancestors
            table = np.concatenate([trunk, path])
            batch.add(tokens, table, len(tokens), shared, self._edits, self.context.long)
            self._walk(batch, len(tokens), table, advances=False)
        for reading in self.readings:
            if reading.wants(len(trunk), len(trunk) + len(tree)):
                batch.taps.read(reading.site.point)
        batch.drafted = True

    def launched(self, step: Step | None) -> None:
        super().launched(step)
        if step is None or not self._pending or self._pending[-1].step is not None:
            return
        self._pending[-1].step = step
        if self.decoding.process:
            self._process(self._pending[-1], step)

    def _process(self, pending: _Pending, step: Step) -> None:
        """Call the hook once for each token of the answer, in order, and so never for a draft that is rejected."""
        decoding, tree, tokens = self.decoding, pending.tree.read(), self.token_ids.copy()
        node: int | None = ROOT
        while node is not None and decoding.process:
            output = pending.root_output + 1 + node
            decoding.process(tokens.copy(), step.logits[output])
            if node not in tree.parents:
                return
            tokens.append(step.peek(output, decoding.sampling, len(tokens)))
            node = None if decoding.finish_reason(tokens) else tree.child(node, tokens[-1])

    def accept(self, step: Step) -> Verified | None:
        """Take the step's tokens: the root's, and then that of each draft row whose token was the one picked."""
        if not self._pending or self._pending[0].step is not step:
            return None
        pending, picked, rows = self._pending.popleft(), step.picks.tokens, self._rows
        self._steps += 1
        tree, node, before = pending.tree.read(), ROOT, len(self.token_ids)
        unused = dict(enumerate(pending.slots))
        try:
            while (token := picked[pending.root_output + 1 + node]) >= 0:
                self._emit(token, pending.answer)
                reason = self.decoding.finish_reason(self.token_ids, self._feeder.cap)
                if reason or not unused or (child := tree.child(node, token)) is None:
                    break
                node = child
                for reading in self.readings:  # a step with drafts is read before the next is launched
                    if reading.wants(rows.end, rows.end + 1):
                        reading.take(
                            step.stream(reading.site.point), pending.root_row + 1 + node, rows.end, rows.end + 1
                        )
                rows.extend([unused.pop(node)])
            else:
                cause = "a NaN among the input vectors, or float16 overflow (use bfloat16)"
                raise FloatingPointError(f"logits for new token {len(self.token_ids)} are not finite: {cause}")
        finally:
            rows.put_back(list(unused.values()))
        if not reason and self._pending and not isinstance((later := self._pending[0]).tree, Tree):
            rows.extend([later.slots[0]])  # its root's position is now known
            later.slots = later.slots[1:]
        if reason:
            self.finish(self._output(reason))
        elif self.decoding.on_tokens:
            self.decoding.on_tokens(self.token_ids)
        return Verified(before, tree, step.picks, pending.root_output)

    def _emit(self, token: int, answer: Answer | None) -> None:
        inputs, place = self._rows.inputs, 1 + self.decoding.silent_steps + len(self.token_ids)
        if answer is None:
            self._feeder.note(token)
            inputs.insert(place, token)  # a later step may have fed its vector already
        else:
            token, soft = self._feeder.read(len(self.token_ids), answer)
            inputs[place] = inputs[place] if soft else token
        self.token_ids.append(token)

    def _output(self, reason: FinishReason) -> Output:
        text = self._checkpoint.chat.decode(self.token_ids[:-1] if reason == "stop" else self.token_ids)
        count = 1 + self.decoding.silent_steps + len(self.token_ids)  # its own rows; the last was never computed
        readings = tuple(reading.values(self._rows.start + count - 1) for reading in self.readings)
        context = self._rows.hand_over(self.context, count, self._edits) if self.decoding.keep_context else None
        soft = tuple(step for step in self._feeder.soft_steps if step < len(self.token_ids) - 1)
        return Output(self.token_ids, text, reason, self._steps, None, context, readings, soft_steps=soft)
