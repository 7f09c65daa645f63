"""The one decoder, for every family, device and kind of step."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from latentfuse.model.blocks import Weights
from latentfuse.model.mixers import Mixer, back_mix
from latentfuse.model.spec import Spec
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Layout, Norm
from latentfuse_kernels.backward import GradientOps
from latentfuse_kernels.matrix import Matrix

Attend = Callable[[int, Mixer, Tensor], Tensor]  # a layer's index, mixer and normed input to what `mix` gives
# Called at each point of the residual stream with the point's number, the next block's input, the stream, and the
# norm from the stream to that input. It may edit both in place. At the final point they are one, with no norm.
AtPoint = Callable[[int, Tensor, Tensor, Norm | None], None]
INPUTS = -1  # the point below the first layer


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    weights: Weights

    def part(self, layers: range) -> "Decoder":
        """Those layers alone, from one point of the residual stream to another. Its head is a few rows of zeros."""
        spec, weights, own = self.spec, self.weights, slice(layers.start, layers.stop)
        head = Matrix(torch.zeros(128, spec.hidden, dtype=weights.dtype, device=weights.head.device))
        spec = replace(spec, layers=spec.layers[own], input_scale=1.0)
        return Decoder(spec, replace(weights, layers=weights.layers[own], head=head))

    def forward(
        self, residual: Tensor, ops: Ops, attend: Attend, tap: AtPoint = lambda *_: None, wanted: Tensor | None = None
    ) -> Tensor:
        """Input vectors [T, H] fp32 to final hidden states, after the last norm: of all rows, or of those `wanted`."""
        layers = self.weights.layers
        next_norms = [*(layer.attention_norm for layer in layers[1:]), self.weights.final_norm]
        x = ops.norm(residual, layers[0].attention_norm)
        for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
            x = attend(index, layer.attention, x)
            if wanted is not None and layer is layers[-1]:  # the other rows have left their KV, and are done
                x, residual = ops.pick(x, wanted), ops.pick(residual, wanted)
                if not len(wanted):
                    return residual
            x, residual = ops.add_norm(x, layer.output, layer.attention_output_norm, residual, layer.mlp_norm)
            x, residual = layer.mlp.add_to(ops, x, layer.mlp_output_norm, residual, next_norm)
            tap(index, x, residual, next_norm)
        tap(len(layers), x, x, None)
        return x

    def backward(
        self,
        at_logits: Tensor,
        ops: GradientOps,
        kept: list[Tensor],
        layout: Layout,
        longest: int,
        lowest: int,
        tap: Callable[[int, Tensor], None],
    ) -> Tensor | None:
        """Carry the logits' gradient down to the point `lowest`, popping what `forward` left in `GradientOps.kept`.

        `tap` gets each point's number and gradient, and may edit that in place. Returns the gradient at INPUTS.
        """
        layers = self.weights.layers

        def at_branch(gradient: Tensor, norm: Norm | None) -> Tensor:
            return ops.back_norm(gradient, kept.pop(), norm) if norm else gradient

        # `x` is the gradient at a block's normed input, and `stream` that at the residual stream.
        x, stream, norm = ops.back_project(at_logits, self.weights.head), None, self.weights.final_norm
        tap(len(layers), x)
        for index in reversed(range(lowest, len(layers))):
            stream = ops.back_norm(x, kept.pop(), norm, stream)
            tap(index, stream)
            if index > lowest:
                layer, attention = layers[index], layers[index].attention
                x = layer.mlp.backward(ops, at_branch(stream, layer.mlp_output_norm), kept)
                stream = ops.back_norm(x, kept.pop(), layer.mlp_norm, stream)
                x = ops.back_project(at_branch(stream, layer.attention_output_norm), layer.output)
                x = back_mix(ops, x, attention, kept, layout, longest)
                x, norm = ops.back_project(x, attention.weight), layer.attention_norm
        return stream if lowest == INPUTS else None
