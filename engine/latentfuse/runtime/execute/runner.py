"""Runs a batch through the decoder: short steps as captured graphs on static buffers, long ones eagerly."""

import gc
import math
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, TypeVar

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.decoder import Decoder
from latentfuse.model.mixers import Mixer, mix
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.pressure import is_out_of_memory
from latentfuse.runtime.execute.step import Mark, Step, to_device
from latentfuse.runtime.execute.taps import Points
from latentfuse.runtime.execute.walks import pack_walks
from latentfuse.runtime.kv.allocator import NO_SLOTS
from latentfuse.runtime.kv.snapshots import snapshot_count
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Ints, Layout, Norm, Plan

GRAPH_TABLE_SLOTS = 1 << 22  # a step that reads more is long enough to hide its launches
GRAPHS_KEPT = 256
TAP_VECTORS_A_ROW = 4  # room in a captured step; one with more runs eagerly
WALK_WORDS_A_ROW = 8  # likewise
Outputs = tuple[dict[int, Tensor], Tensor]  # the stream at each point that is read, and the logits
Result = TypeVar("Result")


@dataclass(frozen=True)
class Shape:
    """What a captured step is specific to."""

    rows: int
    outputs: int
    points: Points
    only_outputs: bool  # whether the rows with no logits are left out of the last layer's MLP


@dataclass(frozen=True)
class Staged:
    """A step's inputs on the device. A captured step reads them from static buffers."""

    words: Tensor  # int32: `Batch.pack`'s [6, rows] fields, and then the plan's words
    table: Tensor  # int32 slots
    vectors: Tensor  # fp32 [n, hidden]: the inputs that are not tokens
    codes: Tensor  # int32: each row's line of the rotation if the model has two, then [points, rows] for `Ops.tap`
    tap_vectors: Tensor  # fp32 [n, hidden]
    plan: Plan
    walks: Tensor  # int32, as `Layout.walks`; empty if the model has no recurrent states


