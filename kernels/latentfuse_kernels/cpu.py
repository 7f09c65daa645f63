"""The ops through csrc. Activations are fp32, and a row's result never depends on the other rows."""

import math
import os
import threading
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from latentfuse_kernels import cpu_hybrid
from latentfuse_kernels._native import instruction_sets
from latentfuse_kernels.arguments import Activation, Attention, DeltaNet, Draws, Layout, Norm, Router, Routes
from latentfuse_kernels.cpu_program import HEIGHT, HUGE_PAGE, Fields, Pool, Program, pages, panels_shape
from latentfuse_kernels.int8 import TURN
from latentfuse_kernels.matrix import Matrix, PackedMatrix
from latentfuse_kernels.reference import SOFTMAX_FLOOR, Ops, Result

__all__ = ["CpuOps", "instruction_sets"]

_PARTIAL_FLOATS = 1 << 20  # for dividing a few rows' keys among threads; longer steps divide their rows


def _matrix(name: str, tensor: Tensor) -> tuple[int, int]:
    if tensor.ndim != 2 or not tensor.shape[1]:
        raise ValueError(f"{name} must be a matrix with at least one column, not {list(tensor.shape)}")
    return tensor.shape[0], tensor.shape[1]


def _norm(program: Program, name: str, norm: Norm | None, size: int) -> Fields:
    if norm is None:
        return 0, 0, 0.0, 0.0
    return (
        *program.typed(f"{name}.weight", norm.weight, [size]),
        float(-1 if norm.eps is None else norm.eps),
        float(norm.offset),
    )


