"""Checks that a live model is the one that its config describes, since the engine runs none of its modules."""

import weakref
from collections.abc import Iterator
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse import compat
from latentfuse.model.patches import Altered, Code, is_library_code, require_stock

HOOKS = {
    "_forward_hooks": "forward hook",
    "_forward_pre_hooks": "forward pre-hook",
    "_backward_hooks": "backward hook",
    "_backward_pre_hooks": "backward pre-hook",
}
OWN_HOOKS = ("output_capturing_hook", "make_inputs_require_grads")  # transformers leaves these on; they change no value
# Attributes with no effect on what a model in eval mode computes. Scripts often leave them out of step with the config.
INERT = {
    *("training", "gradient_checkpointing", "attention_dropout", "name_or_path", "layer_idx", "padding_idx"),
    *("vocab_size", "num_embeddings", "in_features", "out_features", "intermediate_size"),
    *("max_seq_len_cached", "original_max_seq_len", "loss_type", "kernel_config"),
}
LAYOUT = ("num_hidden_layers", "sliding_window", "layer_types")  # which a forward call reads from the config itself
CONTAINERS = (nn.ModuleList, nn.ModuleDict)  # they are never called
PLAIN = (bool, int, float, str, type(None))
STAND_INS: weakref.WeakSet[Any] = weakref.WeakSet()  # a module's own `forward`s that give the result of its class's


@dataclass(frozen=True)
class _Expected:
    """One module of a decoder that was built from the config."""

    parent: int  # its place in the list of these
    key: str
    name: str
    kind: type
    children: int
    constants: dict[str, Any]
    shapes: dict[str, torch.Size | None]
    buffers: dict[str, Tensor]
    between_layers: bool  # the embedding, a layer or the last norm, whose hooks run outside every layer's `forward`


class Inspection:
    """Compares a model with one built from its config as that now is. It holds no part of the model."""

    def __init__(self, model: Any) -> None:
        decoder = compat.decoder(model)
        stock_kind = next(it for it in type(decoder).__mro__ if it.__module__.startswith("transformers."))
        with torch.device("meta"), torch.inference_mode(False):
            stock = stock_kind(deepcopy(decoder.config))
        name = next(name for name, module in model.named_modules() if module is decoder)
        self.expected: list[_Expected] = []
        self._describe(stock, stock, -1, "", name)
        firsts = [place for place, it in enumerate(self.expected) if self.expected[it.parent].key == "layers"]
        ends = [*firsts[1:], firsts[-1] + len(list(stock.layers[-1].modules()))]
        self._layers = list(map(range, firsts, ends))  # each one's places in `expected`
        self._layout = {name: deepcopy(getattr(decoder.config, name, None)) for name in LAYOUT}
        self._code: dict[tuple[Any, ...], Code] = {}

    def check(self, model: Any, *others: tuple[str, nn.Module], hooked: bool = False) -> list[nn.Module]:
        """The decoder's modules, or Altered. It runs on every call. `others` must have no patches either.

        With `hooked`, they may have forward hooks and pre-hooks, and so may the modules that stand between layers.
        """
        decoder = compat.decoder(model)
        config = decoder.config
        require_no_global_hooks()
        for name, module in others:
            require_plain_call(name, module, hooked)
        modules = self._modules(decoder, range(len(self.expected)), config, hooked)
        for name, value in self._layout.items():
            if getattr(config, name, None) != value:
                raise Altered(f"the config's {name} was edited")
        if getattr(config, "is_causal", None) is False:
            raise Altered("the config turns off is_causal")
        self.code(decoder, *(module for _, module in others))
        return modules

    def check_layer(self, layer: nn.Module, index: int, config: Any) -> list[nn.Module]:
        """One layer's modules, or Altered. The layer itself may have forward hooks and pre-hooks."""
        return self._modules(layer, self._layers[index], config, hooked=True)

    def _modules(self, top: nn.Module, places: range, config: Any, hooked: bool) -> list[nn.Module]:
        modules: list[Any] = []
        for expected in self.expected[places.start : places.stop]:
            module = modules[expected.parent - places.start]._modules.get(expected.key) if modules else top
            _compare(module, expected, hooked and expected.between_layers)
            own = module.__dict__.get("config", config)
            if own is not config and _implementations(own) != _implementations(config):
                raise Altered(f"{expected.name} has an attention implementation of its own, or one for experts")
            modules.append(module)
        return modules

    def code(self, decoder: Any, *others: nn.Module) -> Code:
        """The functions that the decoder and `others` run, or Altered."""
        chosen, kinds = _implementations(decoder.config), tuple(map(type, (decoder, *others)))
        code = self._code.get((chosen, kinds))
        if code is None or not code.unchanged():
            every_kind = dict.fromkeys([*kinds, *(it.kind for it in self.expected if it.kind not in CONTAINERS)])
            code = self._code[chosen, kinds] = Code(every_kind, *chosen)
        return code

    def _describe(self, stock: Any, module: nn.Module, parent: int, key: str, name: str) -> None:
        for method in ("__init__", "compute_default_rope_parameters"):  # or `stock` would share the model's changes
            if hasattr(module, method):
                require_stock(type(module), method)
        buffers = {it: torch.empty_like(tensor, device="cpu") for it, tensor in module.named_buffers(recurse=False)}
        if buffers:  # as from_pretrained fills them
            module._buffers.update(buffers)
            with torch.device("cpu"):
                compat.fill_buffers(stock, module)
        constants = {
            it: value
            for it, value in vars(module).items()
            if isinstance(value, (*PLAIN, partial)) and it not in INERT and not it.startswith("_")
        }
        shapes = {it: None if tensor is None else tensor.shape for it, tensor in module._parameters.items()}
        place, between = len(self.expected), module in (stock, stock.embed_tokens, *stock.layers, stock.norm)
        self.expected.append(
            _Expected(parent, key, name, type(module), len(module._modules), constants, shapes, buffers, between)
        )
        for child_key, child in module.named_children():
            self._describe(stock, child, place, child_key, f"{name}.{child_key}")


