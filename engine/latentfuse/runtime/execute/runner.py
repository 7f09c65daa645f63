"""Runs a batch through the decoder: short steps as captured graphs on static buffers, long ones eagerly."""

import gc
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.decoder import Decoder
from latentfuse.runtime.execute.batch import Batch
from latentfuse.runtime.execute.pressure import is_out_of_memory
from latentfuse.runtime.execute.step import Mark, Step, to_device
from latentfuse.runtime.execute.taps import Points
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Ints, Layout, Norm, Plan

GRAPH_TABLE_SLOTS = 1 << 22  # a step that reads more is long enough to hide its launches
GRAPHS_KEPT = 256
TAP_VECTORS_A_ROW = 4  # room in a captured step; one with more runs eagerly
Outputs = tuple[dict[int, Tensor], Tensor]  # the stream at each point that is read, and the logits


@dataclass(frozen=True)
class Shape:
    """What a captured step is specific to."""

    rows: int
    outputs: int
    points: Points


@dataclass(frozen=True)
class Staged:
    """A step's inputs on the device. A captured step reads them from static buffers."""

    words: Tensor  # int32: `Batch.pack`'s [6, rows] fields, and then the plan's words
    table: Tensor  # int32 slots
    vectors: Tensor  # fp32 [n, hidden]: the inputs that are not tokens
    codes: Tensor  # int32: each row's line of the rotation if the model has two, then [points, rows] for `Ops.tap`
    tap_vectors: Tensor  # fp32 [n, hidden]


