"""A layer's routed experts, which stand where other layers have an `Mlp`."""

from __future__ import annotations

from dataclasses import dataclass

from torch import Tensor

from latentfuse.model.cost import Cost
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Activation, Norm, Router, Routes
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.matrix import Matrix


@dataclass(frozen=True)
class Experts:
    """Gated MLPs, of which each row takes a few. A matrix holds the rows of one expert after another's."""

    router: Router
    gate_up: Matrix
    down: Matrix
    activation: Activation
    shared: Experts | None = None  # one more expert, which every row takes, with a router of its own

    @property
    def expert_bytes(self) -> int:
        return (self.gate_up.nbytes + self.down.nbytes) // len(self.router.weight)

    @property
    def token_bytes(self) -> int:
        """The size of the weights that one token reads."""
        own = self.router.weight.nbytes + self.router.chosen * self.expert_bytes
        return own + (self.shared.token_bytes if self.shared else 0)

    @property
    def cost(self) -> Cost:
        chosen = Cost.of_products(self.gate_up, self.down, share=self.router.chosen / len(self.router.weight))
        return Cost.of_products(self.router.weight) + chosen + (self.shared.cost if self.shared else Cost())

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
        return ops.add_branch(self._forward(ops, x, positions), before_add, residual, norm)

    def _forward(self, ops: Ops, x: Tensor, positions: Tensor | None) -> Tensor:
        onto = self.shared._forward(ops, x, positions) if self.shared else None
        routes = ops.route(x, self.router, positions)
        if isinstance(ops, GradientOps):
            both = ops.routed(x, self.gate_up, routes)
            results = ops.routed(ops.activate(both, self.activation, x.dtype), self.down, routes)
            ops.kept += both, results, *routes
        else:
            results = ops.routed(ops.routed(x, self.gate_up, routes, self.activation), self.down, routes)
        return ops.mix(results, routes, onto)

    def backward(self, ops: GradientOps, gradient: Tensor, kept: list[Tensor]) -> Tensor:
        """As `Mlp.backward`: through the chosen experts, and through their shares. The choice itself is a constant."""
        routes = Routes(*[kept.pop() for _ in Routes._fields][::-1])
        through_shares = ops.back_project(ops.back_route(gradient, kept.pop(), routes), self.router.weight)
        # Each step is linear in the gradient, so the shares can wait for the last.
        inner = ops.back_activate(ops.back_routed(gradient, self.down, routes), kept.pop(), self.activation)
        own = ops.mix(ops.back_routed(inner, self.gate_up, routes), routes, through_shares)
        return ops.add(own, self.shared.backward(ops, gradient, kept)) if self.shared else own
