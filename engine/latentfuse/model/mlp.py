"""A layer's gated MLP."""

from dataclasses import dataclass

from torch import Tensor

from latentfuse.model.cost import Cost
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Activation, Norm
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.matrix import Matrix


@dataclass(frozen=True)
class Mlp:
    gate_up: Matrix
    down: Matrix
    activation: Activation

    @property
    def token_bytes(self) -> int:
        """The size of the weights that one token reads."""
        return self.gate_up.nbytes + self.down.nbytes

    @property
    def cost(self) -> Cost:
        return Cost.of_products(self.gate_up, self.down)

    def add_to(
        self, ops: Ops, x: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        """Add its output for `x` to the residual stream. Returns what `Ops.add_norm` does."""
        return ops.add_norm(ops.gated(x, self.gate_up, self.activation), self.down, before_add, residual, norm)

    def backward(self, ops: GradientOps, gradient: Tensor, kept: list[Tensor]) -> Tensor:
        """The gradient at `x`, from that at its own output, before any norm. It pops what its ops have kept."""
        inner = ops.back_project(gradient, self.down)
        return ops.back_project(ops.back_activate(inner, kept.pop(), self.activation), self.gate_up)
