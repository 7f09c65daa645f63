"""Which models, in which state, the engine can stand in for."""

from typing import Any

import torch
from torch import nn
from torch.overrides import _get_current_function_mode_stack
from torch.utils._device import DeviceContext

from latentfuse import compat
from latentfuse.model.families import FAMILIES
from latentfuse.model.inspection import Inspection, require_no_global_hooks
from latentfuse.model.patches import Altered, is_library_code
from latentfuse.model.sharing import placement, require_plain_modules, text_parameters

ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Unsupported(Exception):
    """This call goes to the original code. The message is the reason, and is the same for calls of one kind."""


REFUSALS = (Unsupported, Altered)


def require_plain_torch(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the model is on {device.type}, not on a CPU or a CUDA device")
    if torch.is_autocast_enabled(device.type):
        raise Unsupported("autocast is on")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise Unsupported("a torch.func transform or forward-mode autograd is active")
    if torch.jit.is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        raise Unsupported("the call is being traced or captured")
    modes = [it for it in _get_current_function_mode_stack() if type(it) is not DeviceContext]
    if modes or torch._C._len_torch_dispatch_stack():
        raise Unsupported("a torch function mode or dispatch mode is active")
    # Checkpointing runs a call twice, and both runs must save the same tensors.
    if torch.is_grad_enabled() and torch._C._autograd._top_saved_tensors_default_hooks(True):
        raise Unsupported("the call is checkpointed, or has other hooks on saved tensors")
    require_no_global_hooks()


def has_own_generate(model: Any) -> bool:
    """Whether `generate` and the methods of its decoding loop are transformers' own."""
    loop = ("_sample", "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
    stock = all(is_library_code(getattr(type(model), name)) for name in ("generate", *loop))
    return stock and vars(model).keys().isdisjoint(loop)


def fingerprint(modules: list[nn.Module], *tensors: Any) -> list[Any]:
    """Changes when a tensor is replaced, moved or cast. It is taken on every call, so it must be quick."""
    marks: list[Any] = [it if it is None else placement(it) for it in tensors]
    for module in modules:
        state = module.__dict__
        if state["training"]:
            raise Unsupported("the model is in training mode; call model.eval()")
        marks.append(state.get("layer_idx"))
        for tensor in state["_parameters"].values():
            if tensor is not None:
                marks += id(tensor), placement(tensor)
        for tensor in state["_buffers"].values():  # the engine holds copies of these few numbers
            if tensor is not None:
                if tensor.requires_grad:
                    raise Unsupported("a buffer requires a gradient")
                marks += tensor.dtype, tensor.tolist()
    return marks


def require_family(model: Any) -> None:
    if model.config.model_type not in FAMILIES:
        raise Unsupported(f"the architecture {model.config.model_type} is not one of {', '.join(FAMILIES)}")
    if type(model.get_output_embeddings()) is not nn.Linear:
        raise Unsupported(f"{type(model).__name__} has no plain Linear as its lm_head")
    if not isinstance(getattr(compat.decoder(model), "embed_tokens", None), nn.Embedding):
        raise Unsupported("embed_tokens is not a plain Embedding")


def require_stock_model(model: Any, inspection: Inspection) -> None:
    """What a session needs beyond the inspection, and cannot lose unless the config or the fingerprint changes."""
    require_plain_modules(model)
    decoder, head = compat.decoder(model), model.get_output_embeddings()
    config = decoder.config
    if config._attn_implementation not in ATTENTIONS:
        raise Unsupported(f"the attention implementation is {config._attn_implementation}")
    parameters = text_parameters(model)
    if len({(it.dtype, it.device) for it in parameters}) > 1:
        raise Unsupported("the weights differ in dtype or device")
    if any(type(it) is not nn.Parameter or it.dtype not in DTYPES for it in parameters):
        raise Unsupported("the weights are not plain bfloat16, float16 or float32 tensors")
    if len(head.weight) != config.vocab_size:
        raise Unsupported("lm_head is not the vocabulary's size")
    shapes = [shape for module in inspection.expected for shape in module.shapes.values() if shape is not None]
    if shapes != [it.shape for it in decoder.parameters()]:
        raise Unsupported("the weights are not those that the config describes")
    mixers = [getattr(it, "linear_attn", None) or it.self_attn for it in decoder.layers]
    if [it.layer_idx for it in mixers] != list(range(len(decoder.layers))):
        raise Unsupported("the layers are not numbered in order")
