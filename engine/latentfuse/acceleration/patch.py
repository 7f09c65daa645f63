"""Puts the engine behind a model's body, head and `generate`, and decides which of the two answers each call."""

import inspect
import logging
import math
import threading
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from types import MethodType
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from latentfuse import compat
from latentfuse.acceleration import support
from latentfuse.acceleration.arguments import Call, require_no_image_offsets
from latentfuse.acceleration.forward import Forward, has_layer_hooks
from latentfuse.acceleration.generate import Generation, generate_with_loop
from latentfuse.acceleration.graph import Differentiation
from latentfuse.acceleration.overrides import Overrides
from latentfuse.acceleration.session import Session, Usage
from latentfuse.acceleration.support import REFUSALS, Unsupported
from latentfuse.model.checkpoint import require_format
from latentfuse.model.inspection import STAND_INS, Inspection, surroundings
from latentfuse.model.sharing import placement

AnyModel = TypeVar("AnyModel")
OTHER_LOOPS = ("assistant_model", "custom_generate")
logger = logging.getLogger("latentfuse")


def accelerate(model: AnyModel, memory_gib: float | None = None, *, quantize: str | None = None) -> AnyModel:
    """Speed up a transformers model in place, and return it.

    Calls that the engine cannot reproduce go to transformers. `model.acceleration` counts both kinds.

    Args:
        model: A loaded transformers model, with any adapters merged.
        memory_gib: The most memory to keep between calls. The default is a quarter of what is free.
        quantize: With `"int8"`, whole prompts and `generate` run on an int8 copy of the layers.
    """
    require_format(quantize)
    given: Any = model
    if not isinstance(given, PreTrainedModel):
        raise TypeError(
            f"accelerate takes a loaded transformers model (merge adapters first), not {type(model).__name__}"
        )
    if memory_gib is not None and not (isinstance(memory_gib, int | float) and 0 < memory_gib < math.inf):
        raise ValueError(f"memory_gib must be a positive number, not {memory_gib!r}")
    if "acceleration" in vars(given):
        given.acceleration.undo()
    Acceleration(given, memory_gib, quantize)
    return model


class _Thread(threading.local):
    fast_head = True  # the body's last call was accelerated; after a fallback the head is the original too


