"""The ops that gradients need, in Triton. No backward kernel gives a row bits that depend on other sequences."""

import torch
from torch import Tensor

from latentfuse_kernels.arguments import Activation, Attention, Layout, Norm
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.gpu import GpuOps
from latentfuse_kernels.gpu.backward import attention, product, rows
from latentfuse_kernels.gpu.norm import add_norm
from latentfuse_kernels.gpu.rope import rope_write
from latentfuse_kernels.matrix import Matrix


class GpuGradientOps(GradientOps, GpuOps):
    back_norm = staticmethod(rows.back_norm)
    back_rotate = staticmethod(rows.back_rotate)
    back_attention = staticmethod(attention.back_attention)

    def project(self, x: Tensor, weight: Matrix) -> Tensor:
        parts = self._project(x, weight)
        return parts[0] if len(parts) == 1 else product.add_parts(parts)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        projected = self.project(x, layer.weight)
        self.kept += [projected] if layer.q_norm else []
        return rope_write(projected[None], layer, cache, layout, self.target)

    def activate(self, both: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
        return rows.activate(None, both, activation, both.new_empty(len(both), both.shape[1] // 2, dtype=dtype))

    def join(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        stream = product.add_parts(residual[None])  # a copy
        return add_norm(delta[None], before_add, stream, norm, self.target), stream

    def back_activate(self, gradient: Tensor, both: Tensor, activation: Activation) -> Tensor:
        return rows.activate(gradient, both, activation, torch.empty_like(both))

    def back_project(self, x: Tensor, weight: Matrix) -> Tensor:
        return product.back_project(x, weight, self.target)
