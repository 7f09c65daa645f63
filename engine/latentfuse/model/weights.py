"""The decoder's weights, taken from a transformers model so that both can use one copy."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse.model.spec import LayerSpec, Spec
from latentfuse_kernels import Ops
from latentfuse_kernels.arguments import Attention, Norm


@dataclass(frozen=True)
class Layer:
    attention_norm: Norm
    attention: Attention
    output: Tensor
    output_norm: Norm | None
    mlp_norm: Norm
    gate_up: Tensor
    down: Tensor
    down_norm: Norm | None


@dataclass(frozen=True)
class Weights:
    embedding: Tensor
    embedding_scale: float
    layers: tuple[Layer, ...]
    final_norm: Norm
    head: Tensor

    @property
    def step_bytes(self) -> int:
        """The size of the matrices that every step reads."""
        matrices = [m for it in self.layers for m in (it.attention.weight, it.output, it.gate_up, it.down)]
        return sum(matrix.nbytes for matrix in [*matrices, self.head])


def take_weights(model: Any, spec: Spec, ops: Ops, dtype: torch.dtype, device: torch.device, share: bool) -> Weights:
    """Lay the model's weights out for the kernels, a matrix at a time.

    With `share`, its parameters come to lie in the result's rows and their old memory is freed. Otherwise it is
    left as it was.
    """

    def join(*parameters: nn.Parameter) -> Tensor:
        sizes = [len(parameter) for parameter in parameters]
        known = getattr(parameters[0].untyped_storage(), "joined", None)  # by an earlier engine
        if known is not None and (known.dtype, known.device, len(known)) == (dtype, device, sum(sizes)):
            pairs = zip(parameters, known.split(sizes), strict=True)
            if all(placement(parameter) == placement(part) for parameter, part in pairs):
                return known
        whole = ops.allocate((sum(sizes), *parameters[0].shape[1:]), dtype, device)
        for parameter, part in zip(parameters, whole.split(sizes), strict=True):
            part.copy_(parameter.detach())
            if share:  # through an alias, as a parameter that was made in inference mode can only take such data
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = _with_own_storage(part, whole)
        return whole

    def norm(module: Any) -> Norm:
        return Norm(join(module.weight), spec.eps, offset=float(spec.gemma))

    def layer(block: Any, layer_spec: LayerSpec) -> Layer:
        source, mlp = block.self_attn, block.mlp
        projections = (source.q_proj, source.k_proj, source.v_proj)
        attention = Attention(
            weight=join(*(projection.weight for projection in projections)),
            bias=None if source.q_proj.bias is None else join(*(projection.bias for projection in projections)),
            q_norm=norm(source.q_norm) if hasattr(source, "q_norm") else None,
            k_norm=norm(source.k_norm) if hasattr(source, "k_norm") else None,
            rotation=layer_spec.rotation,
            heads=spec.heads,
            kv_heads=spec.kv_heads,
            head_dim=spec.head_dim,
            scale=spec.attention_scale,
            window=layer_spec.window,
        )
        return Layer(
            attention_norm=norm(block.input_layernorm),
            attention=attention,
            output=join(source.o_proj.weight),
            output_norm=norm(block.post_attention_layernorm) if spec.gemma else None,
            mlp_norm=norm(block.pre_feedforward_layernorm if spec.gemma else block.post_attention_layernorm),
            gate_up=join(mlp.gate_proj.weight, mlp.up_proj.weight),
            down=join(mlp.down_proj.weight),
            down_norm=norm(block.post_feedforward_layernorm) if spec.gemma else None,
        )

    body, head = model.get_decoder(), model.get_output_embeddings().weight
    embedding = join(body.embed_tokens.weight)
    return Weights(
        embedding=embedding,
        # transformers rounds the scale to the weights' dtype.
        embedding_scale=float(torch.tensor(spec.hidden**0.5).to(dtype)) if spec.gemma else 1.0,
        layers=tuple(layer(*pair) for pair in zip(body.layers, spec.layers, strict=True)),
        final_norm=norm(body.norm),
        head=embedding if head is body.embed_tokens.weight else join(head),
    )


def text_parameters(model: Any) -> list[nn.Parameter]:
    """The decoder's and the head's: those that `take_weights` reads."""
    parts = (model.get_decoder(), model.get_output_embeddings())
    return [parameter for part in parts if part is not None for parameter in part.parameters()]


def placement(tensor: Tensor) -> tuple[Any, ...]:
    """Equal for two tensors that read the same memory in the same way."""
    return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype


def _with_own_storage(part: Tensor, whole: Tensor) -> Tensor:
    """The same memory, kept alive. safetensors refuses to save or load a tensor that is only a part of its storage."""
    start = int(part.storage_offset()) * part.itemsize
    storage: Any = whole.untyped_storage()[start : start + part.nbytes]
    storage.joined = whole
    return torch.empty(0, dtype=part.dtype, device=part.device).set_(storage, 0, part.shape, part.stride())


def require_plain_modules(model: Any) -> None:
    """Reading `.weight` of an adapter or a quantised layer would silently give another model."""
    if model.get_output_embeddings() is None:
        raise ValueError(f"{type(model).__name__} has no language-model head; load it with AutoModelForCausalLM")
    if getattr(model.get_output_embeddings(), "bias", None) is not None:
        raise ValueError("lm_head has a bias, which is not supported")
    for name, module in [*model.get_decoder().named_modules(), ("lm_head", model.get_output_embeddings())]:
        if name.endswith(("_proj", "lm_head")) and type(module) is not nn.Linear:
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise ValueError(f"{name} is a {kind}, not a plain Linear; merge adapters and use unquantised weights")
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            raise ValueError(f"{name} has no weights in memory (meta device); load the model without offloading")
