"""A forward call of the model's body, answered from the engine in transformers' own types."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from latentfuse.acceleration.arguments import Call
from latentfuse.acceleration.replay import Replay
from latentfuse.acceleration.session import Session
from latentfuse.model.patches import Code


def forward(session: Session, code: Code, call: Call, output_type: type, in_backward: Callable[[], None]) -> Any:
    embeddings = session.decoder.embed_tokens(call.ids) if call.embeddings is None else call.embeddings
    _, slots = session.start(list(embeddings.detach()))
    tensors = session.hidden_states(slots, call.hidden_states)
    count = len(tensors)
    tensors += session.prefixes.keys_and_values(slots) if call.use_cache else []
    first = session.first_state(embeddings)
    if carries_gradient(session, embeddings):
        # A copy, as scripts edit their embeddings in place after the call. Its gradient must pass through `first`.
        source = (
            embeddings.clone()
            if first is embeddings
            else embeddings.detach() + (first - first.detach()) / session.input_scale
        )
        graph = _Graph(Replay(session.original, code, call), source, in_backward)
        tensors = graph.attach(tensors, count)
    output = output_type(
        tensors[count - 1],
        session.cache(tensors[count:]) if call.use_cache else None,
        (first, *tensors[:count]) if call.hidden_states else None,
    )
    return output if call.return_dict else output.to_tuple()


def carries_gradient(session: Session, embeddings: Tensor | None) -> bool:
    source = session.decoder.embed_tokens.weight if embeddings is None else embeddings
    return torch.is_grad_enabled() and any(it.requires_grad for it in (source, *session.original.parameters.values()))


class _Graph:
    """Most outputs that carry a gradient are never differentiated, so the graph is built only if `backward` comes."""

    def __init__(self, replay: Replay, embeddings: Tensor, in_backward: Callable[[], None]) -> None:
        self._replay, self._in_backward = replay, in_backward
        self.inputs = [embeddings, *replay.learning.values()]
        self.built: list[Tensor] = []  # the inputs, and then the outputs

    def build(self) -> list[Tensor]:
        if not self.built:
            self._in_backward()
            self.built = self._replay(self.inputs[0])
        return self.built

    def attach(self, outputs: list[Tensor], states: int) -> list[Tensor]:
        """A stage a hidden state, each fed by the one before, so that a gradient can be taken at any of them."""
        first, tensors = len(self.inputs), [*self.inputs, *outputs]
        caches, names = (len(outputs) - states) // states, self._replay.learning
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
        ctx.save_for_backward(graph.inputs[0])
        ctx.set_materialize_grads(False)
        return tuple(output.detach() for output in outputs)  # not views, which could not be edited in place

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises, as autograd does, if an earlier backward pass has freed the graph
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
