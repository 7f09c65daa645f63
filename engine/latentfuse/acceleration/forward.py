"""A forward call of the model's body, answered from the engine in transformers' own types."""

from collections.abc import Callable
from copy import deepcopy
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache

from latentfuse.acceleration.arguments import CACHE_NAME, Call
from latentfuse.acceleration.session import Session


def forward(session: Session, call: Call, output_type: type, in_backward: Callable[[], None]) -> Any:
    embeddings = session.decoder.embed_tokens(call.ids) if call.embeddings is None else call.embeddings
    _, slots = session.start(list(embeddings.detach()))
    tensors = session.hidden_states(slots, call.hidden_states)
    count = len(tensors)
    tensors += session.keys_and_values(slots) if call.use_cache else []
    if carries_gradient(session, call):
        learning = {name: parameter for name, parameter in session.parameters.items() if parameter.requires_grad}
        again = partial(_original, session.decoder, call.hidden_states, call.use_cache, list(learning), in_backward)
        # A copy, as scripts edit their embeddings in place after the call.
        tensors = _Graph(again, [embeddings.clone(), *learning.values()]).attach(tensors, count, list(learning))
    output = output_type(
        tensors[count - 1],
        session.cache(tensors[count:]) if call.use_cache else None,
        (embeddings, *tensors[:count]) if call.hidden_states else None,
    )
    return output if call.return_dict else output.to_tuple()


def carries_gradient(session: Session, call: Call) -> bool:
    source = session.decoder.embed_tokens.weight if call.embeddings is None else call.embeddings
    return torch.is_grad_enabled() and any(it.requires_grad for it in (source, *session.parameters.values()))


def _original(
    decoder: Any, hidden_states: bool, use_cache: bool, names: list[str], in_backward: Any, *inputs: Tensor
) -> list[Tensor]:
    """What `forward` gathers, from transformers' own code and with its graph."""
    cache = DynamicCache()  # with no config it drops nothing that is outside a window
    arguments = {"inputs_embeds": inputs[0], "output_hidden_states": hidden_states, "return_dict": True}
    arguments |= {"use_cache": use_cache, CACHE_NAME: cache if use_cache else None}
    # New modules around the same tensors: swapping `inputs` into the model itself would show to other threads.
    memo = {id(it): it for it in (decoder.config, *decoder.parameters(), *decoder.buffers())}
    memo |= {id(decoder.get_parameter(name)): tensor for name, tensor in zip(names, inputs[1:], strict=True)}
    in_backward()
    output = deepcopy(decoder, memo)(**arguments)
    states = output.hidden_states[1:] if hidden_states else [output.last_hidden_state]
    return [*states, *(tensor for layer in cache.layers for tensor in (layer.keys, layer.values))]


class _Graph:
    """Most outputs that carry a gradient are never differentiated, so the graph is built only if `backward` comes."""

    def __init__(self, again: Any, inputs: list[Tensor]) -> None:
        self._again, self.inputs = again, inputs
        self.built: list[Tensor] = []  # the inputs, and then the outputs

    def build(self) -> list[Tensor]:
        if not self.built:
            with torch.enable_grad():
                # Through views, so that hooks on the inputs fire once, in the caller's pass.
                inputs = [tensor.view_as(tensor) for tensor in self.inputs]
                self.built = [*inputs, *self._again(*inputs)]
        return self.built

    def attach(self, outputs: list[Tensor], states: int, names: list[str]) -> list[Tensor]:
        """A stage a hidden state, each fed by the one before, so that a gradient can be taken at any of them."""
        first, tensors = len(self.inputs), [*self.inputs, *outputs]
        caches = (len(outputs) - states) // states
        owners = [min(int(name.split(".")[1]) if name.startswith("layers.") else states, states - 1) for name in names]
        for stage in range(states):
            sources = [first + stage - 1 if stage else 0, *(i for i, it in enumerate(owners, 1) if it == stage)]
            results = [first + stage, *range(start := first + states + stage * caches, start + caches)]
            attached = _Stage.apply(
                self, sources, results, [tensors[i] for i in results], *(tensors[i] for i in sources)
            )
            for i, tensor in zip(results, attached, strict=True):
                tensors[i] = tensor
        return tensors[first:]


class _Stage(torch.autograd.Function):
    """The part of a _Graph between two sets of its tensors, given by their places in `built`."""

    @staticmethod
    def forward(
        ctx: Any, graph: _Graph, sources: list[int], results: list[int], outputs: list[Tensor], *inputs: Tensor
    ) -> tuple[Tensor, ...]:
        ctx.graph, ctx.sources, ctx.results = graph, sources, results
        ctx.save_for_backward(graph.inputs[0], *inputs[1:])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)  # not views, which could not be edited in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises, as autograd does, if a weight has been updated since the call
        built, needed = ctx.graph.build(), ctx.needs_input_grad[4:]
        pairs = zip(ctx.results, gradients, strict=True)
        used = {i: gradient for i, gradient in pairs if gradient is not None and built[i].requires_grad}
        found = iter(
            torch.autograd.grad(
                [built[i] for i in used],
                [built[i] for i, need in zip(ctx.sources, needed, strict=True) if need],
                list(used.values()),
                allow_unused=True,
                retain_graph=True,
                create_graph=torch.is_grad_enabled(),
            )
        )
        if ctx.sources[0] == 0:  # the last stage of a backward pass
            ctx.graph.built = []
        return None, None, None, None, *(next(found) if need else None for need in needed)