def _packed_floats(inputs: int) -> int:
    """Room for a row of activations in any kernel's layout: see `PackedRows` in panels.h."""
    return -(-inputs // 128) * 130


def _columns(name: str, matrix: Matrix) -> int:
    return matrix.inputs if isinstance(matrix, PackedMatrix) else _matrix(name, matrix.data)[1]


def _product(program: Program, x: Tensor, weight: Matrix, out: Tensor, matrices: int = 1) -> Fields:
    """A Product's fields."""
    (rows, outputs), inputs = out.shape, _matrix("x", x)[1]
    if not outputs:
        raise ValueError(f"weight is {list(weight.data.shape)}, which leaves no outputs")
    packed = program.keep(program.result(rows, _packed_floats(inputs)))
    weights = program.matrix("weight", weight, matrices * outputs, inputs, matrices)
    source = program.activations("x", x, x.shape)
    return source, *weights, rows, inputs, outputs, packed, out.data_ptr(), float(weight.scale)


def _back_product(
    program: Program, x: Tensor, weight: Matrix, rows: int, matrices: int = 1, spare: int = 0
) -> tuple[Fields, Tensor]:
    """The fields of a Product that runs backward, and its result. Row-major weights get `spare` floats for each row."""
    inputs, outputs = _matrix("x", x)[1], _columns("weight", weight)
    out, source = program.result(rows, outputs), program.activations("x", x, x.shape)
    weights = program.matrix("weight", weight, matrices * inputs, outputs, matrices)
    if isinstance(weight, PackedMatrix):
        spare = _packed_floats(len(weight.data) // matrices * HEIGHT)
    scratch = program.keep(program.result(rows, spare))
    return (source, *weights, rows, inputs, outputs, scratch, out.data_ptr(), float(weight.scale)), out


def _cache(program: Program, layer: Attention, cache: Tensor) -> tuple[Fields, int]:
    """A Cache's fields, and its count of slots."""
    heads, kv_heads, head_dim = layer.heads, layer.kv_heads, layer.head_dim
    if min(heads, kv_heads, head_dim) < 1 or heads % kv_heads or head_dim % 2:
        raise ValueError(f"{heads=} must be a positive multiple of {kv_heads=}, and {head_dim=} must be even")
    slots = cache.shape[2] if cache.ndim == 4 else 0
    kv = program.typed("cache", cache, [2, kv_heads, slots, head_dim], layer.dtype)
    return (*kv, heads, kv_heads, slots, head_dim), slots


def _routes(program: Program, routes: Routes) -> Fields:
    """A Routes' fields. Its indices are `route`'s own, and are not checked again."""
    rows, chosen = routes.experts.shape
    return (
        program.address("experts", routes.experts, [rows, chosen], torch.int32),
        program.address("order", routes.order, [rows * chosen], torch.int32),
        program.address("starts", routes.starts, [routes.expert_count + 1], torch.int32),
        *(program.address("shares", routes.shares, [rows, chosen]), routes.expert_count, chosen),
    )


def _repeat(x: Tensor, routes: Routes) -> int:
    """How many pairs read each row of `x`."""
    rows, chosen = routes.experts.shape
    if len(x) not in (rows, rows * chosen):
        raise ValueError(f"x has {len(x)} rows, but the routes are for {rows}, or for their {rows * chosen} pairs")
    return chosen if len(x) == rows else 1


def _is_gelu(activation: Activation) -> bool:
    if activation not in ("silu", "gelu_tanh"):
        raise ValueError(f"activation is {activation!r}, but must be 'silu' or 'gelu_tanh'")
    return activation == "gelu_tanh"


class _Capture(threading.local):
    program: Program | None = None


class CpuOps(Ops):
    graph_rows = Ops.step_rows  # even at this size, Python between eager ops takes 3% of a step
    spared_rows = 16

    def __init__(self, isa: str | None = None) -> None:
        """`isa` is one of `instruction_sets()`: by default LATENTFUSE_ISA, or else the best."""
        available = instruction_sets()
        isa = isa or os.environ.get("LATENTFUSE_ISA") or available[0]
        if isa not in available:
            raise ValueError(
                f"this machine cannot run the instruction set {isa!r}; set isa or LATENTFUSE_ISA to one of {available}"
            )
        self.name = f"cpu-{isa}"
        self._isa = available.index(isa)
        self._packs_bf16 = isa == "avx512-bf16"  # elsewhere panels are no faster than rows
        self._pool: Pool = []
        self._capture = _Capture()

    def _program(self) -> Program:
        return self._capture.program or Program(self._isa)

    def allocate(self, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < HUGE_PAGE // 2:
            return super().allocate(shape, dtype, device)
        # A KV pool fills from the start of each head's plane, where huge pages would commit 2 MB a head at once.
        return torch.from_numpy(pages(size, huge=len(shape) <= 3)).view(dtype).view(tuple(shape))

    def store(self, matrix: Tensor, parts: int = 1, quantize: str | None = None) -> Matrix:
        (rows, columns), units = _matrix("matrix", matrix), None
        shape = panels_shape(rows, columns, rows // parts, torch.uint8 if quantize else matrix.dtype)
        if quantize:
            data = self.allocate([math.prod(shape)], torch.uint8, matrix.device).view(shape)
            units = matrix.new_empty(shape[0] * HEIGHT, dtype=torch.float32)
        elif self._packs_bf16 and matrix.dtype == torch.bfloat16 and not (rows // parts % HEIGHT or columns % TURN):
            data = matrix.view(shape)
        else:
            return Matrix(matrix)
        packed, program = PackedMatrix.of(Matrix(matrix), data, units, parts), Program(self._isa)
        address, _, *packing = program.matrix("matrix", packed, rows, columns, parts)
        program.add("pack", *program.typed("matrix", matrix, matrix.shape), *packing, rows, columns, address)
        return packed

    def capture(self, step: Callable[[], Result]) -> Callable[[], Result]:
        if self._capture.program:
            raise RuntimeError("a step is already being captured; captures cannot nest")
        program = self._capture.program = Program(self._isa, self._pool)
        try:
            result = step()
        finally:
            self._capture.program = None

        def replay() -> Result:
            program.run()
            return result

        return replay

    def embed(self, tokens: Tensor, table: Matrix, vectors: Tensor, scale: float = 1.0) -> Tensor:
        program, rows, vocabulary, hidden = self._program(), tokens.numel(), len(table), _columns("table", table)
        out = program.result(rows, hidden)
        program.add(
            "embed",
            program.indices("tokens", tokens, rows, (-len(vectors), vocabulary)),
            *program.matrix("table", table, vocabulary, hidden),
            *program.typed("vectors", vectors if len(vectors) else None, [len(vectors), hidden]),
            *(rows, hidden, float(table.scale), float(scale), out.data_ptr()),
        )
        return out

    def pick(self, x: Tensor, rows: Tensor) -> Tensor:
        program, width = self._program(), _matrix("x", x)[1]
        out, picks = program.result(len(rows), width), program.indices("rows", rows, len(rows), (0, len(x)))
        program.add("pick", program.activations("x", x, x.shape), picks, len(rows), width, out.data_ptr())
        return out

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        program, (rows, hidden) = self._program(), _matrix("residual", residual)
        out = program.result(rows, hidden)
        source = program.activations("residual", residual, residual.shape)
        program.add("norm", source, *_norm(program, "norm", norm, hidden), rows, hidden, out.data_ptr())
        return out

    def rotate(self, projected: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        program, rows, head_dim = self._program(), len(projected), layer.head_dim
        kv, slots = _cache(program, layer, cache)
        whole, (lines, rotated) = layer.norms_whole_projection, _matrix("rotation", layer.rotation)
        if rotated % 2 or rotated > head_dim:
            raise ValueError(f"rotation is {rotated} wide, but must be even and at most {head_dim=}")
        q = program.result(rows, layer.heads, head_dim)
        program.add(
            "rotate",
            program.address("the weight's product", projected, [rows, (layer.heads + 2 * layer.kv_heads) * head_dim]),
            rows,
            *program.typed("bias", layer.bias, projected.shape[1:], layer.dtype),
            *_norm(program, "q_norm", layer.q_norm, head_dim * (layer.heads if whole else 1)),
            *_norm(program, "k_norm", layer.k_norm, head_dim * (layer.kv_heads if whole else 1)),
            whole,
            program.address("rotation", layer.rotation, [max(lines, 1), rotated]),
            rotated,
            *kv,
            program.indices("positions", layout.rotation_lines, rows, (-1, lines)),
            program.indices("slots", layout.slots, rows, (-1, slots)),
            q.data_ptr(),
        )
        return q

    def attention(self, q: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        program, rows, entries = self._program(), len(q), layout.table.numel()
        if layer.window is not None and layer.window < 1:
            raise ValueError(f"window is {layer.window}, but must be at least 1, or None for no window")
        (kv, slots), window = _cache(program, layer, cache), int(min(layer.window or 2**31, 2**31))
        out, partials = program.result(rows, layer.heads * layer.head_dim), program.result(_PARTIAL_FLOATS)
        positions = program.indices("positions", layout.positions, rows, (-1, 2**31 - 1))
        starts, table = program.indices("starts", layout.starts, rows), program.indices("table", layout.table, entries)
        program.check("table", "spans", positions, starts, table, rows, entries, slots)
        program.add(
            "attention",
            program.activations("q", q, [rows, layer.heads, layer.head_dim]),
            *kv,
            *(positions, starts, program.indices("shared", layout.shared, rows), table),
            *(rows, window, float(layer.scale), partials.data_ptr(), _PARTIAL_FLOATS, out.data_ptr()),
        )
        return out

    def drop_gates(self, both: Tensor, layer: Attention) -> Tensor:
        return cpu_hybrid.gates(self._program(), cpu_hybrid.DROP, both, layer)

    def apply_gates(self, x: Tensor, both: Tensor, layer: Attention) -> Tensor:
        return cpu_hybrid.gates(self._program(), cpu_hybrid.APPLY, both, layer, x)

    def delta(self, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout) -> Tensor:
        return cpu_hybrid.delta(self._program(), projected, layer, snapshots, layout, None)

    def gated(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        program = self._program()
        out = program.result(len(x), len(weight) // 2)
        product = _product(program, x, weight, out, matrices=2)
        program.add("gated", *product, _is_gelu(activation))
        return out

    def add_norm(
        self, x: Tensor, weight: Matrix, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        program, hidden = self._program(), len(weight)
        out = program.result(len(x), hidden)
        product = _product(program, x, weight, out)
        norms = *_norm(program, "before_add", before_add, hidden), *_norm(program, "norm", norm, hidden)
        program.add("add_norm", *product, *norms, program.address("residual", residual, out.shape))
        return out, residual

    def add_branch(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        program, shape = self._program(), _matrix("delta", delta)
        norms = *_norm(program, "before_add", before_add, shape[1]), *_norm(program, "norm", norm, shape[1])
        written = program.address("delta", delta, shape), program.address("residual", residual, shape)
        program.add("add_branch", *norms, *shape, *written)
        return delta, residual

    def route(self, x: Tensor, router: Router, positions: Tensor | None = None) -> Routes:
        program, rows, count, chosen = self._program(), len(x), len(router.weight), router.chosen
        if not 0 < chosen <= count:
            raise ValueError(f"{chosen=} must be from 1 to the router's {count} experts")
        ints = (program.result(*size, dtype=torch.int32) for size in ([rows, chosen], [rows * chosen], [count + 1]))
        routes = Routes(next(ints), next(ints), next(ints), program.result(rows, chosen), program.result(rows, count))
        logits = program.result(rows, count)
        product = _product(program, x, router.weight, logits)
        padding = 0 if positions is None else program.indices("positions", positions, rows)
        softmax = router.normalise, router.abstains, routes.chances.data_ptr()
        program.add("route", *product, *_routes(program, routes), padding, *softmax)
        return routes

    def routed(self, x: Tensor, weight: Matrix, routes: Routes, activation: Activation | None = None) -> Tensor:
        program, matrices = self._program(), routes.expert_count * (2 if activation else 1)
        out = program.result(len(routes.order), len(weight) // matrices)
        product = _product(program, x, weight, out, matrices)
        way = 1 + _is_gelu(activation) if activation else 0
        program.add("routed", *product, *_routes(program, routes), _repeat(x, routes), way)
        return out

    def back_routed(self, x: Tensor, weight: Matrix, routes: Routes) -> Tensor:
        program = self._program()
        product, out = _back_product(program, x, weight, len(routes.order), routes.expert_count)
        program.add("routed", *product, *_routes(program, routes), _repeat(x, routes), 3)
        return out

    def mix(self, x: Tensor, routes: Routes, onto: Tensor | None = None) -> Tensor:
        program, shape = self._program(), (len(routes.experts), _matrix("x", x)[1])
        out, source = program.result(*shape), program.activations("x", x, [len(routes.order), shape[1]])
        start = 0 if onto is None else program.activations("onto", onto, shape)
        program.add("mix", source, start, *_routes(program, routes), *shape, out.data_ptr())
        return out

    def back_route(self, gradient: Tensor, x: Tensor, routes: Routes) -> Tensor:
        program, shape = self._program(), (len(routes.experts), _matrix("x", x)[1])
        out = program.result(shape[0], routes.expert_count)
        program.add(
            "back_route",
            program.activations("gradient", gradient, shape),
            program.activations("x", x, [len(routes.order), shape[1]]),
            *(program.address("chances", routes.chances, out.shape), *_routes(program, routes), *shape, out.data_ptr()),
        )
        return out

    def logits(self, x: Tensor, rows: Tensor, weight: Matrix) -> Tensor:
        program = self._program()
        out = program.result(rows.numel(), len(weight))
        product = _product(program, x, weight, out)
        program.add("logits", *product, program.indices("rows", rows, len(out), (0, len(x))))
        return out

    def tap(
        self, stream: Tensor, codes: Tensor, vectors: Tensor, read: bool, norm: Norm | None, x: Tensor
    ) -> Tensor | None:
        program, (rows, hidden) = self._program(), _matrix("stream", stream)
        copy = program.result(rows, hidden) if read else None
        program.add(
            "tap",
            program.address("stream", stream, stream.shape),
            program.indices("codes", codes, rows, (-len(vectors), len(vectors) + 1)),
            program.address("vectors", vectors, [len(vectors), hidden]),
            *_norm(program, "norm", norm, hidden),
            *(rows, hidden, program.address("x", x, stream.shape), 0 if copy is None else copy.data_ptr()),
        )
        return copy

    def project(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.logits(x, torch.arange(len(x), dtype=torch.int32, device="cpu"), weight)

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        program = self._program()
        product, out = _back_product(program, x, weight, len(x))
        program.add("back", *product)
        return out

    def top_k(self, logits: Tensor, k: int) -> tuple[Tensor, Tensor]:
        if k < 0:
            raise ValueError(f"k is {k}, but cannot be negative")
        program, (rows, vocabulary) = self._program(), _matrix("logits", logits)
        k = min(k, vocabulary)
        logprobs, ids = program.result(rows, k), program.result(rows, k, dtype=torch.int32)
        source = program.activations("logits", logits, logits.shape)
        program.add("top_k", source, rows, vocabulary, k, logprobs.data_ptr(), ids.data_ptr())
        return logprobs, ids

    def softmax(self, logits: Tensor, temperature: float = 1.0) -> tuple[Tensor, Tensor]:
        program, shape = self._program(), _matrix("logits", logits)
        shares, entropy = program.result(*shape), program.result(shape[0])
        source = program.activations("logits", logits, shape)
        program.add("softmax", source, *shape, 1 / temperature, SOFTMAX_FLOOR, shares.data_ptr(), entropy.data_ptr())
        return shares, entropy

    def sample(self, logits: Tensor, draws: Draws) -> Tensor:
        program, (rows, vocabulary) = self._program(), _matrix("logits", logits)
        tokens = program.result(rows, dtype=torch.int32)
        program.add(
            "sample",
            *(program.activations("logits", logits, logits.shape), rows, vocabulary),
            program.address("keys", draws.keys, [rows], torch.int64),
            program.address("counters", draws.counters, [rows], torch.int32),
            program.address("temperature", draws.temperature, [rows]),
            program.address("top_k", draws.top_k, [rows], torch.int32),
            program.address("top_p", draws.top_p, [rows]),
            tokens.data_ptr(),
        )
        return tokens

    def perturb(self, latents: Tensor, sigma: float, key: int, step: int, samples: int) -> Tensor:
        return self._noise(latents, None, sigma, key, step, samples)

    def update(self, latents: Tensor, weights: Tensor, key: int, step: int) -> Tensor:
        return self._noise(latents, weights, 1.0, key, step, len(weights))

    def _noise(
        self, latents: Tensor, weights: Tensor | None, sigma: float, key: int, step: int, samples: int
    ) -> Tensor:
        if samples < 1 or not 0 <= key < 2**63:
            raise ValueError(f"{samples=} must be at least 1, and {key=} must be from 0 to 2**63 - 1")
        program = self._program()
        out = program.result(*([samples] if weights is None else []), *latents.shape)
        program.add(
            "noise",
            program.activations("latents", latents, latents.shape),
            0 if weights is None else program.activations("weights", weights, [samples]),
            *(latents.numel(), samples, int(key), int(step), float(sigma), out.data_ptr()),
        )
        return out
