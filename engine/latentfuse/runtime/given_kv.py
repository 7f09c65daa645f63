"""Runs some layers after keys and values that the caller holds. Nothing is kept, so nothing can be out of date."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

from latentfuse.model.decoder import INPUTS, Decoder
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.gradient import GradientRunner
from latentfuse.runtime.execute.modes import NO_GRAD
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.execute.walks import NONE, Walk
from latentfuse.runtime.given_states import take_states, with_states
from latentfuse.runtime.schedule.scheduler import Scheduler
from latentfuse.runtime.tasks.turns import Turns


@dataclass(frozen=True)
class Columns:
    """A padded batch. Each of its B sequences has `past` columns whose KV is given, and then n new ones."""

    visible: NDArray[np.bool_]  # [B, past + n]: the columns that are attended to
    positions: NDArray[np.integer]  # [B, n]: the new ones' lines of the rotation

    @property
    def past(self) -> int:
        return self.visible.shape[1] - self.positions.shape[1]

    @cached_property
    def has_holes(self) -> bool:
        """Whether there is padding other than on the left."""
        return bool((self.visible[:, :-1] > self.visible[:, 1:]).any())

    @cached_property
    def are_sequences(self) -> bool:
        """Whether each row, without its padding, is a sequence that ends in its last column and counts from 0."""
        in_order = self.positions == self.visible.cumsum(1)[:, self.past :] - 1
        return bool(self.visible[:, -1].all() and in_order[self.visible[:, self.past :]].all())

    @property
    def pads_a_state(self) -> bool:
        """Whether padding meets a recurrent state that may not be zero. It would decay there, though it is masked."""
        new = self.visible[:, self.past :]
        return not new.all() if self.past else self.has_holes or not new[:, -1].all()

    def new_slots(self, slots: Tensor) -> Tensor:
        """[B, n] from `PrefixCache.compute`'s slots for such sequences. Padding gets the slot of the next column."""
        later = np.flip(np.flip(self.visible[:, self.past :], 1).cumsum(1), 1)  # visible from here on
        return slots.gather(1, to_device(slots.shape[1] - later, slots.device))

    def cuts(self, window: int | None) -> bool:
        """Whether a window covers other keys than the kernels' would. It counts padding too, which they never see."""
        return window is not None and window < self.visible.shape[1] and self.has_holes


