"""The one decoder, for every family, device and kind of step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from latentfuse.model.blocks import Weights
from latentfuse.model.spec import Spec
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Norm

Attend = Callable[[int, Attention, Tensor], Tensor]  # a layer's index, weights and normed input to [T, heads * D]
# Called at each point of the residual stream with the point's number, the next block's input, the stream, and the
# norm from the stream to that input. It may edit both in place. At the final point they are one, with no norm.
AtPoint = Callable[[int, Tensor, Tensor, Norm | None], None]


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    weights: Weights

    def forward(self, residual: Tensor, ops: Ops, attend: Attend, tap: AtPoint = lambda *_: None) -> Tensor:
        """Input vectors [T, H] fp32 to final hidden states, after the last norm."""
        layers = self.weights.layers
        next_norms = [*(layer.attention_norm for layer in layers[1:]), self.weights.final_norm]
        x = ops.norm(residual, layers[0].attention_norm)
        for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
            x = attend(index, layer.attention, x)
            x, residual = ops.add_norm(x, layer.output, layer.attention_output_norm, residual, layer.mlp_norm)
            x, residual = layer.mlp.add_to(ops, x, layer.mlp_output_norm, residual, next_norm)
            tap(index, x, residual, next_norm)
        tap(len(layers), x, x, None)
        return x
