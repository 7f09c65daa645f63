"""The one decoder, for every family, device and kind of step."""

from collections.abc import Callable
from dataclasses import dataclass

from torch import Tensor

from latentfuse.model.spec import Spec
from latentfuse.model.weights import Weights
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention

Attend = Callable[[int, Attention, Tensor], Tensor]  # a layer's index, weights and normed input to [T, heads * D]


@dataclass(frozen=True)
class Decoder:
    spec: Spec
    weights: Weights

    def forward(self, residual: Tensor, ops: Ops, attend: Attend) -> Tensor:
        """Input vectors [T, H] fp32 to final hidden states, after the last norm."""
        layers = self.weights.layers
        next_norms = [*(layer.attention_norm for layer in layers[1:]), self.weights.final_norm]
        x = ops.norm(residual, layers[0].attention_norm)
        for index, (layer, next_norm) in enumerate(zip(layers, next_norms, strict=True)):
            x = attend(index, layer.attention, x)
            x, residual = ops.add_norm(x, layer.output, layer.output_norm, residual, layer.mlp_norm)
            x = ops.gated(x, layer.gate_up, self.spec.activation)
            x, residual = ops.add_norm(x, layer.down, layer.down_norm, residual, next_norm)
        return x
