"""The ops of a pass that is differentiated, in plain torch: the specification of the backward kernels.

Every gradient is fp32, whatever the model's dtype. `back_x` turns the gradient at x's result into that at its input.
"""

from collections.abc import Callable
from functools import cache, partial

import torch
from torch import Tensor

from latentfuse_kernels import delta
from latentfuse_kernels.arguments import Activation, Attention, DeltaNet, Layout, Norm
from latentfuse_kernels.matrix import Matrix
from latentfuse_kernels.reference import Ops, activated, causal_attention, joined, rms_norm, split_gates


def _pull_back(function: Callable[[Tensor], Tensor], x: Tensor, gradient: Tensor) -> Tensor:
    return torch.autograd.functional.vjp(function, x.float(), gradient)[1]


@cache
def _zeros(size: int, device: torch.device) -> Tensor:
    return torch.zeros(size, dtype=torch.float32, device=device)


class GradientOps(Ops):
    """Its forward ops append to `kept` what the backward ops need, and a backward pass pops that in reverse.

    A backend inherits from this and then from its `Ops`, and overrides the methods from `activate` on.
    """

    graph_rows = 256  # a captured pass keeps its activations' memory for good
    kept: list[Tensor]

    def norm(self, residual: Tensor, norm: Norm) -> Tensor:
        self.kept.append(residual)
        return super().norm(residual, norm)

    def qkv(self, x: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        if layer.q_norm:
            self.kept.append(self.project(x, layer.weight))
        return super().qkv(x, layer, cache, layout)

    def attention(self, q: Tensor, layer: Attention, cache: Tensor, layout: Layout) -> Tensor:
        self.kept += cache, q, (mixed := super().attention(q, layer, cache, layout))
        return mixed

    def gated(self, x: Tensor, weight: Matrix, activation: Activation) -> Tensor:
        self.kept.append(both := self.project(x, weight))
        return self.activate(both, activation, x.dtype)

    def add_norm(
        self, x: Tensor, weight: Matrix, before_add: Norm | None, residual: Tensor, norm: Norm
    ) -> tuple[Tensor, Tensor]:
        return self.add_branch(self.project(x, weight), before_add, residual, norm)

    def add_branch(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """`add_norm` for a branch's fp32 output. Every branch ends here, as `Decoder.backward` pops what it keeps."""
        x, stream = self.join(delta, before_add, residual, norm)
        self.kept += (delta, stream) if before_add else (stream,)
        return x, stream

    def activate(self, both: Tensor, activation: Activation, dtype: torch.dtype) -> Tensor:
        """What `gated` does after its product `both`, in the activations' `dtype`."""
        return activated(both, activation).to(dtype)

    def join(self, delta: Tensor, before_add: Norm | None, residual: Tensor, norm: Norm) -> tuple[Tensor, Tensor]:
        """What `add_norm` does after its product `delta`, but `residual` stays as it is."""
        return joined(delta, before_add, residual, norm)

    def back_activate(self, gradient: Tensor, both: Tensor, activation: Activation) -> Tensor:
        return _pull_back(lambda both: activated(both, activation), both, gradient)

    def back_norm(self, gradient: Tensor, x: Tensor, norm: Norm, passing: Tensor | None = None) -> Tensor:
        """`passing` is added: the gradient that reaches `x` around the norm, along the residual stream."""
        return _pull_back(lambda x: rms_norm(x, norm), x, gradient) + (0 if passing is None else passing)

    def add(self, first: Tensor, second: Tensor) -> Tensor:
        """The sum of two gradients, as an op that can be captured: the first passes a norm that changes nothing."""
        width = first.shape[1]
        return self.back_norm(first, first, Norm(_zeros(width, first.device), None, 1.0), second)

    def back_attention(
        self, gradient: Tensor, mixed: Tensor, q: Tensor, cache: Tensor, layer: Attention, layout: Layout, longest: int
    ) -> Tensor:
        """[T, (heads + 2 * kv_heads) * D], at each row's q, k and v. Keys that no row of the step wrote are constants.

        `mixed` is what `attention` gave. A sequence has at most `longest` rows, which are in order and have one start.
        """
        sizes = [layer.heads, layer.kv_heads, layer.kv_heads]
        result = gradient.new_zeros(len(q), sum(sizes), layer.head_dim)
        for start in layout.starts[layout.positions >= 0].unique():
            [rows] = ((layout.starts == start) & (layout.positions >= 0)).nonzero(as_tuple=True)
            slots = layout.table[start : start + layout.positions[rows[-1]] + 1].long()
            inputs = q[rows].float(), *cache[:, :, slots].transpose(1, 2).float()
            _, parts = torch.autograd.functional.vjp(partial(causal_attention, layer=layer), inputs, gradient[rows])
            result[rows] = torch.cat([part[-len(rows) :] for part in parts], 1)
        return result.flatten(1)

    def back_rotate(self, gradient: Tensor, projected: Tensor | None, layer: Attention, layout: Layout) -> Tensor:
        """Through `qkv`'s rotation, and through its norms if it has any. Those need their input, `projected`."""
        cos, sin = layer.rotation[layout.rotation_lines.long(), None].chunk(2, dim=-1)
        sizes, half = [size * layer.head_dim for size in (layer.heads, layer.kv_heads, layer.kv_heads)], cos.shape[-1]
        parts = list(gradient.split(sizes, 1))
        for index, norm in enumerate([layer.q_norm, layer.k_norm]):
            low, high, rest = parts[index].unflatten(1, (-1, layer.head_dim)).tensor_split([half, 2 * half], -1)
            parts[index] = torch.cat([low * cos + high * sin, high * cos - low * sin, rest], -1).flatten(1)
            if norm and projected is not None:
                at, x = (it.reshape(-1, len(norm.weight)) for it in (parts[index], projected.split(sizes, 1)[index]))
                parts[index] = self.back_norm(at, x, norm).view(len(gradient), -1)
        return torch.cat(parts, 1)

    def back_gates(self, at_qkv: Tensor, at_gated: Tensor, gated: Tensor, both: Tensor, layer: Attention) -> Tensor:
        """At `both`, from the gradients at `drop_gates`' result and at `gated`, which `apply_gates` gave."""
        q, gates, rest = split_gates(result := torch.empty_like(both), layer)
        q[:], rest[:] = at_qkv[:, : -rest.shape[1]].view_as(q), at_qkv[:, -rest.shape[1] :]
        gates[:] = (at_gated * gated).view_as(q) * (-split_gates(both, layer)[1]).sigmoid()
        return result

    def back_delta(
        self, gradient: Tensor, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout
    ) -> Tensor:
        """Each walk is one sequence's rows, and saves nothing. The snapshots are constants."""
        assert layout.walks is not None
        result = torch.zeros_like(projected)
        for load, _, rows in delta.read_walks(layout.walks.tolist()):
            walk = partial(delta.walk, layer=layer, state=delta.loaded(snapshots, load))
            result[rows] = _pull_back(lambda x, walk=walk: walk(x)[0], projected[rows], gradient[rows])  # type: ignore[misc]
        return result


def gradient_ops_for(ops: Ops) -> GradientOps:
    """On the same kernels as `ops`, with memory of its own for what it captures."""
    if ops.name == Ops.name:
        return GradientOps()
    if ops.name.startswith("cpu-"):
        from latentfuse_kernels.cpu_backward import CpuGradientOps

        return CpuGradientOps(ops.name.removeprefix("cpu-"))
    from latentfuse_kernels.gpu import GpuOps
    from latentfuse_kernels.gpu.backward import GpuGradientOps

    assert isinstance(ops, GpuOps)
    return GpuGradientOps(ops.device, ops.batch_invariant, ops.target)