def surroundings(model: Any) -> Iterator[tuple[str, nn.Module]]:
    """The modules that a call of the whole model runs, apart from the decoder's."""
    yield type(model).__name__, model
    if (body := compat.body(model)) is not compat.decoder(model):
        yield "model", body
    yield "lm_head", model.get_output_embeddings()


def require_no_global_hooks() -> None:
    for table, kind in HOOKS.items():
        if getattr(nn.modules.module, f"_global{table}"):
            raise Altered(f"a global {kind} is registered on all modules")


def has_hooks(module: nn.Module, table: str) -> bool:
    """Whether one of HOOKS' tables has any but transformers' own."""
    hooks = module.__dict__[table]
    return bool(hooks) and not all(is_library_code(it) and it.__name__ in OWN_HOOKS for it in hooks.values())


def require_plain_call(name: str, module: nn.Module, hooked: bool = False) -> None:
    """Calling the module must do no more than run its class's `forward` and, if it is `hooked`, its forward hooks."""
    state = module.__dict__
    for table, kind in HOOKS.items():
        if state[table] and not (hooked and "forward" in table) and has_hooks(module, table):
            raise Altered(f"a module has hooks: {name} has a {kind}")
    if "forward" in state and not _is_equivalent(state["forward"], module):
        raise Altered(f"{name}'s forward was replaced")
    if "_apply_gate" in state:
        raise Altered(f"{name}._apply_gate was replaced")


def _implementations(config: Any) -> tuple[str, str]:
    return config._attn_implementation or "eager", compat.experts_implementation(config)


def _is_equivalent(forward: Any, module: Any) -> bool:
    """Whether a module's own `forward` is known to compute what its class's does."""
    if isinstance(forward, FunctionType) and forward in STAND_INS:
        return True
    # From torch.compile; or from transformers 4, which wraps a layer while it collects hidden states.
    if is_library_code(forward) and (
        hasattr(forward, "_torchdynamo_orig_callable") or forward.__code__.co_name == "wrapped_forward"
    ):
        return _is_equivalent(forward.__wrapped__, module)
    state = module.__dict__
    if type(state.get("_hf_hook")).__name__ == "AlignDevicesHook" and isinstance(forward, partial):  # from device_map
        return _is_equivalent(state["_old_forward"], module)
    # transformers 5.27 gives a GPU's norms and activations a faster `forward` from the hub.
    kernel = getattr(state.get("_kernel_repo"), "layer_name", None)
    if kernel is not None and getattr(forward, "__qualname__", None) == f"{kernel}.forward":
        return True
    return forward == MethodType(module.__class__.forward, module)


def _compare(module: Any, expected: _Expected, hooked: bool) -> None:
    name, kind = expected.name, expected.kind
    if expected.parent >= 0 and type(module) is not kind:
        found = type(module).__name__
        raise _unlike(f"{name} is a {found}, and {found}.forward is not {kind.__name__}.forward")
    require_plain_call(name, module, hooked)
    state = module.__dict__
    if kind is nn.ModuleList and len(module) != expected.children:
        raise _unlike(f"{name} holds {len(module)} modules, not {expected.children}")
    for key, stock in expected.constants.items():
        value = state.get(key, ...)
        if not (value == stock if isinstance(value, PLAIN) else repr(value) == repr(stock)):
            raise _unlike(f"{name}.{key} is not {stock!r}")
    for key, shape in expected.shapes.items():
        if (state["_parameters"].get(key) is None) != (shape is None):
            raise _unlike(f"{name}.{key} was added or replaced")


def _unlike(difference: str) -> Altered:
    return Altered(f"the modules are not those that the config describes: {difference}")
