"""The rows of one step, packed on the host."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch import Tensor

from latentfuse.runtime.execute.taps import StepTaps
from latentfuse.runtime.execute.walks import Walk
from latentfuse.runtime.kv.context import Inputs
from latentfuse.runtime.kv.edits import Edit
from latentfuse.runtime.rules import Rule
from latentfuse_kernels.arguments import Ints, Layout


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0
    top_p: float = 1.0
    top_k: int = 0
    key: int = 0
    min_p: float = 0.0


@dataclass(slots=True)
class RuleCall:
    """A generation that asks its feedback rule for the input after one of the step's rows."""

    rule: Rule
    row: int
    output: int
    step: int
    state: Tensor | None
    feed: Callable[[Tensor, Tensor, Callable[[], list[float]]], None]  # gets the input, the state and the verdict
    fail: Callable[[Exception], None]


class Batch:
    def __init__(self, max_rows: int, max_outputs: int) -> None:
        self.max_rows, self.max_outputs = max_rows, max_outputs
        self.drafts: Mapping[Any, Any] = {}  # the tree that is offered to each generation
        # Each of these four has one value for each row, as `Ops.embed` and `Layout` read them.
        self.tokens: list[int] = []
        self.positions: list[int] = []
        self.starts: list[int] = []
        self.shared: list[int] = []
        self.reach: list[int] = []  # empty, or for each row the last position that it sees, if that is past its own
        self.lag = 0  # how far before that, or before its entry in `positions`, a row may really stand
        self.tables: list[Ints] = []
        self.slots: Ints = np.zeros(0, np.int32)  # the slot that each row writes, once it is packed
        self.vectors: list[Tensor] = []
        self.taps = StepTaps()
        self.long_rows: list[int] = []  # those in LongRoPE's long rotation
        self.walks: list[Walk] = []  # in a model with recurrent states, they cover every row
        self.repeated: list[int] = []  # the rows that are computed again for those states, and write no KV
        # For a runner that `rotates_apart`: each row's own slot and line of the rotation, where its table does not say.
        self.own_slots: list[int] = []
        self.rotations: list[int] = []
        self.outputs: list[int] = []  # the rows that get logits
        self.fed: list[tuple[int, int]] = []  # a row, and the output of the previous step whose token it takes
        # Whether the device drafts this step while the one before runs. A draw's counter is then for position 0.
        self.ahead = False
        self.complete: Callable[[Tensor, Layout], None] | None = None  # writes what only the device knows of the rows
        self.draws: list[tuple[int, Sampling, int]] = []  # an output that is sampled, how, and its counter
        self.rule_calls: list[RuleCall] = []
        self.picks = False  # whether any output's token is read back
        self.drafted = False
        self._table_size = self._vector_count = 0

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def room(self) -> int:
        return self.max_rows - len(self.tokens)

    @property
    def output_room(self) -> int:
        return min(self.room, self.max_outputs - len(self.outputs))

    def add(
        self,
        inputs: Inputs,
        table: Ints,
        outputs: int = 0,
        shared: int | None = None,
        edits: Sequence[Edit] = (),
        long: bool = False,
    ) -> None:
        """Add the last rows of the sequence whose slots are `table`. The last `outputs` of them get logits.

        `shared` is how many leading slots it has in common with the previous row, where the caller knows.
        """
        count, end = len(inputs), len(table)
        if edits:
            self.taps.edit(edits, len(self), end - count, end)
        if long:
            self.long_rows += range(len(self), len(self) + count)
        if shared is None:
            shared = _common_prefix(self.tables[-1], table[: end - count]) if self.tables else 0
        if isinstance(inputs, Tensor):
            self.tokens += range(-1 - self._vector_count, -1 - self._vector_count - count, -1)
            self.vectors.append(inputs)
            self._vector_count += count
        else:
            self.tokens += inputs
        self.positions += range(end - count, end)
        self.starts += [self._table_size] * count
        self.shared.append(shared)
        self.shared += range(end - count + 1, end)
        self.outputs += range(len(self.tokens) - outputs, len(self.tokens))
        self.tables.append(table)
        self._table_size += end

    def pack(self, rows: int) -> tuple[Ints, Ints]:
        """The slot table, and [6, rows]: tokens, positions, slots, starts, shared and outputs, padded."""
        table = np.concatenate(self.tables)
        fields = np.zeros((6, rows), np.int32)
        fields[1:3] = -1
        live = fields[:, : len(self)]
        live[0], live[1], live[3], live[4] = self.tokens, self.positions, self.starts, self.shared
        live[2] = self.slots = np.array(self.own_slots, np.int32) if self.own_slots else table[live[3] + live[1]]
        if self.repeated:
            live[2, self.repeated] = -1
        fields[5, : len(self.outputs)] = self.outputs
        return table, fields


def _common_prefix(a: Ints, b: Ints) -> int:
    if not len(b) or a[0] != b[0]:
        return 0
    length = min(len(a), len(b))
    return int((a[:length] != b[:length]).argmax()) or length
