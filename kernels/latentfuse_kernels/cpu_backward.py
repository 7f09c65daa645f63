"""The ops that gradients need, through csrc. backward_program.h lays out their fields."""

import torch
from torch import Tensor

from latentfuse_kernels import cpu_hybrid
from latentfuse_kernels.arguments import Activation, Attention, DeltaNet, Layout, Norm
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.cpu import CpuOps, _back_product, _cache, _columns, _matrix, _norm
from latentfuse_kernels.cpu_program import Program
from latentfuse_kernels.matrix import Matrix

ACTIVATE, JOIN, NORM, ATTENTION, ROTATE, PROJECT = range(6)
SEGMENTS = 8  # the most that back_pairs.h cuts a product into


def _addresses(program: Program, shape: tuple[int, ...], **tensors: Tensor | None) -> list[int]:
    return [0 if tensor is None else program.activations(name, tensor, shape) for name, tensor in tensors.items()]


class CpuGradientOps(GradientOps, CpuOps):
    def activate(self, both: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
        return self.back_activate(None, both, activation)

    def back_activate(self, gradient: Tensor | None, both: Tensor, activation: Activation) -> Tensor:
        program, rows, inner = self._program(), len(both), _matrix("both", both)[1] // 2
        out = program.result(rows, inner if gradient is None else 2 * inner)
        sources = _addresses(program, (rows, 2 * inner), both=both) + _addresses(program, (rows, inner), x=gradient)
        program.add("backward", ACTIVATE, *sources, rows, inner, activation == "gelu_tanh", out.data_ptr())
        return out

    def join(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        program, shape = self._program(), _matrix("delta", delta)
        stream, out = program.result(*shape), program.result(*shape)
        sources = _addresses(program, shape, delta=delta, residual=residual)
        norms = *_norm(program, "before_add", before_add, shape[1]), *_norm(program, "norm", norm, shape[1])
        program.add("backward", JOIN, *sources, *norms, *shape, stream.data_ptr(), out.data_ptr())
        return out, stream

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        """Unlike `CpuOps.back_project`, it rounds `x` where the forward products do, and is twice as fast there."""
        program, spare = self._program(), _matrix("x", x)[1] + 32 + SEGMENTS * (_columns("weight", weight) + 32)
        product, out = _back_product(program, x, weight, len(x), spare=spare)
        program.add("backward", PROJECT, *product)
        return out

    def back_norm(self, gradient: Tensor, x: Tensor, norm: Norm, passing: Tensor | None = None) -> Tensor:
        program, shape = self._program(), _matrix("x", x)
        out, sources = program.result(*shape), _addresses(program, shape, gradient=gradient, x=x, passing=passing)
        program.add("backward", NORM, *sources, *_norm(program, "norm", norm, shape[1]), *shape, out.data_ptr())
        return out

    def back_attention(
        self, gradient: Tensor, mixed: Tensor, q: Tensor, cache: Tensor, layer: Attention, layout: Layout, longest: int
    ) -> Tensor:
        program, rows, entries = self._program(), len(q), layout.table.numel()
        kv, slots = _cache(program, layer, cache)
        out = program.result(rows, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
        recent = program.result(rows, layer.heads, longest, 2)
        places = [program.indices("positions", layout.positions, rows, (-1, 2**31 - 1))]
        places += program.indices("starts", layout.starts, rows), program.indices("table", layout.table, entries)
        program.check("table", "spans", *places, rows, entries, slots)
        program.add(
            "backward",
            ATTENTION,
            program.activations("gradient", gradient, [rows, layer.heads * layer.head_dim]),
            program.activations("q", q, [rows, layer.heads, layer.head_dim]),
            *(*kv, *places, rows, min(max(layer.window or 2**31, 1), 2**31), longest),
            *(float(layer.scale), recent.data_ptr(), out.data_ptr()),
        )
        return out

    def back_rotate(self, gradient: Tensor, projected: Tensor | None, layer: Attention, layout: Layout) -> Tensor:
        program, rows, heads = self._program(), len(gradient), (layer.heads, layer.kv_heads)
        whole, lines = layer.norms_whole_projection, len(layer.rotation)
        rotated = min(_matrix("rotation", layer.rotation)[1], layer.head_dim)
        q_size, k_size = (layer.head_dim * (count if whole else 1) for count in heads)
        out = program.result(rows, (layer.heads + 2 * layer.kv_heads) * layer.head_dim)
        program.add(
            "backward",
            ROTATE,
            *_addresses(program, out.shape, gradient=gradient, projected=projected if layer.q_norm else None),
            *(*_norm(program, "q_norm", layer.q_norm, q_size), *_norm(program, "k_norm", layer.k_norm, k_size)),
            program.address("rotation", layer.rotation, [max(lines, 1), rotated]),
            program.indices("positions", layout.rotation_lines, rows, (-1, lines)),
            *(rows, *heads, layer.head_dim, rotated, whole, out.data_ptr()),
        )
        return out

    def back_gates(self, at_qkv: Tensor, at_gated: Tensor, gated: Tensor, both: Tensor, layer: Attention) -> Tensor:
        return cpu_hybrid.gates(self._program(), cpu_hybrid.BACK, both, layer, gated, at_qkv, at_gated)

    def back_delta(
        self, gradient: Tensor, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout
    ) -> Tensor:
        return cpu_hybrid.delta(self._program(), projected, layer, snapshots, layout, gradient)
