"""An engine on a live model's weights, with its memory of recent inputs."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from typing import Any

import torch
from torch import Tensor

from latentfuse import compat
from latentfuse.acceleration.arguments import Call
from latentfuse.acceleration.logit_cache import LogitCache
from latentfuse.acceleration.quantised import QuantisedLayers
from latentfuse.acceleration.replay import Original
from latentfuse.acceleration.support import Unsupported, fingerprint
from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.decoder import Decoder
from latentfuse.model.sharing import take_weights
from latentfuse.model.spec import Spec, no_rotation, read_spec
from latentfuse.runtime.engine import Engine
from latentfuse.runtime.execute.step import to_device
from latentfuse.runtime.given_kv import Columns, GivenKv
from latentfuse.runtime.kv.budget import free_bytes
from latentfuse.runtime.kv.context import Context
from latentfuse.runtime.prefix_cache import PrefixCache
from latentfuse.text.chat import Chat
from latentfuse_kernels import ops_for
from latentfuse_kernels.arguments import WINDOW

FIRST_POSITIONS = 8192  # the pool grows past this only for a call that needs more
HEAD_BYTES = 256 << 20
DIFFERENTIATED_SPANS = 4  # that keep their captured passes, and so the memory of their activations


@dataclass
class Usage:
    reused_positions: int = 0
    computed_positions: int = 0


class Session:
    @torch.inference_mode(False)
    @torch.no_grad()
    def __init__(
        self,
        model: Any,
        memory_gib: float | None,
        positions: int,
        every_layer: bool,
        usage: Usage,
        quantize: str | None,
    ) -> None:
        self.decoder = decoder = compat.decoder(model)
        self.every_layer, self._usage = every_layer, usage
        self.dtype, self.device = dtype, device = decoder.dtype, decoder.device
        # A row's bits must not depend on its step, or a result would depend on what happened to be cached.
        ops = ops_for(device, batch_invariant=True)
        spec = read_spec(model.config, torch.device("meta"))  # its rope tables are replaced below
        self.layers, self.windows = range(len(spec.layers)), [layer.window for layer in spec.layers]
        self.has_states = any(layer.delta_net for layer in spec.layers)
        self._points = [*self.layers[0 if every_layer else -1 :], len(self.layers)]

        free = free_bytes(device)
        budget = int(free / 4 if memory_gib is None else min(memory_gib * 2**30, 0.9 * free))
        head_bytes = min(HEAD_BYTES, budget // 4) if device.type == "cpu" else 0
        position_bytes = (spec.kv_values + spec.hidden * len(self._points)) * dtype.itemsize + 4 * spec.hidden
        self._state_slots = spec.state_slots(dtype)
        position_bytes += self.has_states * spec.kv_values * dtype.itemsize  # its share of the snapshots
        positions = max(positions, self.positions_for_states(1))
        self.limit = max((budget - head_bytes) // position_bytes, 1)
        self.size = min(max(FIRST_POSITIONS, 1 << (positions - 1).bit_length()), self.limit)

        spec = _with_own_rotations(spec, decoder, self.size)
        take = partial(take_weights, model, spec, ops, dtype, device, True, {})
        weights = take()
        scale = getattr(decoder.embed_tokens, "embed_scale", None)  # which casts may have rounded
        scale = weights.embedding.scale if scale is None else float(scale.to(dtype))
        # The engine's input vectors are those of the first layer, so only its tokens are still to be scaled.
        weights = replace(weights, embedding=replace(weights.embedding, scale=scale * spec.input_scale))
        self._longest, self._input_scale, spec = spec.context_length, spec.input_scale, replace(spec, input_scale=1.0)
        self._is_stale = False
        self._quantised = QuantisedLayers(weights, take, ops, quantize) if quantize else None
        # Calls that take no checksum of the weights must read the weights themselves.
        live, fast = Decoder(spec, weights), Decoder(spec, self._quantised.weights if self._quantised else weights)
        checkpoint = Checkpoint(model.name_or_path, fast, ops, Chat(None), frozenset())
        self.engine = Engine(checkpoint, kv_tokens=self.size)
        self.weights, self.head = weights, LogitCache(ops, weights.head.data, head_bytes)
        self.original = Original(decoder, (self.limit - self.size) * position_bytes)
        self.fingerprints = [fingerprint(list(layer.modules())) for layer in decoder.layers]
        self.prefixes = PrefixCache(self.engine, self._points)
        # Each of these three takes a span of layers.
        self._prefixes_of = lru_cache(2 * len(self.layers))(self.prefixes.part)
        self._given_kv = lru_cache(2 * len(self.layers))(partial(GivenKv, self.engine.scheduler, live))
        self.differentiated = lru_cache(DIFFERENTIATED_SPANS)(partial(GivenKv, self.engine.scheduler, live))

    def positions_for_states(self, sequences: int) -> int:
        """The size of a pool in which each sequence keeps its last recurrent state while its next is computed."""
        return (2 * sequences + 2) * self._state_slots

    def fits(self, tensor: Any, *shape: int, dtype: torch.dtype | None = None) -> bool:
        """Whether it is a plain tensor of that shape, on the model's device and by default in its dtype."""
        plain = type(tensor) in (Tensor, torch.nn.Parameter)
        return plain and (tensor.shape, tensor.dtype, tensor.device) == (shape, dtype or self.dtype, self.device)

    def past(self, cache: Any, layers: range, columns: Columns) -> list[Tensor]:
        """The keys and values in a DynamicCache that those layers would attend to, or their recurrent states."""
        spec, length, past = self.engine.checkpoint.decoder.spec, columns.past, list[Tensor]()
        for index in () if cache is None else layers:
            state, window = compat.cache_state(cache, index), self.windows[index]
            shape, count = spec.layers[index].delta_net, len(columns.visible)
            if state not in ((length, None), (length, window)) or bool(shape) != compat.holds_a_state(cache, index):
                raise Unsupported("the cache's layers differ in length, or are not of the kinds that the model makes")
            kept = length if window is None or state == (length, None) else min(length, window - 1)
            tensors = compat.cached_layer(cache, index) if length else ()
            if shape and tensors:
                matrix = count, shape.heads, shape.key_dim, shape.value_dim
                fit = self.fits(tensors[0], count, shape.channels, WINDOW)
                fit = fit and self.fits(tensors[1], *matrix, dtype=torch.float32)
            else:
                fit = all(self.fits(it, count, spec.kv_heads, kept, spec.head_dim) for it in tensors)
            if not fit:
                raise Unsupported("the cache's tensors are not of the call's shape, dtype and device")
            past += tensors
        return past

    def remembers(self, layers: range, call: Call) -> bool:
        """Whether `forward` uses the prefix cache. If not, it reads nothing but its arguments and the live weights."""
        return call.is_prompt and layers[0 if call.hidden_states else -1] in self._points

    def forward(
        self, layers: range, rows: Tensor, past: Sequence[Tensor], call: Call, with_kv: bool
    ) -> tuple[list[Tensor], list[Tensor]]:
        """For [B, n, hidden] rows: the output of each layer or only of the last, and the rows' keys and values."""
        outputs = layers if call.hidden_states else layers[-1:]
        points = [index - layers.start for index in outputs]
        if not self.remembers(layers, call):
            self._usage.computed_positions += 0 if layers.start else int(call.columns.visible[:, call.past :].sum())
            with self._guarded():
                return self._given_kv(layers).forward(rows.detach(), past, call.columns, points)
        contexts, slots = self.start(visible_rows(rows, call.columns.visible), layers)
        prefixes, slots = self._prefixes(layers), call.columns.new_slots(slots)
        states = [prefixes.states(slots, it) for it in points]
        with self._guarded():
            return states, prefixes.keys_and_values(contexts, slots) if with_kv else []

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, rows: list[Tensor], layers: range) -> tuple[list[Context], Tensor]:
        """Compute [n, hidden] prompts, reusing what is cached, after `notice_edits`. Returns contexts and `slots`."""
        prefixes = self._prefixes(layers)
        with self._guarded():
            contexts, cached = map(list, zip(*map(prefixes.find, rows), strict=True))
            slots, reused = prefixes.compute(contexts), sum(cached)
        if not layers.start:
            self._usage.reused_positions += reused
            self._usage.computed_positions += sum(map(len, rows)) - reused
        return contexts, slots

    def notice_edits(self, layers: range) -> None:
        """Forget everything if the weights of those layers have changed in place."""
        with self._guarded():
            if self.original.edited(layers):
                self._is_stale = True
                self.prefixes.forget()
            if self._quantised and self._is_stale:  # until it has been renewed whole, which Ctrl-C may prevent
                with torch.inference_mode(False):
                    self._quantised.renew()
            self._is_stale = False

    def require_length(self, length: int) -> None:
        if length > self._longest:
            raise Unsupported("a sequence is long enough for LongRoPE to change its rotation")

    def hidden_states(self, slots: Tensor, every_layer: bool) -> list[Tensor]:
        """[B, n, hidden] each: as transformers' `hidden_states` after the first, or only the last."""
        points = [*(self.layers[:-1] if every_layer else ()), len(self.layers)]  # it leaves the last layer's out
        return [self.prefixes.states(slots, point) for point in points]

    def first_state(self, embeddings: Tensor) -> Tensor:
        """The first layer's input."""
        return embeddings if self._input_scale == 1 else embeddings * self._input_scale

    def _prefixes(self, layers: range) -> PrefixCache:
        return self.prefixes if layers == self.layers else self._prefixes_of(layers)

    @contextmanager
    def _guarded(self) -> Iterator[None]:
        try:
            yield
        except BaseException as error:  # it may be Ctrl-C, while slots were changing hands
            self.prefixes.forget()
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise Unsupported("the engine ran out of memory") from None
            raise


def visible_rows(rows: Tensor, visible: Any) -> list[Tensor]:
    """Each of [B, n, hidden] `rows` in fp32, without the columns that are false in the [B, n] array."""
    pairs = zip(rows.detach().float(), visible, strict=True)
    return [(row if kept.all() else row[to_device(kept.nonzero()[0], row.device)]).contiguous() for row, kept in pairs]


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
