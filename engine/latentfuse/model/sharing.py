"""The decoder's weights, taken from a transformers model so that both can use one copy."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse import compat
from latentfuse.model.blocks import EMBEDDING, HEAD, Store, Weights, build_weights, row_major
from latentfuse.model.lora import Merged, Update
from latentfuse.model.names import stored_parts
from latentfuse.model.spec import Spec
from latentfuse.model.stored import fill
from latentfuse_kernels import Ops


def take_weights(
    model: Any,
    spec: Spec,
    ops: Ops,
    dtype: torch.dtype,
    device: torch.device,
    share: bool,
    updates: Mapping[str, Sequence[Update]] = {},
    store: Store = row_major,
) -> Weights:
    """Lay the model's weights out for the kernels, a matrix at a time.

    With `share`, its parameters come to lie in the result's rows and their old memory is freed. Otherwise it is
    left as it was. A matrix with LoRA `updates` is always a copy, as are those that are joined with it.
    """

    named = dict(compat.decoder(model).named_parameters(remove_duplicate=False))
    named[HEAD] = model.get_output_embeddings().weight

    def join(shapes: dict[str, tuple[int, ...]]) -> Tensor:
        if (parts := stored_parts(shapes, named)) != shapes:  # experts, each in modules of its own
            return join(parts).view(*shapes.values())
        parameters = [named[name] for name in shapes]
        for parameter, (name, shape) in zip(parameters, shapes.items(), strict=True):
            if parameter.shape != shape:
                raise ValueError(f"{name} has the shape {list(parameter.shape)}, but the config gives {list(shape)}")
        sizes = [len(parameter) for parameter in parameters]
        plain = updates.keys().isdisjoint(shapes)
        known = getattr(parameters[0].untyped_storage(), "joined", None)  # by an earlier engine
        if plain and known is not None and (known.dtype, known.device, len(known)) == (dtype, device, sum(sizes)):
            pairs = zip(parameters, known.split(sizes), strict=True)
            if all(placement(parameter) == placement(part) for parameter, part in pairs):
                return known
        whole = ops.allocate((sum(sizes), *parameters[0].shape[1:]), dtype, device)
        for name, parameter, part in zip(shapes, parameters, whole.split(sizes), strict=True):
            if name in updates:
                fill(part, Merged(parameter, updates[name]))
            else:
                part.copy_(parameter.detach())
            if (
                share and plain
            ):  # through an alias, as a parameter that was made in inference mode can only take such data
                with torch.inference_mode(parameter.is_inference()):
                    parameter.data = _with_own_storage(part, whole)
        return whole

    tied = named[HEAD] is named[EMBEDDING] and updates.keys().isdisjoint((HEAD, EMBEDDING))
    return build_weights(spec, join, tied, store)


def text_parameters(model: Any) -> list[nn.Parameter]:
    """The decoder's and the head's: those that `take_weights` reads."""
    parts = (compat.decoder(model), model.get_output_embeddings())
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
    for name, module in [*compat.decoder(model).named_modules(), ("lm_head", model.get_output_embeddings())]:
        if re.search(r"(_proj(_\w+)?|expert_gate|lm_head)$", name) and type(module) is not nn.Linear:
            kind = f"{type(module).__module__}.{type(module).__name__}"
            raise ValueError(f"{name} is a {kind}, not a plain Linear; merge adapters and use unquantised weights")
        if any(parameter.is_meta for parameter in module.parameters(recurse=False)):
            raise ValueError(f"{name} has no weights in memory (meta device); load the model without offloading")
