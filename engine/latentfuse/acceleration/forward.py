"""A forward call. The model's own code runs it, and the engine stands in for each span of layers between two hooks."""

import sys
import threading
from collections.abc import Callable
from contextlib import ExitStack
from types import FrameType
from typing import Any

import torch
from torch import Tensor, nn

from latentfuse import compat
from latentfuse.acceleration import support
from latentfuse.acceleration.arguments import Call
from latentfuse.acceleration.graph import Differentiation, Span
from latentfuse.acceleration.overrides import Overrides
from latentfuse.acceleration.replay import Replay
from latentfuse.acceleration.rows import MARK
from latentfuse.acceleration.session import Session
from latentfuse.acceleration.support import REFUSALS, Unsupported
from latentfuse.model.inspection import STAND_INS, Inspection, has_hooks
from latentfuse.model.patches import LIBRARIES

BEFORE, AFTER = "_forward_pre_hooks", "_forward_hooks"


def has_layer_hooks(decoder: Any) -> bool:
    return any(_is_hooked(layer) for layer in getattr(decoder, "layers", ()))


class Forward:
    """A span is computed when its first layer is called, and its other layers hand out their parts of the result.

    Hooks run as they always do, and may change anything. So each span is checked as it begins, and if the engine
    cannot serve it, transformers computes the rest of the call.
    """

    def __init__(self, session: Session, inspection: Inspection, call: Call, differentiation: Differentiation) -> None:
        self._session, self._inspection, self._call, self._differentiation = session, inspection, call, differentiation
        self._layers: list[Any] = list(session.decoder.layers)
        self._thread, self._keywords = threading.get_ident(), _Keywords(self._layers)
        self._outputs: dict[int, Tensor] = {}  # of the span's layers that are still to be called
        self._replay: Replay | None = None
        self._served, self._watches, self.refusal = 0, False, ""
        self._wraps = compat.layers_return_tuples(self._session.decoder)

    def run(self, original: Callable[[], Any]) -> Any:
        with ExitStack() as stack:
            stack.callback((overrides := Overrides()).undo)
            for index, layer in enumerate(self._layers):
                overrides.set(layer, "forward", self._stand_in(index, layer))
            self._keywords.watch(stack)
            output = original()
        if self._served < len(self._layers):
            self.refusal = self.refusal or "a hook replaced a layer or its forward"
        return output

    def _stand_in(self, index: int, layer: nn.Module) -> Callable[..., Any]:
        def forward(*args: Any, **keywords: Any) -> Any:
            if threading.get_ident() == self._thread and not self.refusal and (self._outputs or self._is_caller()):
                try:
                    return self._serve(index, args, keywords)
                except REFUSALS as reason:
                    self.refusal = str(reason)
            output = type(layer).forward(layer, *args, **keywords)
            if self._watches and index == len(self._layers) - 1:
                self._differentiation.watch(compat.layer_stream(output))
            return output

        STAND_INS.add(forward)
        return forward

    def _is_caller(self) -> bool:
        """Whether this call's own loop has called the layer, and not a hook."""
        frame: FrameType | None = sys._getframe()
        while frame and frame.f_globals.get("__name__", "").partition(".")[0] in (*LIBRARIES, "latentfuse"):
            if frame.f_code is Forward.run.__code__:
                return frame.f_locals["self"] is self
            frame = frame.f_back
        return False

    def _serve(self, index: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
        if not self._outputs:
            self._keywords.require_unchanged(index, args, keywords)
            self._compute(self._span(index), args[0], compat.cache_among(keywords))
        if self._replay:
            self._replay.keywords.append({name: it for name, it in keywords.items() if name not in compat.CACHE_NAMES})
        output, self._served = self._outputs.pop(index), self._served + 1
        return (output,) if self._wraps else output

    def _span(self, first: int) -> range:
        """The layers from `first` on that the engine can run with no hook between them."""
        session, layers, columns = self._session, self._layers, self._call.columns
        cut = [window if columns.cuts(window) else None for window in session.windows[first:]]
        end = first + 1
        while end < len(layers) and cut[end - first] == cut[0]:
            if has_hooks(layers[end - 1], AFTER) or _is_hooked(layers[end]):  # a forward hook sees the input too
                break
            end += 1
        if first or has_hooks(layers[0], BEFORE) or _is_hooked(session.decoder.embed_tokens):
            support.require_plain_torch(session.device)
            self._inspection.code(session.decoder)
            for index in range(first, end):
                modules = self._inspection.check_layer(layers[index], index, session.decoder.config)
                if support.fingerprint(modules) != session.fingerprints[index]:
                    raise Unsupported("a hook replaced, moved or cast a weight")
        return range(first, end)

    def _compute(self, layers: range, rows: Any, cache: Any) -> None:
        session, call = self._session, self._call
        if not session.fits(rows, *call.columns.positions.shape, session.weights.head.inputs):
            raise Unsupported("a hook changed the type, shape, dtype or device of the hidden states")
        past = session.past(cache, layers, call.columns)
        parameters = session.original.parameters[session.original.part(layers)]
        tracked = torch.is_grad_enabled() and any(it.requires_grad for it in (rows, *past, *parameters))
        if tracked and (call.hidden_states or any(it.requires_grad for it in (*past, *parameters))):
            self._watches = self._differentiation.expects_replay()
            if self._watches:
                raise Unsupported("backward follows the call, and needs transformers' own graph")
        if tracked or session.remembers(layers, call):
            session.notice_edits(layers)
        states, new = session.forward(layers, rows, past, call, with_kv=tracked or cache is not None)
        self._replay = None
        if tracked:
            self._replay = Replay(session.original, self._inspection.code(session.decoder), layers)
            span = Span(session, layers, call.columns, self._replay, self._differentiation)
            states, new = span.attach(rows, past, states, new)
        if cache is not None:
            compat.extend_cache(cache, layers, new, rows.shape[1])
        MARK.set()  # before a hook writes to the output
        # Unless they are wanted, nothing but the next layer's stand-in sees what the earlier layers return.
        self._outputs = dict(zip(layers, states if call.hidden_states else states * len(layers), strict=True))


class _Keywords:
    """The engine does not read a layer's mask or rotation. A hook `with_kwargs` gets them, and may change them."""

    def __init__(self, layers: list[Any]) -> None:
        self._layers, self._watched = layers, self._exposed(layers)
        self._given: dict[int, dict[str, Any]] = {}  # by the id of the layer
        self._values: dict[int, tuple[Tensor, Tensor]] = {}  # by id: a tensor, and a copy from before any hook had it

    def watch(self, stack: ExitStack) -> None:
        for layer in self._watched:
            stack.enter_context(layer.register_forward_pre_hook(self._note, prepend=True, with_kwargs=True))

    def require_unchanged(self, index: int, args: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        given = self._given.get(id(self._layers[index]), keywords)
        if not (
            len(args) == 1
            and set(self._exposed(self._layers)) <= set(self._watched)
            and given.keys() == keywords.keys()
            and all(keywords[name] is value for name, value in given.items())
            and all(torch.equal(*pair) for pair in self._values.values())
        ):
            raise Unsupported("a hook changed a layer's arguments other than the hidden states")

    def _note(self, layer: nn.Module, args: Any, keywords: dict[str, Any]) -> None:
        self._given.setdefault(id(layer), dict(keywords))
        for value in keywords.values():
            for it in value if isinstance(value, tuple) else [value]:
                if isinstance(it, Tensor) and id(it) not in self._values:
                    self._values[id(it)] = it, it.clone()

    @staticmethod
    def _exposed(layers: list[Any]) -> list[Any]:
        return [it for it in layers if it._forward_pre_hooks_with_kwargs or it._forward_hooks_with_kwargs]


def _is_hooked(module: nn.Module) -> bool:
    return has_hooks(module, BEFORE) or has_hooks(module, AFTER)
