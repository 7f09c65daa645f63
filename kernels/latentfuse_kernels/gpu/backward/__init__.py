"""The ops that gradients need, in Triton. No backward kernel gives a row bits that depend on other sequences."""

import torch
from torch import Tensor

from latentfuse_kernels.arguments import Activation, Attention, DeltaNet, Layout, Norm
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.gpu import GpuOps, gates
from latentfuse_kernels.gpu.backward import attention, delta, product, rows
from latentfuse_kernels.gpu.norm import add_norm
from latentfuse_kernels.gpu.parts import add_parts
from latentfuse_kernels.matrix import Matrix


class GpuGradientOps(GradientOps, GpuOps):
    back_norm = staticmethod(rows.back_norm)
    back_rotate = staticmethod(rows.back_rotate)
    back_attention = staticmethod(attention.back_attention)

    def project(self, x: Tensor, weight: Matrix) -> Tensor:
        return self.linear(x, weight)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        projected = self.project(x, layer.weight)
        self.kept += [projected] if layer.q_norm else []
        return self.rotate(projected, layer, cache, layout)

    def activate(self, both: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
        return rows.activate(None, both, activation, both.new_empty(len(both), both.shape[1] // 2, dtype=dtype))

    def join(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        stream = add_parts(residual[None], self.target)  # a copy
        return add_norm(delta[None], before_add, stream, norm, self.target), stream

    def back_activate(self, gradient: Tensor, both: Tensor, activation: Activation) -> Tensor:
        return rows.activate(gradient, both, activation, torch.empty_like(both))

    def back_gates(self, at_qkv: Tensor, at_gated: Tensor, gated: Tensor, both: Tensor, layer: Attention) -> Tensor:
        return gates.gates("back", both, layer, self.target, gated, at_qkv, at_gated)

    def back_delta(
        self, gradient: Tensor, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout
    ) -> Tensor:
        return delta.back_delta(gradient, projected, layer, snapshots, layout, self.target)

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        return product.back_project(x, weight, self.target)
