"""The ops in Triton, and their capture in CUDA graphs."""

import gc
import threading
import time
from bisect import bisect_left
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from weakref import WeakSet

import torch
import triton
from torch import Tensor

from latentfuse_kernels import int8
from latentfuse_kernels.arguments import Activation, Attention, DeltaNet, Ints, Layout, Norm, Plan, Router, Routes
from latentfuse_kernels.gpu import (
    attention,
    delta,
    distribution,
    embed,
    experts,
    gates,
    matmul,
    matmul_int8,
    noise,
    rope,
    sample,
    tap,
    tiling,
    top_k,
)
from latentfuse_kernels.gpu.flash import flash_attention
from latentfuse_kernels.gpu.long_run import attend_run
from latentfuse_kernels.gpu.norm import add_norm
from latentfuse_kernels.gpu.parts import add_parts
from latentfuse_kernels.gpu.quantise import Quantised, quantise
from latentfuse_kernels.gpu.target import Target
from latentfuse_kernels.matrix import Matrix
from latentfuse_kernels.reference import Ops, Result

BUCKETS = (1, 2, 4, 8, 16, 24, 32, 48, 64, 80, 96, 128, 160, 192, 256, 320, 384, 448, 512)
OUTPUT_BUCKETS = (
    0,
    16,
    128,
)  # few, as each multiplies the graphs; up to 16 rows, the LM head only waits for its weights
CUBLAS_ROWS = 128  # above this cuBLAS is faster, but its rounding depends on the count of rows
_CAPTURING = threading.Lock()  # the garbage collector's switch, and torch's pool of streams, are the process's


