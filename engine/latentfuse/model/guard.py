"""Refuses a live model whose results an engine would silently change."""

import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import product
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse.model.inspection import Inspection, surroundings
from latentfuse.model.patches import Altered
from latentfuse.model.sharing import placement


class Guard:
    """Checks the model when it is made, and again each time it is called. It does not keep the model alive."""

    def __init__(self, model: Any) -> None:
        model = getattr(model, "_orig_mod", model)  # under torch.compile
        with _explained():
            self._model, self._inspection = weakref.ref(model), Inspection(model)
        self._modules: list[weakref.ref[nn.Module]] = []
        self._buffers: dict[str, Any] = {}  # their values when they last passed
        self._places: dict[tuple[int, str], tuple[Any, ...]] = {}  # by module and name, for weights that are shared
        self()

    def note_shared_weights(self, model: Any) -> None:
        """From now on, the engine would miss a parameter's new memory. A move or a cast is still allowed."""
        modules = [*(known() for known in self._modules), model.get_output_embeddings()]
        self._places = {key: (it.dtype, it.device, placement(it)) for key, it in _parameters(modules)}

    def __call__(self) -> None:
        if (model := self._model()) is None:
            return
        with _explained():
            modules = self._inspection.check(model, *surroundings(model))
            self._modules = self._modules or list(map(weakref.ref, modules))
            for module, known, expected in zip(modules, self._modules, self._inspection.expected, strict=True):
                if known() is not module:
                    raise Altered(f"{expected.name} was replaced, which needs a new engine")
                for key, stock in expected.buffers.items():
                    # With LongRoPE, each forward call writes this one anew.
                    if key != "inv_freq" or getattr(module, "rope_type", None) != "longrope":
                        self._check_buffer(f"{expected.name}.{key}", getattr(module, key), stock)
            for (index, key), it in _parameters([*modules, model.get_output_embeddings()]):
                dtype, device, place = self._places.get((index, key), (None, None, None))
                if (it.dtype, it.device) == (dtype, device) and placement(it) != place:
                    name = self._inspection.expected[index].name if index < len(modules) else "lm_head"
                    raise Altered(f"{name}.{key} was given new memory, which needs a new engine")

    def _check_buffer(self, name: str, buffer: Tensor, stock: Tensor) -> None:
        if buffer.is_meta or (values := buffer.tolist()) == self._buffers.get(name):
            return
        found = buffer.float().cpu()
        casts = product((torch.float32, torch.bfloat16, torch.float16), repeat=2)  # casting a model rounds its buffers
        if found.shape != stock.shape or not any(found.allclose(stock.to(a).to(b).float(), 1e-6, 0) for a, b in casts):
            raise Altered(f"{name} is not what the config describes")
        self._buffers[name] = values


def _parameters(modules: list[Any]) -> Iterator[tuple[tuple[int, str], Tensor]]:
    for index, module in enumerate(modules):
        yield from (((index, key), it) for key, it in module._parameters.items() if it is not None)


@contextmanager
def _explained() -> Iterator[None]:
    try:
        yield
    except Altered as error:
        raise Altered(
            f"{error}. Engine reads only a model's weights and config, and would ignore that; undo the change, "
            "or use accelerate(model), which leaves such calls to transformers"
        ) from None