class Runner:
    def __init__(self, decoder: Decoder, ops: Ops, kv_tokens: int, eager: bool) -> None:
        spec = decoder.spec
        self.decoder, self.ops, self.device = decoder, ops, decoder.weights.embedding.device
        self.short_length = spec.short_length
        self._kv_tokens = kv_tokens
        self._allocate_pool(kv_tokens)
        # For the points in `keep_states`: the stream of the position in each slot, which lasts as long as its KV.
        self.states: dict[int, Tensor] = {}
        self.graph_rows = rows = 0 if eager else ops.graph_rows
        ints = partial(torch.zeros, dtype=torch.int32, device=self.device)
        floats = partial(torch.empty, dtype=torch.float32, device=self.device)
        self._static = Staged(
            words=ints(8 * rows + 4 * ops.graph_partials),
            table=ints(GRAPH_TABLE_SLOTS if rows else 0),
            vectors=floats(max(rows, 1), spec.hidden).zero_(),
            codes=ints((len(spec.layers) + 2) * rows),
            tap_vectors=floats(max(TAP_VECTORS_A_ROW * rows, 1), spec.hidden),
        )
        self._graphs: dict[Shape, Callable[[], Outputs]] = {}  # in order of last use

    def keep_states(self, points: Iterable[int]) -> None:
        """Call it before any step has run."""
        shape, dtype = (self._kv_tokens, self.decoder.spec.hidden), self.decoder.weights.dtype
        self.states = {point: torch.empty(shape, dtype=dtype, device=self.device) for point in points}

    @property
    def has_pool(self) -> bool:
        return self.kv.numel() > 0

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
        shape = (len(spec.layers), 2, spec.kv_heads, slots, spec.head_dim)
        self.kv = self.ops.allocate(shape, self.decoder.weights.dtype, self.device)
        self._layer_kv = self.kv.unbind()

    def run(self, batch: Batch, previous: Step | None = None) -> Step:
        """Launch a step. Nothing here waits for the device."""
        called = time.perf_counter()
        for point in self.states:
            batch.taps.read(point)
        static = self._static
        captured = len(batch) <= self.graph_rows and sum(map(len, batch.tables)) <= len(static.table)
        captured = captured and len(batch.taps) <= len(static.tap_vectors)
        sizes = self.ops.bucket(len(batch), len(batch.outputs)) if captured else (len(batch), len(batch.outputs))
        shape = Shape(*sizes, batch.taps.points(len(self.decoder.spec.layers)))
        table, fields = batch.pack(shape.rows)
        plan = self.ops.plan(fields[1], fields[3], fields[4], self.decoder.weights.layers[0].attention, captured)
        captured = captured and plan.partials <= self.ops.graph_partials

        def ints(array: np.ndarray, buffer: Tensor) -> Tensor:
            return to_device(array, self.device, buffer[: len(array)] if captured else None)

        def floats(parts: list[Tensor], buffer: Tensor) -> Tensor:
            out = buffer[: sum(map(len, parts))] if captured and parts else None
            return torch.cat(parts, out=out) if parts else buffer

        has_codes = shape.points or self.short_length
        staged = Staged(
            ints(np.concatenate([fields.ravel(), plan.words]), static.words),
            ints(table, static.table),
            floats(batch.vectors, static.vectors),
            ints(self._codes(batch, shape, fields[1]), static.codes) if has_codes else static.codes,
            floats(batch.taps.vectors, static.tap_vectors),
        )
        if batch.fed:
            assert previous is not None
            self._feed(staged.words, batch.fed, previous.tokens)

        staging_seconds = time.perf_counter() - called
        graph = self._graph(shape) if captured else None
        began = Mark(self.device)
        streams, logits = graph() if graph else self._forward(staged, shape, plan)
        slots = staged.words[2 * shape.rows :][: len(batch)].long() if self.states else None
        for point, states in self.states.items():
            states[slots] = streams[point][: len(batch)].to(states.dtype)
        return Step(self.ops, streams, logits[: len(batch.outputs)], len(batch), began, staging_seconds)

    def _codes(self, batch: Batch, shape: Shape, positions: Ints) -> Ints:
        codes = batch.taps.pack(shape.points, shape.rows).ravel()
        if not self.short_length:
            return codes
        rotations = positions.copy()
        rotations[batch.long_rows] += self.short_length
        return np.concatenate([rotations, codes])

    def _feed(self, tokens: Tensor, fed: list[tuple[int, int]], picked: Tensor) -> None:
        """Copy the previous step's tokens to their rows, on the device."""
        rows, outputs = zip(*fed, strict=True)
        if rows == outputs == tuple(range(len(rows))):  # steady decoding: one copy
            tokens[: len(rows)] = picked[: len(rows)]
        else:
            indices = to_device(np.array([rows, outputs]), self.device)
            tokens[indices[0]] = picked[indices[1]]

    def _graph(self, shape: Shape) -> Callable[[], Outputs]:
        graph = self._graphs.pop(shape, None)
        if graph is None:
            graph = self.ops.capture(lambda: self._forward(self._static, shape, Plan(partials=self.ops.graph_partials)))
            if len(self._graphs) == GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[shape] = graph
        return graph

    def _forward(self, staged: Staged, shape: Shape, plan: Plan) -> Outputs:
        ops, weights, rows = self.ops, self.decoder.weights, shape.rows
        tokens, positions, slots, starts, shared, output_rows = staged.words[: 6 * rows].view(6, rows)
        codes = staged.codes[: (bool(self.short_length) + len(shape.points)) * rows].view(-1, rows)
        rotations, codes = (codes[0], codes[1:]) if self.short_length else (None, codes)
        layout = Layout(positions, slots, starts, shared, staged.table, plan, staged.words[6 * rows :], rotations)
        tapped = {point: (line, read) for (point, read), line in zip(shape.points, codes, strict=True)}
        streams = {}

        def attend(index: int, layer: Attention, x: Tensor) -> Tensor:
            cache = self._layer_kv[index]
            return ops.attention(ops.qkv(x, layer, cache, layout), layer, cache, layout)

        def tap(point: int, x: Tensor, stream: Tensor, norm: Norm | None) -> None:
            if point in tapped:
                line, read = tapped[point]
                if (copy := ops.tap(stream, line, staged.tap_vectors, read, norm, x)) is not None:
                    streams[point] = copy

        inputs = ops.embed(tokens, weights.embedding, staged.vectors, self.decoder.spec.input_scale)
        streams[len(weights.layers)] = hidden = self.decoder.forward(inputs, ops, attend, tap)
        return streams, ops.logits(hidden, output_rows[: shape.outputs], weights.head)