class GpuOps(Ops):
    name = "triton"
    step_rows = 4096
    graph_rows = BUCKETS[-1]
    graph_partials = tiling.MAX_PARTIALS

    embed = staticmethod(embed.embed)
    back_route = staticmethod(experts.back_route)
    top_k = staticmethod(top_k.top_k)
    softmax = staticmethod(distribution.softmax)
    sample = staticmethod(sample.sample)
    perturb = staticmethod(noise.perturb)
    update = staticmethod(noise.update)

    def __init__(self, device: torch.device, batch_invariant: bool = False, target: Target | None = None) -> None:
        self.device, self.batch_invariant = device, batch_invariant
        self.target = target or Target.of(device)
        self.invariant_rows = None if batch_invariant else CUBLAS_ROWS
        self._graphs: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._graphs_apart: WeakSet[torch.cuda.CUDAGraph] = WeakSet()
        self._stream: Any = None
        self._logits: Any = None  # shared by all graphs, each of which would keep its own
        self._capturing = False
        self._quantises = False  # once a matrix is int8, the kernels that make activations also quantise them
        self._fresh: tuple[Tensor, Quantised] | None = None  # the last such activations, for the product that follows

    def store(self, matrix: Tensor, parts: int = 1, quantize: str | None = None) -> Matrix:
        self._quantises |= bool(quantize)
        return super().store(matrix, parts, quantize)

    @contextmanager
    def compiling(self) -> Iterator[list[float]]:
        runtime, edges = triton.knobs.runtime, []
        hooks = runtime.jit_cache_hook, runtime.jit_post_compile_hook
        runtime.jit_cache_hook = lambda **_: edges.append(-time.perf_counter())
        runtime.jit_post_compile_hook = lambda **_: edges.append(edges.pop() + time.perf_counter())
        try:
            yield edges
        finally:
            runtime.jit_cache_hook, runtime.jit_post_compile_hook = hooks

    def bucket(self, rows: int, outputs: int) -> tuple[int, int]:
        size = BUCKETS[bisect_left(BUCKETS, rows)] if rows <= BUCKETS[-1] else rows
        return size, min(size, next((count for count in OUTPUT_BUCKETS if count >= outputs), size))

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        with _CAPTURING:
            return self._capture(step, self._graphs)

    def capture_apart(self, work: Callable[[], Result]) -> Callable[[], Result]:
        with _CAPTURING:
            return self._capture(work, self._graphs_apart)

    def _capture(self, step: Callable[[], Result], graphs: WeakSet[torch.cuda.CUDAGraph]) -> Callable[[], Result]:
        self._stream = self._stream or torch.cuda.Stream(self.device)
        # These graphs share one memory pool, which lasts as long as any of them.
        graph, other, collecting = torch.cuda.CUDAGraph(), next(iter(graphs), None), gc.isenabled()
        gc.disable()  # freeing a dead engine's graphs would abort the capture
        self._stream.wait_stream(torch.cuda.current_stream())
        self._capturing = graphs is self._graphs
        try:
            with torch.cuda.stream(self._stream):
                step()  # compiles, and lets cuBLAS allocate; running a step twice changes nothing
                # Not torch.cuda.graph, which also collects garbage and empties the allocator's cache.
                graph.capture_begin(other.pool() if other else None, capture_error_mode="thread_local")
                try:
                    result = step()
                finally:
                    graph.capture_end()
        finally:
            self._capturing = False
            if collecting:
                gc.enable()
            torch.cuda.current_stream().wait_stream(self._stream)
        graphs.add(graph)

        def replay() -> Result:
            graph.replay()
            return result

        return replay

    def plan(self, positions: Ints, starts: Ints, shared: Ints, layer: Attention, captured: bool) -> Plan:
        group, half = layer.heads // layer.kv_heads, layer.dtype.itemsize == 2
        tiles = tiling.Tiling.of(layer, self.target)
        return tiling.plan(
            positions, starts, shared, tiles.queries // group, tiles.keys, half and not captured, layer.window
        )

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        return self._add_norm(None, None, residual, norm)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        return rope.rope_write(self._project(x, layer.weight), layer, cache, layout, self.target)

    def linear(self, x: Tensor, weight: Matrix) -> Tensor:
        parts = self._project(x, weight)
        return parts[0] if len(parts) == 1 else add_parts(parts, self.target)

    def rotate(self, projected: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        return rope.rope_write(projected[None], layer, cache, layout, self.target)

    def drop_gates(self, both: Tensor, layer: Attention) -> Tensor:
        return gates.gates("drop", both, layer, self.target)

    def apply_gates(self, x: Tensor, both: Tensor, layer: Attention) -> Tensor:
        return gates.gates("apply", both, layer, self.target, x)

    def delta(self, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout) -> Tensor:
        chunks = self.invariant_rows is not None and len(projected) > self.invariant_rows
        return delta.delta(projected, layer, snapshots, layout, chunks, self.target)

    def attention(self, q: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        fused = layer.head_dim % int8.TURN == 0 and not layout.plan.long_runs
        quantised = self._room(q.flatten(1), in_turns=True) if fused else None
        mixed = self._made(attention.attention(q, layer, cache, layout, self.target, quantised), quantised)
        for first, rows, start, keys in layout.plan.long_runs:
            run, slots = slice(first, first + rows), layout.table[start : start + keys]
            if self.batch_invariant or layer.head_dim % 8:
                attend_run(q[run], layer, cache, slots, mixed[run], self.target)
            else:
                mixed[run] = flash_attention(q[run], layer, cache, slots)
        return mixed

    def gated(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        if weight.units is None:
            return matmul.matmul(x, weight.data, self.target, activation=activation)
        quantised = self._room(out := x.new_empty(len(x), len(weight) // 2), in_turns=True)
        matmul_int8.matmul(self._quantised(x), weight, self.target, out=out, activation=activation, quantised=quantised)
        return self._made(out, quantised)

    def add_norm(
        self, x: Tensor, weight: Matrix, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return self._add_norm(self._project(x, weight), before_add, residual, norm), residual

    def add_branch(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        return self._add_norm(delta[None], before_add, residual, norm), residual

    def route(self, x: Tensor, router: Router, positions: Tensor | None = None) -> Routes:
        return experts.route(self._project(x, router.weight), router, positions, self.target)

    def routed(self, x: Tensor, weight: Matrix, routes: Routes, activation: Activation | None = None) -> Tensor:
        return experts.routed(x, weight, routes, activation, self.target)

    def back_routed(self, x: Tensor, weight: Matrix, routes: Routes) -> Tensor:
        return experts.routed(x, weight, routes, None, self.target, back=True)

    def mix(self, x: Tensor, routes: Routes, onto: Tensor | None = None) -> Tensor:
        return experts.mix(x, routes, onto, self.target)

    def logits(self, x: Tensor, rows: Tensor, weight: Matrix) -> Tensor:
        vocabulary = len(weight)
        if self._capturing and self._logits is None:
            self._logits = x.new_empty(self.graph_rows, vocabulary, dtype=torch.float32)
        shape = (len(rows), vocabulary)
        out = self._logits[: len(rows)] if self._capturing else x.new_empty(shape, dtype=torch.float32)
        if len(rows) and weight.units is not None:
            return matmul_int8.matmul(self._quantised(x), weight, self.target, rows=rows, out=out)
        return matmul.matmul(x, weight.data, self.target, rows=rows, out=out, scale=weight.scale) if len(rows) else out

    def tap(
        self, stream: Tensor, codes: Tensor, vectors: Tensor, read: bool, norm: Norm | None, x: Tensor
    ) -> Tensor | None:
        self._fresh = None
        return tap.tap(stream, codes, vectors, read, norm, x, self.target)

    def project(self, x: Tensor, weight: Matrix) -> Tensor:
        with torch.cuda.device_of(x):
            rows = torch.arange(len(x), dtype=torch.int32, device=x.device)
            return self.logits(x.to(weight.dtype).contiguous(), rows, weight)

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        if self.batch_invariant or weight.units is not None:
            from latentfuse_kernels.gpu.backward import product  # whose package imports this one

            with torch.cuda.device_of(x):
                return product.back_project(x.float().contiguous(), weight, self.target)
        if weight.data.dtype != torch.bfloat16 or not x.is_cuda:  # in float16, a small `x` would vanish
            return super().back_project(x, weight)
        return torch.mm(x.bfloat16(), weight.data, torch.float32) * weight.scale

    def _project(self, x: Tensor, weight: Matrix) -> Tensor:
        """[parts, T, N], to be added in order."""
        if weight.units is not None:
            return matmul_int8.matmul(self._quantised(x), weight, self.target)
        if len(x) <= CUBLAS_ROWS or self.batch_invariant or not x.is_cuda:
            return matmul.matmul(x, weight.data, self.target, partial=True)
        return (torch.mm(x, weight.data.T) if x.itemsize == 4 else torch.mm(x, weight.data.T, torch.float32))[None]

    def _add_norm(self, delta: Tensor | None, before_add: Norm | None, residual: Tensor, norm: Norm) -> Tensor:
        quantised = self._room(residual)
        return self._made(add_norm(delta, before_add, residual, norm, self.target, quantised), quantised)

    def _run(self, rows: int) -> int:
        """The activations that share a unit. Many rows take longer runs, which leave fewer sums to scale."""
        return int8.TURN if rows <= CUBLAS_ROWS or self.batch_invariant else int8.RUN

    def _room(self, like: Tensor, in_turns: bool = False) -> Quantised | None:
        """Where a kernel puts its result in int8, if it should. With `in_turns`, it sees only a turn at a time."""
        run = self._run(len(like))
        return Quantised.empty(like, run) if self._quantises and (run == int8.TURN or not in_turns) else None

    def _made(self, x: Tensor, quantised: Quantised | None) -> Tensor:
        self._fresh = (x, quantised) if quantised else None
        return x

    def _quantised(self, x: Tensor) -> Quantised:
        fresh, self._fresh = self._fresh, None
        return fresh[1] if fresh and fresh[0] is x else quantise(x, self._run(len(x)), self.target)
