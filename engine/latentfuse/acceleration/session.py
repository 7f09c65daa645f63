"""An engine on a live model's weights, with its memory of recent inputs."""

from copy import deepcopy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentfuse import compat
from latentfuse.acceleration.logit_cache import LogitCache
from latentfuse.acceleration.replay import Original
from latentfuse.acceleration.support import Unsupported
from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.decoder import Decoder
from latentfuse.model.sharing import take_weights
from latentfuse.model.spec import Spec, no_rotation, read_spec
from latentfuse.runtime.engine import Engine
from latentfuse.runtime.kv.budget import free_bytes
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.prefix_cache import PrefixCache
from latentfuse.text.chat import Chat
from latentfuse_kernels import ops_for

FIRST_POSITIONS = 8192  # the pool grows past this only for a call that needs more
HEAD_BYTES = 256 << 20


@dataclass
class Usage:
    reused_positions: int = 0
    computed_positions: int = 0


class Session:
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(self, model: Any, memory_gib: float | None, positions: int, every_layer: bool, usage: Usage) -> None:
        self.decoder = decoder = model.get_decoder()
        self.every_layer, self._usage = every_layer, usage
        self.dtype, self.device = dtype, device = decoder.dtype, decoder.device
        # A row's bits must not depend on its step, or a result would depend on what happened to be cached.
        ops = ops_for(device, batch_invariant=True)
        spec = read_spec(model.config, torch.device("meta"))  # its rope tables are replaced below

        free = free_bytes(device)
        budget = int(free / 4 if memory_gib is None else min(memory_gib * 2**30, 0.9 * free))
        head_bytes = min(HEAD_BYTES, budget // 4) if device.type == "cpu" else 0
        values = spec.kv_values + spec.hidden * (len(spec.layers) if every_layer else 1)
        position_bytes = values * dtype.itemsize + 4 * spec.hidden
        self.limit = max((budget - head_bytes) // position_bytes, 1)
        self.size = min(max(FIRST_POSITIONS, 1 << (positions - 1).bit_length()), self.limit)

        spec = _with_own_rotations(spec, decoder, self.size)
        weights = take_weights(model, spec, ops, dtype, device, share=True)
        if (scale := getattr(decoder.embed_tokens, "embed_scale", None)) is not None:  # which casts may have rounded
            weights = replace(weights, embedding=replace(weights.embedding, scale=float(scale.to(dtype))))
        checkpoint = Checkpoint(model.name_or_path, Decoder(spec, weights), ops, Chat(None), frozenset())
        self.engine = Engine(checkpoint, kv_tokens=self.size)
        self.weights, self.head = weights, LogitCache(ops, weights.head.data, head_bytes)
        self.original = Original(decoder, (self.limit - self.size) * position_bytes)
        self._longest, self.input_scale, final = spec.context_length, spec.input_scale, len(spec.layers)
        self._points = [*range(final - 1 if every_layer else 0), final]  # transformers leaves the last layer's out
        self.prefixes = PrefixCache(self.engine, self._points)
        self.cache = compat.cache_maker(decoder.config, weights.head.data)

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, prompts: list[Tensor]) -> tuple[list[Context], Tensor]:
        """Compute [n, hidden] prompts, reusing what is cached. Returns their contexts and their `slots`."""
        self.require_length(max(map(len, prompts)))
        rows = [prompt.detach().float().contiguous() for prompt in prompts]
        try:
            if self.original.edited():
                self.prefixes.forget()
            contexts, cached = map(list, zip(*map(self.prefixes.find, rows), strict=True))
            slots, reused = self.prefixes.compute(contexts), sum(cached)
        except BaseException as error:  # it may be Ctrl-C, while slots were changing hands
            self.prefixes.forget()
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise Unsupported("the engine ran out of memory") from None
            raise
        self._usage.reused_positions += reused
        self._usage.computed_positions += sum(map(len, rows)) - reused
        return contexts, slots

    def require_length(self, length: int) -> None:
        if length > self._longest:
            raise Unsupported("a sequence is long enough for LongRoPE to change its rotation")

    def hidden_states(self, slots: Tensor, every_layer: bool) -> list[Tensor]:
        """[B, n, hidden] each: as transformers' `hidden_states` after the first, or only the last."""
        return [self.prefixes.states(slots, point) for point in self._points[0 if every_layer else -1 :]]

    def first_state(self, embeddings: Tensor) -> Tensor:
        """The first of transformers' `hidden_states`."""
        return embeddings if self.input_scale == 1 else embeddings * self.input_scale


def _with_own_rotations(spec: Spec, decoder: Any, length: int) -> Spec:
    """Casting a model rounds its rope frequencies too, so the tables come from its module and not from its config."""
    length = min(length, spec.short_length or length)
    positions = torch.arange(length, device=decoder.device)[None]
    tables: dict[Any, Tensor] = {None: no_rotation(length, decoder.device)}
    for rope in {layer.rope for layer in spec.layers if layer.rope is not None}:
        module, which = compat.rotary_embedding(decoder, *rope)
        cos, sin = deepcopy(module)(positions.float(), positions, *which)  # a call can write to its buffers
        tables[rope] = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
    layers = tuple(replace(layer, rotation=tables[layer.rope]) for layer in spec.layers)
    return replace(spec, layers=layers, context_length=length, short_length=None)