class GivenKv:
    """The KV is copied into the end of the pool for each call. If `Columns.cuts` a window, all the layers must have it.

    `past` is the first layer's keys, its values, the second's keys and so on. Each is [B, kv_heads, m, head_dim], for
    the last m of the past columns; a sliding layer needs no more than its window. Where m is 0 for all, it is empty.
    Recurrent states stand among them as given_states.py says, and are copied into the last snapshots.
    """

    def __init__(self, scheduler: Scheduler, decoder: Decoder, layers: range) -> None:
        """`decoder` is the scheduler's own, or that model with its weights in another format."""
        self._turns, self._runner = Turns(scheduler), scheduler.runner.part(layers, decoder=decoder)
        self._window = self._runner.decoder.spec.layers[0].window

    def forward(
        self, rows: Tensor, past: Sequence[Tensor], columns: Columns, points: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For [B, n, hidden] rows: the stream at each point, and their keys and values, in the order of `past`.

        A padded row attends to the visible columns before it. If there are none, its results are zeros.
        """
        with self._turns.turn():
            return NO_GRAD.call(self._forward, rows, past, columns, points)

    def backward(self, rows: Tensor, past: Sequence[Tensor], columns: Columns, gradient: Tensor) -> Tensor:
        """The gradient at the visible `rows`, from that at their last layer's output. No window may be cut."""
        with self._turns.turn():
            return NO_GRAD.call(self._backward, rows, past, columns, gradient)

    @cached_property
    def _gradients(self) -> GradientRunner:
        return GradientRunner(self._runner)

    def _forward(
        self, rows: Tensor, past: Sequence[Tensor], columns: Columns, points: Sequence[int]
    ) -> tuple[list[Tensor], list[Tensor]]:
        new, streams = self._load(past, columns), [rows.new_zeros(rows.shape) for _ in points]
        for batch, places in self._batches(rows, columns, self._runner.ops.step_rows, padded_rows=True):
            for point in points:
                batch.taps.read(point)
            step = self._runner.run(batch)
            for point, stream in zip(points, streams, strict=True):
                stream.flatten(0, 1)[places] = step.stream(point)[: len(batch)].to(stream.dtype)
        return streams, with_states(self._runner.decoder, new.clone().unbind(), self._snapshots(columns))

    def _backward(self, rows: Tensor, past: Sequence[Tensor], columns: Columns, gradient: Tensor) -> Tensor:
        self._load(past, columns)
        last, result = len(self._runner.decoder.spec.layers) - 1, rows.new_zeros(rows.shape)
        for batch, places in self._batches(rows, columns, columns.positions.size, padded_rows=False):  # one at most
            batch.outputs += range(len(batch))
            for walk in batch.walks:  # the backward pass reads its snapshot again
                walk.save = NONE
            batch.taps.read(last)
            run = self._gradients.run(batch, INPUTS, rows.shape[1])
            for seed in (run.logits, *run.streams.values()):
                seed.zero_()
            run.streams[last][: len(batch)] = gradient.flatten(0, 1)[places]
            result.flatten(0, 1)[places] = run.backward()[INPUTS][: len(batch)].to(result.dtype)
        return result

    def _load(self, past: Sequence[Tensor], columns: Columns) -> Tensor:
        """Returns the pool's [2 * layers, B, kv_heads, n, head_dim] for the new columns."""
        scheduler = self._turns.scheduler
        first = scheduler.allocator.size - columns.visible.size
        if not scheduler.allocator.is_free_from(first):
            scheduler.drop_kv()
        if snapshots := scheduler.allocator.snapshots:
            snapshots.vacate(snapshots.size - len(columns.visible))
            past = take_states(self._runner.decoder, past, self._snapshots(columns))
        planes = self._runner.kv.flatten(0, 1)[:, :, first:].unflatten(2, columns.visible.shape).transpose(1, 2)
        old, new = planes.tensor_split([columns.past], 3)
        for plane, given in zip(old.unbind(), past, strict=False):
            (plane if plane.shape == given.shape else plane[:, :, columns.past - given.shape[2] :]).copy_(given)
        return new.zero_()

    def _snapshots(self, columns: Columns) -> Tensor:
        return self._runner.snapshots[:, -len(columns.visible) :]

    def _batches(self, rows: Tensor, columns: Columns, room: int, padded_rows: bool) -> Iterator[tuple[Batch, Tensor]]:
        """Steps of at most `room` rows, each with its rows' places among the B * n."""
        (count, width), inputs = columns.visible.shape, rows.flatten(0, 1).float()
        batch, places = Batch(room, room), list[int]()
        for sequence in range(count):
            slots = self._turns.scheduler.allocator.size - (count - sequence) * width + np.arange(width, dtype=np.int32)
            for own, keys in self._runs(columns, sequence, padded_rows):
                while len(own):
                    if not batch.room:
                        yield batch, to_device(np.array(places), rows.device)
                        batch, places = Batch(room, room), []
                    now, own = own[: batch.room], own[batch.room :]
                    taken = now - columns.past + sequence * rows.shape[1]
                    batch.add(inputs[to_device(taken, rows.device)], slots[keys[: len(keys) - len(own)]])
                    if self._runner.state_slots:
                        snapshot = self._runner.snapshots.shape[1] - count + sequence
                        batch.walks.append(Walk(snapshot, snapshot, range(len(batch) - len(now), len(batch))))
                    batch.own_slots += slots[now].tolist()
                    batch.rotations += columns.positions.flat[taken].tolist()
                    places += taken.tolist()
        if places:
            yield batch, to_device(np.array(places), rows.device)

    def _runs(self, columns: Columns, sequence: int, padded_rows: bool) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """New columns, with those that the last of them attends to. Each of the others attends to one fewer."""
        visible = columns.visible[sequence]
        keys, new = np.flatnonzero(visible), np.arange(columns.past, len(visible))
        window = self._window if columns.cuts(self._window) else None
        if window is None:
            yield new[visible[new]], keys
        for column in new if window else new[~visible[new]] if padded_rows else ():
            if len(seen := keys[(keys <= column) & (keys > column - (window or len(visible)))]):
                yield np.array([column]), seen
