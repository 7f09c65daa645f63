"""A live model with peft's layers, seen as a plain model and the updates to merge. peft is never imported."""

import threading
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse.model.guard import Guard
from latentfuse.model.inspection import require_plain_call
from latentfuse.model.lora import Update, refuse, require_known_options
from latentfuse.model.names import BESIDE_TEXT, decoder_name
from latentfuse.model.patches import Altered
from latentfuse.model.sharing import text_parameters

_LORA_LAYERS = ("peft.tuners.lora.layer.Linear", "peft.tuners.lora.layer.Embedding")
_SAVED_MODULE = "peft.utils.other.ModulesToSaveWrapper"
_SAMPLES = 256  # of each base weight's numbers, to notice a write through `.data`, which torch does not count


def has_adapters(model: nn.Module) -> bool:
    return any(map(_is_peft, model.modules()))


@dataclass
class View:
    model: Any = None  # shares every weight, and every module that has no adapter inside it
    updates: dict[str, list[Update]] = field(default_factory=dict)  # by the decoder's name for the weight


class LiveAdapters:
    """As a `Guard` does, it refuses a model that has changed when it is called, and does not keep the model alive."""

    def __init__(self, model: Any) -> None:
        chain = [model]  # through torch.compile's wrapper, the PeftModel and its tuner
        while _is_peft(model) or "_orig_mod" in model._modules:
            chain.append(model := next(filter(None, map(model._modules.get, ("_orig_mod", "base_model", "model")))))
        for module in chain:
            for config in getattr(module, "peft_config", {}).values():
                require_known_options(vars(config))
        self._model, self._wrappers = weakref.ref(model), [weakref.ref(it) for it in chain if _is_peft(it)]
        self._twins: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
        self._lock = threading.Lock()

    @contextmanager
    def view(self) -> Iterator[View]:
        """A module that has adapters inside it is stood in for by a twin, which is emptied again afterwards."""
        view = View()
        with self._lock:
            try:
                for wrapper in filter(None, (it() for it in self._wrappers)):
                    _require_stock(type(wrapper).__name__, wrapper)
                view.model = self._plain(self._model(), "", view)
                yield view
            finally:
                for twin in self._twins.values():
                    vars(twin).clear()

    def watch(self, view: View, guard: Guard) -> None:
        """`guard` is that of the view's model."""
        self._guard, self._state = guard, _state(view)

    def __call__(self) -> None:
        if (model := self._model()) is None:
            return
        with self.view() as view:
            (settings, numbers), (old_settings, old_numbers) = _state(view), self._state
            if settings != old_settings or not torch.equal(numbers, old_numbers) or not has_adapters(model):
                raise Altered(
                    "the model's adapters or weights have changed since the engine merged them; make a new engine"
                )
            self._guard()

    def _plain(self, module: Any, name: str, view: View) -> Any:
        kind = f"{type(module).__module__}.{type(module).__name__}"
        if kind in _LORA_LAYERS:
            _require_stock(name, module)
            if updates := list(_updates(name, module)):
                view.updates[f"{decoder_name(name)}.weight"] = updates
            return self._plain(module.base_layer, name, view)
        if kind == _SAVED_MODULE:
            _require_stock(name, module)
            active = [] if module.disable_adapters else module.active_adapters
            saved = active and all(it in module.modules_to_save for it in active)
            return self._plain(module.modules_to_save[active[0]] if saved else module.original_module, name, view)
        if _is_peft(module):
            refuse(f"a {kind} at {name}")
        children = {
            key: child if child is None or key in BESIDE_TEXT else self._plain(child, f"{name}.{key}".lstrip("."), view)
            for key, child in module._modules.items()
        }
        if children == module._modules:
            return module
        twin = self._twins.setdefault(module, object.__new__(type(module)))
        vars(twin).update(vars(module), _modules=children)
        for key in ("forward", "_old_forward"):  # which the guard compares with the class's own
            if isinstance(method := vars(module).get(key), MethodType) and method.__self__ is module:
                vars(twin)[key] = MethodType(method.__func__, twin)
        return twin


def _is_peft(module: nn.Module) -> bool:
    return any(kind.__module__.startswith("peft.") for kind in type(module).__mro__)


def _require_stock(name: str, module: nn.Module) -> None:
    try:
        require_plain_call(name, module)
        if not getattr(type(module).forward, "__globals__", {}).get("__name__", "").startswith(("peft.", "torch.")):
            raise Altered(f"{name}'s forward is patched")
    except Altered as error:
        raise Altered(f"{error}. Engine merges only an adapter's weights, and would ignore that; undo it") from None


def _updates(name: str, layer: Any) -> Iterator[Update]:
    """What the layer's forward adds to its base layer's."""
    if layer.merged and layer.disable_adapters:
        refuse(f"a layer that is both merged and disabled ({name})", "call unmerge_adapter() first")
    for adapter in () if layer.merged or layer.disable_adapters else layer.active_adapters:
        variant, magnitude = type(layer.lora_variant.get(adapter)).__name__, None
        if variant == "DoraLinearVariant":
            magnitude = layer.lora_magnitude_vector[adapter].weight
        elif adapter in layer.lora_variant:
            refuse(f"a {variant} at {name}")
        if adapter in layer.lora_embedding_A:
            a, b = layer.lora_embedding_A[adapter], layer.lora_embedding_B[adapter]
            yield Update(a, b, layer.scaling[adapter], True, None)
        elif adapter in layer.lora_A:
            for part in ("lora_dropout", "lora_A", "lora_B"):
                _require_stock(f"{name}.{part}", getattr(layer, part)[adapter])
            a, b = layer.lora_A[adapter].weight, layer.lora_B[adapter].weight
            yield Update(a, b, layer.scaling[adapter], False, magnitude)


@torch.no_grad()
def _state(view: View) -> tuple[list[Any], Tensor]:
    """The scales and counts of writes, and the bits of every adapter's numbers and of a sample of the base's."""
    weights = text_parameters(view.model)
    settings: list[Any] = [0 if it.is_inference() else it._version for it in weights]
    numbers = [it.flatten()[:: it.numel() // _SAMPLES | 1] for it in weights]
    for name, updates in view.updates.items():
        for update in updates:
            settings += name, update.scale
            numbers += [it[:].flatten() for it in (update.a, update.b, update.magnitude) if it is not None]
    return settings, torch.cat([it.to(numbers[0].device) for it in numbers]).float().cpu().view(torch.int32)