class Acceleration(Usage):
    """The link between a model and the engine, which `accelerate` stores as `model.acceleration`.

    Attributes:
        calls: The number of calls that were accelerated.
        fallbacks: The calls that went to transformers, counted by reason. Each reason is also logged once.
        reused_positions: The input positions of accelerated calls that were found in the cache.
        computed_positions: The input positions that had to be computed.
    """

    def __init__(self, model: Any, memory_gib: float | None, quantize: str | None) -> None:
        self.calls = 0
        self.fallbacks: Counter[str] = Counter()
        self._model, self._memory_gib, self._quantize = model, memory_gib, quantize
        self._lock, self._thread = threading.RLock(), _Thread()
        self._session: Session | None = None
        self._fingerprint: list[Any] = []
        self._refusal = math.inf, ""  # with that fingerprint: the fewest positions that got no session, and why
        self._inspected: tuple[str, Inspection] | None = None  # with the text of the config that it is for
        self._differentiation = Differentiation(self._lock)
        self._overrides = Overrides()

        self._body, self._head = compat.body(model), model.get_output_embeddings()
        self._wrap(self._body, "forward", self._forward)
        self._wrap(self._body, "_apply", self._apply)
        if self._head is not None:
            self._wrap(self._head, "forward", self._logits)
        if model.can_generate():
            self._wrap(model, "generate", self._generate)
        self._overrides.set(model, "acceleration", self)
        with suppress(*REFUSALS):  # the weights move now, before the script can take views of them
            self._open(1, False)

    def __repr__(self) -> str:
        counts = f"reused_positions={self.reused_positions}, computed_positions={self.computed_positions}"
        return f"Acceleration(calls={self.calls}, fallbacks={dict(self.fallbacks)}, {counts})"

    def undo(self) -> None:
        """Make it the plain model again, and free the engine's memory."""
        with self._lock:
            self._overrides.undo()
            self._session = None

    def _wrap(self, module: nn.Module, name: str, ours: Callable[..., Any]) -> None:
        first, earlier = getattr(module, name), vars(module).get(name)
        parameters = inspect.signature(first).parameters.values()
        names = [it.name for it in parameters if it.kind is it.POSITIONAL_OR_KEYWORD]

        def method(*args: Any, **kwargs: Any) -> Any:
            original = earlier or MethodType(getattr(type(module), name), module)  # the class may be patched later
            if torch.compiler.is_compiling() or not self._overrides:
                return original(*args, **kwargs)
            if len(args) > len(names) or not kwargs.keys().isdisjoint(names[: len(args)]):
                return original(*args, **kwargs)  # for its TypeError
            return ours(original, dict(zip(names, args, strict=False), **kwargs))

        if earlier is None:
            STAND_INS.add(method)
        self._overrides.set(module, name, update_wrapper(method, first))

    def _note(self, reason: str) -> None:
        self._thread.fast_head = False
        with self._lock:
            self.fallbacks[reason] += 1
            if self.fallbacks[reason] == 1:
                logger.warning("latentfuse.accelerate leaves calls of this kind to transformers: %s", reason)

    def _inspection(self) -> Inspection:
        decoder = compat.decoder(self._model)
        config = repr((type(decoder), vars(decoder.config)))
        if self._inspected is None or self._inspected[0] != config:
            self._fingerprint = []
            with _falling_back():
                self._inspected = config, Inspection(self._model)
        return self._inspected[1]

    def _open(self, positions: int, every_layer: bool, sequences: int = 1, whole: bool = False) -> Session:
        """A session on the model as it now is, with room for `positions` in that many `sequences`.

        It stands in for the layers, between which hooks can run, or for the `whole` model, which must have none.
        """
        model, session = self._model, self._session
        support.require_family(model)
        support.require_plain_torch(compat.decoder(model).device)
        if compat.body(model) is not self._body or not self._overrides.alone(self._body, "forward"):
            raise Unsupported("the model's body or its forward was replaced")
        inspection, head = self._inspection(), model.get_output_embeddings()
        with _falling_back():
            others = (it for it in surroundings(model) if whole or it[1] is self._body)
            modules = inspection.check(model, *others, hooked=not whole)
            fingerprint = support.fingerprint(modules, head.weight, head.bias)
        if fingerprint != self._fingerprint:
            session = self._session = None
            self._fingerprint, self._refusal = fingerprint, (math.inf, "")
        if session is None or session.size < positions <= session.limit or every_layer > session.every_layer:
            if positions >= self._refusal[0]:
                raise Unsupported(self._refusal[1])
            every_layer |= session is not None and session.every_layer
            session = self._session = None  # its memory first
            try:
                with _falling_back():
                    support.require_stock_model(model, inspection)
                    self._session = session = Session(
                        model, self._memory_gib, positions, every_layer, self, self._quantize
                    )
            except Unsupported as refusal:
                self._refusal = positions, str(refusal)
                raise
            finally:
                self._fingerprint = support.fingerprint(modules, head.weight, head.bias)
        if positions > session.size:
            raise Unsupported(f"a call needs more than the {session.limit:,} positions that fit; raise memory_gib")
        if (needed := session.positions_for_states(sequences)) > session.size:
            return self._open(needed, every_layer, sequences, whole)
        return session

    def _forward(self, original: Any, arguments: dict[str, Any]) -> Any:
        with self._lock:
            try:
                support.require_family(self._model)
                decoder = compat.decoder(self._model)
                call = Call.read(arguments, decoder)
                require_no_image_offsets(self._body, arguments)
                every_layer = call.is_prompt and (call.hidden_states or has_layer_hooks(decoder))
                session = self._open(call.positions, every_layer, len(call.columns.visible))
                session.require_length(call.length)
            except REFUSALS as reason:
                self._note(str(reason))
            else:
                forward = Forward(session, self._inspection(), call, self._differentiation)
                output = forward.run(partial(original, **arguments))
                if forward.refusal:
                    self._note(forward.refusal)
                else:
                    self.calls, self._thread.fast_head = self.calls + 1, True
                return output
        return original(**arguments)

    def _logits(self, original: Any, arguments: dict[str, Any]) -> Tensor:
        session, head, x = self._session, self._head, arguments.get("input")
        fast = session and session.device.type == "cpu" and self._thread.fast_head and not head.training
        if session and fast and type(x) in (Tensor, nn.Parameter) and self._overrides.alone(head, "forward"):
            assert x is not None
            weight, wanted = head.weight, (session.dtype, session.device, (session.weights.head.inputs,))
            same = type(weight) is nn.Parameter and placement(weight) == placement(session.weights.head.data)
            same = same and type(head) is nn.Linear and head.bias is None
            if same and x.numel() and (x.dtype, x.device, x.shape[-1:]) == wanted:
                with suppress(*REFUSALS), self._lock:
                    support.require_plain_torch(session.device)
                    self._inspection().code(session.decoder)
                    return session.head(x, weight)
        return original(*arguments.values())

    def _generate(self, original: Any, arguments: dict[str, Any]) -> Any:
        """Where the engine cannot run the whole loop, transformers' own does, and its forward calls come here."""
        model, shares_cache = self._model, compat.cache_among(arguments) is not None

        def loop(input_ids: Tensor, **given: Any) -> Any:
            with self._lock:
                generation = None
                with suppress(*REFUSALS):
                    support.require_family(model)
                    opening = partial(self._open, whole=True)
                    generation = Generation(opening, compat.decoder(model), input_ids, given, shares_cache)
                if generation:
                    output = generation.run()
                    self.calls += 1
                    return output
            return type(model)._sample(model, input_ids, **given)

        stock = getattr(original, "__func__", None) is type(model).generate and support.has_own_generate(model)
        if not stock or any(map(arguments.get, OTHER_LOOPS)):
            return original(**arguments)
        return generate_with_loop(model, loop, arguments)

    def _apply(self, original: Any, arguments: dict[str, Any]) -> Any:
        """`.to` and its kin come here: let go of weights that have moved, which would be a second copy."""
        before = [parameter.data_ptr() for parameter in self._body.parameters()]
        result = original(**arguments)
        if before != [parameter.data_ptr() for parameter in self._body.parameters()]:
            self._session = None
        return result


@contextmanager
def _falling_back() -> Iterator[None]:
    """Whatever stops the engine from being set up, such as an old GPU or a lack of memory, the plain model may work."""
    try:
        yield
    except (Unsupported, ValueError) as error:
        raise Unsupported(str(error)) from None
    except Exception as error:
        summary = str(error).partition("\n")[0]
        raise Unsupported(f"the engine could not be set up: {type(error).__name__}: {summary}") from None
