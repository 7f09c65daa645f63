"""A layer's routed experts, which stand where other layers have an `Mlp`."""

from dataclasses import dataclass

from torch import Tensor

from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Activation, Norm, Router
from latentfuse_kernels.matrix import Matrix


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each row takes a few. A matrix holds the rows of one expert after another's."""

    router: Router
    gate_up: Matrix
    down: Matrix
    activation: Activation

    @property
    def expert_bytes(self) -> int:
        return (self.gate_up.nbytes + self.down.nbytes) // len(self.router.weight)

    @property
    def token_bytes(self) -> int:
        """The size of the weights that one token reads."""
        return self.router.weight.nbytes + self.router.chosen * self.expert_bytes

    def add_to(
        self,
        ops: Ops,
        x: Tensor,
        before_add: Norm | None,
        residual: Tensor,
        norm: Norm,
        positions: Tensor | None = None,
    ) -> tuple[Tensor, Tensor]:
        """As `Mlp.add_to`. With `positions`, rows of padding read no experts."""
        routes = ops.route(x, self.router, positions)
        inner = ops.routed(x, self.gate_up, routes, self.activation)
        return ops.add_branch(ops.mix(ops.routed(inner, self.down, routes), routes), before_add, residual, norm)
