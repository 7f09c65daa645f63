"""Runs a batch through the decoder: short steps as captured graphs on static buffers, long ones eagerly."""

import gc
import time
from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from latentfuse.model.decoder import Decoder
from latentfuse.runtime.batch import Batch
from latentfuse.runtime.pressure import is_out_of_memory
from latentfuse.runtime.step import Mark, Step, to_device
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Layout, Plan

GRAPH_TABLE_SLOTS = 1 << 22  # a step that reads more is long enough to hide its launches
GRAPHS_KEPT = 256
Graph = Callable[[], tuple[Tensor, Tensor]]


class Runner:
    def __init__(self, decoder: Decoder, ops: Ops, kv_tokens: int, eager: bool) -> None:
        spec, embedding = decoder.spec, decoder.weights.embedding
        self.decoder, self.ops, self.device = decoder, ops, embedding.device
        self._kv_tokens = kv_tokens
        self._allocate_pool(kv_tokens)
        self.graph_rows = 0 if eager else ops.graph_rows
        # A captured step reads only these: its [6, rows] fields and then its plan, the slot table, and the vectors.
        self._words = torch.zeros(8 * self.graph_rows + 4 * ops.graph_partials, dtype=torch.int32, device=self.device)
        self._table = torch.zeros(GRAPH_TABLE_SLOTS if self.graph_rows else 0, dtype=torch.int32, device=self.device)
        self._vectors = torch.zeros(max(self.graph_rows, 1), spec.hidden, dtype=torch.float32, device=self.device)
        self._graphs: dict[tuple[int, int], Graph] = {}  # in order of last use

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
        self.kv = self.ops.allocate(shape, self.decoder.weights.embedding.dtype, self.device)
        self._layer_kv = self.kv.unbind()

    def run(self, batch: Batch, previous: Step | None = None) -> Step:
        """Launch a step. Nothing here waits for the device."""
        called = time.perf_counter()
        captured = len(batch) <= self.graph_rows and sum(map(len, batch.tables)) <= len(self._table)
        rows, outputs = (
            self.ops.bucket(len(batch), len(batch.outputs)) if captured else (len(batch), len(batch.outputs))
        )
        table, fields = batch.pack(rows)
        plan = self.ops.plan(fields[1], fields[3], fields[4], self.decoder.weights.layers[0].attention, captured)
        captured = captured and plan.partials <= self.ops.graph_partials
        words = np.concatenate([fields.ravel(), plan.words])

        staged = to_device(words, self.device, self._words[: len(words)] if captured else None)
        slots = to_device(table, self.device, self._table[: len(table)] if captured else None)
        vectors = self._vectors
        if batch.vectors and captured:
            torch.cat(batch.vectors, out=vectors[: sum(map(len, batch.vectors))])
        elif batch.vectors:
            vectors = torch.cat(batch.vectors)
        if batch.fed:
            assert previous is not None
            targets, sources = zip(*batch.fed, strict=True)
            if targets == sources == tuple(range(len(targets))):  # steady decoding: one copy
                staged[: len(targets)] = previous.tokens[: len(targets)]
            else:
                indices = to_device(np.array([targets, sources]), self.device)
                staged[indices[0]] = previous.tokens[indices[1]]

        staging_seconds = time.perf_counter() - called
        graph = self._graph(rows, outputs) if captured else None
        began = Mark(self.device)
        hidden, logits = graph() if graph else self._forward(staged, rows, outputs, slots, vectors, plan)
        return Step(self.ops, hidden, logits[: len(batch.outputs)], len(batch), began, staging_seconds)

    def _graph(self, rows: int, outputs: int) -> Graph:
        graph = self._graphs.pop((rows, outputs), None)
        if graph is None:
            plan = Plan(partials=self.ops.graph_partials)
            graph = self.ops.capture(
                lambda: self._forward(self._words, rows, outputs, self._table, self._vectors, plan)
            )
            if len(self._graphs) == GRAPHS_KEPT:
                del self._graphs[next(iter(self._graphs))]
        self._graphs[rows, outputs] = graph
        return graph

    def _forward(
        self, words: Tensor, rows: int, outputs: int, table: Tensor, vectors: Tensor, plan: Plan
    ) -> tuple[Tensor, Tensor]:
        ops, weights = self.ops, self.decoder.weights
        tokens, positions, slots, starts, shared, output_rows = words[: 6 * rows].view(6, rows)
        layout = Layout(positions, slots, starts, shared, table, plan, words[6 * rows :])

        def attend(index: int, layer: Attention, x: Tensor) -> Tensor:
            cache = self._layer_kv[index]
            return ops.attention(ops.qkv(x, layer, cache, layout), layer, cache, layout)

        hidden = self.decoder.forward(
            ops.embed(tokens, weights.embedding, weights.embedding_scale, vectors), ops, attend
        )
        return hidden, ops.logits(hidden, output_rows[:outputs], weights.head)
