"""Which models, in which state, the engine can stand in for."""

from copy import deepcopy
from typing import Any

import torch
from torch import nn

from latentfuse.model.spec import FAMILIES
from latentfuse.model.weights import text_parameters

ATTENTIONS = ("eager", "sdpa", "flex_attention", "flash_attention_2", "flash_attention_3", "flash_attention_4")
CONSTANTS = ("scaling", "variance_epsilon", "eps", "sliding_window")  # that modules copy from the config
DTYPES = (torch.bfloat16, torch.float16, torch.float32)


class Unsupported(Exception):
    """This call goes to the original code. The message is the reason, and is the same for calls of one kind."""


def require_plain_torch(device: torch.device) -> None:
    if device.type not in ("cpu", "cuda"):
        raise Unsupported(f"the model is on {device.type}, not on a CPU or a CUDA device")
    if torch.is_autocast_enabled(device.type):
        raise Unsupported("autocast is on")
    if torch._C._are_functorch_transforms_active() or torch.autograd.forward_ad._current_level >= 0:
        raise Unsupported("a torch.func transform or forward-mode autograd is active")
    if torch.jit.is_tracing() or (device.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        raise Unsupported("the call is being traced or captured")
    if nn.modules.module._has_any_global_hook():
        raise Unsupported("hooks are registered on all modules")


def require_no_hooks(module: nn.Module) -> None:
    state = module.__dict__
    others = state["_forward_pre_hooks"] or state["_backward_hooks"] or state["_backward_pre_hooks"]
    hooks = state["_forward_hooks"]
    # transformers collects hidden states with hooks of its own, which stay in place.
    if others or (hooks and any(getattr(it, "__name__", "") != "output_capturing_hook" for it in hooks.values())):
        raise Unsupported("a module has hooks")


def require_own_code(module: nn.Module, *methods: str) -> None:
    for name in methods:
        if not getattr(getattr(type(module), name), "__module__", "").startswith(("transformers.", "torch.nn.")):
            raise Unsupported(f"{type(module).__name__}.{name} is not transformers' own")


def fingerprint(body: Any, decoder: Any, head: Any) -> list[Any]:
    """Changes when a module or a tensor is replaced, moved or cast. It is taken on every call, so it must be quick."""
    config = decoder.config
    settings = ("num_hidden_layers", "sliding_window", "is_causal", "tie_last_hidden_states", "_attn_implementation")
    marks = [head.weight.data_ptr(), *(getattr(config, name, None) for name in settings)]
    require_no_hooks(body)
    modules = [decoder]
    for module in modules:  # hooks first, so that a call which has to fall back learns it sooner
        require_no_hooks(module)
        modules += module.__dict__["_modules"].values()
    for module in modules:
        state = module.__dict__
        if state["training"]:
            raise Unsupported("the model is in training mode; call model.eval()")
        if "forward" in state and module is not body and not _is_hub_kernel(state):
            raise Unsupported(f"a {type(module).__name__}'s forward was replaced")
        marks += type(module).forward, *map(state.get, CONSTANTS)
        for tensor in state["_parameters"].values():
            if tensor is not None:
                marks += id(tensor), tensor.data_ptr()
        for tensor in state["_buffers"].values():  # the engine holds copies of these, so an edit in place counts too
            if tensor is not None:
                marks += id(tensor), tensor.data_ptr(), tensor.is_inference() or tensor._version
    return marks


def _is_hub_kernel(state: dict[str, Any]) -> bool:
    """transformers 5.27 gives a GPU's norms and activations a faster `forward` that computes the same."""
    layer = getattr(state.get("_kernel_repo"), "layer_name", None)
    return layer is not None and getattr(state["forward"], "__qualname__", None) == f"{layer}.forward"


def require_family(model: Any) -> None:
    if model.config.model_type not in FAMILIES:
        raise Unsupported(f"the architecture {model.config.model_type} is not one of {', '.join(FAMILIES)}")
    if type(model.get_output_embeddings()) is not nn.Linear:
        raise Unsupported(f"{type(model).__name__} has no plain Linear as its lm_head")
    if not isinstance(getattr(model.get_decoder(), "embed_tokens", None), nn.Embedding):
        raise Unsupported("embed_tokens is not a plain Embedding")


def require_stock_model(model: Any) -> None:
    """The engine reads the config and the weights, so any other change to the modules would be lost on it."""
    decoder, head = model.get_decoder(), model.get_output_embeddings()
    config = decoder.config
    if config._attn_implementation not in ATTENTIONS:
        raise Unsupported(f"the attention implementation is {config._attn_implementation}")
    if False in (getattr(config, "is_causal", None), getattr(config, "tie_last_hidden_states", None)):
        raise Unsupported("the config turns off is_causal or tie_last_hidden_states")
    parameters = text_parameters(model)
    if len({(it.dtype, it.device) for it in parameters}) > 1:
        raise Unsupported("the weights differ in dtype or device")
    if any(type(it) is not nn.Parameter or it.dtype not in DTYPES for it in parameters):
        raise Unsupported("the weights are not plain bfloat16, float16 or float32 tensors")
    if head.bias is not None or len(head.weight) != config.vocab_size:
        raise Unsupported("lm_head has a bias, or is not the vocabulary's size")
    for module in (model.base_model, *decoder.modules()):
        require_own_code(module, "forward")
    with torch.device("meta"):
        stock = type(decoder)(deepcopy(config))
    if _outline(stock) != _outline(decoder):
        raise Unsupported("the modules are not those that the config describes")


def _outline(decoder: nn.Module) -> list[Any]:
    modules = [(name, type(module), *map(vars(module).get, CONSTANTS)) for name, module in decoder.named_modules()]
    return [*modules, *((name, parameter.shape) for name, parameter in decoder.named_parameters())]