class Runner:
    def __init__(self, decoder: Decoder, ops: Ops, kv_tokens: int, eager: bool) -> None:
        spec = decoder.spec
        self.decoder, self.ops, self.device = decoder, ops, decoder.weights.embedding.device
        self.short_length = spec.short_length
        self._longest_window = max(decoder.weights.attentions, key=lambda it: it.window or 0)
        self.rotates_apart = bool(spec.short_length)  # a row's line of the rotation may differ from its position
        self._kv_tokens, self.state_slots = kv_tokens, spec.state_slots(decoder.weights.dtype)
        self._allocate_pool(kv_tokens)
        # For the points in `keep_states`: the stream of the position in each slot, which lasts as long as its KV.
        self.states: dict[int, Tensor] = {}
        self.points_read: tuple[int, ...] = ()  # in every step, for a draft head
        self.graph_rows = rows = 0 if eager else ops.graph_rows
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        floats = partial(torch.empty, dtype=torch.float32, device=self.device)
        self.static = Staged(
            words=ints(8 * rows + 4 * ops.graph_partials),
            table=ints(GRAPH_TABLE_SLOTS if rows else 0),
            vectors=floats(max(rows, 1), spec.hidden).zero_(),
            codes=ints((len(spec.layers) + 2) * rows),
            tap_vectors=floats(max(TAP_VECTORS_A_ROW * rows, 1), spec.hidden),
            plan=Plan(partials=ops.graph_partials),
            walks=ints(WALK_WORDS_A_ROW * rows if self.state_slots else 0),
        )
        self._counting = torch.arange(ops.step_rows, dtype=torch.int32, device=self.device)
        self._graphs: dict[Hashable, Callable[[], Any]] = {}  # in order of last use

    def keep_states(self, points: Iterable[int]) -> None:
        """Call it before any step has run."""
        # One more line, for rows with the slot -1.
        shape, dtype = (self._kv_tokens + 1, self.decoder.spec.hidden), self.decoder.weights.dtype
        self.states = {point: torch.empty(shape, dtype=dtype, device=self.device) for point in points}

    def part(self, layers: range, with_states: bool = False, decoder: Decoder | None = None) -> "Runner":
        """A runner of `Decoder.part`, on the same pool and buffers. Its points count from the first of those layers."""
        first, end = (
            sum(not it.delta_net for it in self.decoder.spec.layers[:at]) for at in (layers.start, layers.stop)
        )
        part = copy(self)
        part.decoder, part._graphs = (decoder or self.decoder).part(layers), {}
        part.kv, part.caches = self.kv[first:end], self.caches[layers.start : layers.stop]
        part.snapshots = self.snapshots[layers.start - first : layers.stop - end]
        part.states = {at - layers.start: it for at, it in self.states.items() if with_states and at in layers}
        part.rotates_apart = True
        return part

    @property
    def has_pool(self) -> bool:
        return self.kv.shape[3] > 0

    def release_pool(self) -> None:
        self._graphs.clear()  # they hold the pool's address
        self._allocate_pool(0)
        torch.cuda.empty_cache()

    def restore_pool(self) -> int:
        """Returns its slots, which are fewer than before if some of the memory has not come back."""
        gc.collect()
        torch.cuda.empty_cache()
        slots = self._kv_tokens
        while True:
            try:
                self._allocate_pool(slots)
                return slots
            except Exception as error:
                if not is_out_of_memory(error) or (slots := slots * 3 // 4) < self._kv_tokens / 16:
                    raise

    def _allocate_pool(self, slots: int) -> None:
        spec = self.decoder.spec
        layers, *state = spec.state_shape
        shape = (len(spec.layers) - layers, 2, spec.kv_heads, slots, spec.head_dim)
        kv = self.ops.allocate(shape, self.decoder.weights.dtype, self.device)
        sizes = layers, snapshot_count(slots, self.state_slots), *state
        snapshots = self.ops.allocate([math.prod(sizes)], torch.float32, self.device) if layers else kv.new_empty(0)
        self.kv, self.snapshots = kv, snapshots.view(sizes)
        self.caches = self.by_layer(self.kv, self.snapshots)

    def by_layer(self, kv: Tensor, snapshots: Tensor) -> list[Tensor]:
        """Each layer's part of the one or the other."""
        keys, states = iter(kv), iter(snapshots)
        return [next(states if layer.delta_net else keys) for layer in self.decoder.spec.layers]

    def run(self, batch: Batch, previous: Step | None = None) -> Step:
        """Launch a step. Nothing here waits for the device."""
        called = time.perf_counter()
        for point in (*self.states, *self.points_read):
            batch.taps.read(point)
        staged, shape = self.stage(batch, batch.taps.points(len(self.decoder.spec.layers)), self.graph_rows)
        if batch.fed:
            assert previous is not None
            self._feed(staged.words, batch.fed, previous.tokens)
        if batch.complete:
            batch.complete(staged.words[: shape.rows], self.unpack(staged, shape)[0])

        staging_seconds = time.perf_counter() - called
        forward = partial(self.forward, staged, shape, self.ops, self.caches)
        step = self.graph(shape, partial(self._capture, forward)) if staged is self.static else forward
        began = Mark(self.device)
        streams, logits = step()
        if shape.only_outputs:  # the final hidden states go back to their own rows
            hidden, rows = streams[final := max(streams)], staged.words[5 * shape.rows :][: shape.outputs].long()
            streams = streams | {final: hidden.new_empty(shape.rows, hidden.shape[1]).index_copy_(0, rows, hidden)}
        slots = staged.words[2 * shape.rows :][: len(batch)].long() if self.states else None
        for point, states in self.states.items():
            states[slots] = streams[point][: len(batch)].to(states.dtype)
        layout = partial(self.unpack, staged, shape)
        return Step(self.ops, streams, logits[: len(batch.outputs)], len(batch), began, staging_seconds, layout)

    def _capture(self, forward: Callable[[], Outputs]) -> Callable[[], Outputs]:
        """A GPU runs a step in order to capture it. That run takes no walks, or states would advance twice."""
        groups = self.static.walks[:1].clone()
        self.static.walks[:1] = 0
        step = self.ops.capture(forward)
        self.static.walks[:1] = groups
        return step

    def stage(self, batch: Batch, points: Points, graph_rows: int) -> tuple[Staged, Shape]:
        """Send a batch to the device: into `static` if it has at most `graph_rows` rows, and fits there."""
        static = self.static
        captured = len(batch) <= graph_rows and sum(map(len, batch.tables)) <= len(static.table)
        walks = pack_walks(batch.walks) if self.state_slots else NO_SLOTS
        assert not self.state_slots or len({row for walk in batch.walks for row in walk.rows}) == len(batch)
        captured = captured and len(batch.taps) <= len(static.tap_vectors) and len(walks) <= len(static.walks)
        sizes = self.ops.bucket(len(batch), len(batch.outputs)) if captured else (len(batch), len(batch.outputs))
        spares = len(batch) - len(batch.outputs) >= self.ops.spared_rows
        shape = Shape(*sizes, points, spares and not batch.taps.reach(len(self.decoder.spec.layers) - 1))
        table, fields = batch.pack(shape.rows)
        reach = np.append(np.array(batch.reach, np.int32), fields[1, len(batch.reach) :])
        plan = self.ops.plan(reach, fields[3], fields[4], self._planned(batch.lag), captured)
        captured = captured and plan.partials <= self.ops.graph_partials

        def ints(array: np.ndarray, buffer: Tensor) -> Tensor:
            return to_device(array, self.device, buffer[: len(array)] if captured else None)

        def floats(parts: list[Tensor], buffer: Tensor) -> Tensor:
            out = buffer[: sum(map(len, parts))] if captured and parts else None
            return torch.cat(parts, out=out) if parts else buffer

        has_codes = shape.points or self.rotates_apart
        staged = Staged(
            ints(np.concatenate([fields.ravel(), plan.words]), static.words),
            ints(table, static.table),
            floats(batch.vectors, static.vectors),
            ints(self._codes(batch, shape, fields[1]), static.codes) if has_codes else static.codes,
            floats(batch.taps.vectors, static.tap_vectors),
            plan,
            ints(walks, static.walks) if len(walks) else static.walks,
        )
        return static if captured else staged, shape

    def _planned(self, lag: int) -> Attention:
        """The layer that attention is planned for. Rows that may stand `lag` positions earlier need a longer window."""
        layer = self._longest_window
        return replace(layer, window=layer.window + lag) if layer.window and lag else layer

    def _codes(self, batch: Batch, shape: Shape, positions: Ints) -> Ints:
        codes = batch.taps.pack(shape.points, shape.rows).ravel()
        if not self.rotates_apart:
            return codes
        rotations = positions.copy()
        rotations[: len(batch.rotations)] = batch.rotations
        rotations[batch.long_rows] += self.short_length or 0
        return np.concatenate([rotations, codes])

    def _feed(self, tokens: Tensor, fed: list[tuple[int, int]], picked: Tensor) -> None:
        """Copy the previous step's tokens to their rows, on the device."""
        rows, outputs = zip(*fed, strict=True)
        if rows == outputs == tuple(range(len(rows))):  # steady decoding: one copy
            tokens[: len(rows)] = picked[: len(rows)]
        else:
            indices = to_device(np.array([rows, outputs]), self.device)
            tokens[indices[0]] = picked[indices[1]]

    def graph(self, key: Hashable, capture: Callable[[], Callable[[], Result]]) -> Callable[[], Result]:
        """What `capture` gave for this key, if that is still kept."""
        self._graphs[key] = graph = self._graphs.pop(key, None) or capture()
        if len(self._graphs) > GRAPHS_KEPT:
            del self._graphs[next(iter(self._graphs))]
        return graph

    def unpack(self, staged: Staged, shape: Shape) -> tuple[Layout, dict[int, Tensor]]:
        """The rows' layout, and the codes for each point that is tapped."""
        rows = shape.rows
        _, positions, slots, starts, shared = staged.words[: 5 * rows].view(5, rows)
        codes = staged.codes[: (self.rotates_apart + len(shape.points)) * rows].view(-1, rows)
        rotations, codes = (codes[0], codes[1:]) if self.rotates_apart else (None, codes)
        plan = staged.plan, staged.words[6 * rows :]
        layout = Layout(positions, slots, starts, shared, staged.table, *plan, rotations, staged.walks)
        return layout, {point: line for (point, _), line in zip(shape.points, codes, strict=True)}

    def layout_for(self, layer: int, layout: Layout) -> Layout:
        """A draft head overrides this, as its rows see later ones in some layers."""
        return layout

    def forward(self, staged: Staged, shape: Shape, ops: Ops, caches: Sequence[Tensor]) -> Outputs:
        weights, (layout, lines), streams = self.decoder.weights, self.unpack(staged, shape), {}

        def attend(index: int, mixer: Mixer, x: Tensor) -> Tensor:
            return mix(ops, x, mixer, caches[index], self.layout_for(index, layout))

        def tap(point: int, x: Tensor, stream: Tensor, norm: Norm | None) -> None:
            if point in lines:
                copy = ops.tap(stream, lines[point], staged.tap_vectors, (point, True) in shape.points, norm, x)
                if copy is not None:
                    streams[point] = copy

        inputs = ops.embed(staged.words[: shape.rows], weights.embedding, staged.vectors, self.decoder.spec.input_scale)
        outputs = staged.words[5 * shape.rows :][: shape.outputs]
        hidden = self.decoder.forward(inputs, ops, attend, tap, outputs if shape.only_outputs else None)
        logits = ops.logits(hidden, self._counting[: shape.outputs] if shape.only_outputs else outputs, weights.head)
        return {len(weights.layers): hidden} | streams, logits
