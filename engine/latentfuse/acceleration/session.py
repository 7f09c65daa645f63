"""An engine on a live model's weights, with its memory of recent inputs."""

from copy import copy
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from latentfuse.acceleration.head import Head
from latentfuse.acceleration.prefixes import Prefixes
from latentfuse.acceleration.recording import RecordingOps
from latentfuse.acceleration.replay import Original
from latentfuse.acceleration.support import Unsupported
from latentfuse.model.chat import Chat
from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.decoder import Decoder
from latentfuse.model.spec import Spec, read_spec
from latentfuse.model.weights import take_weights
from latentfuse.runtime.context import Context
from latentfuse.runtime.engine import Engine
from latentfuse.runtime.memory import free_bytes
from latentfuse.runtime.requests import Prefill
from latentfuse.runtime.step import to_device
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
        if spec.gemma:
            weights = replace(weights, embedding_scale=float(decoder.embed_tokens.embed_scale.to(dtype)))
        recording: Any = RecordingOps(ops, weights, self.size, every_layer)
        checkpoint = Checkpoint(model.name_or_path, Decoder(spec, weights), recording, Chat(None), frozenset())
        self.engine = Engine(checkpoint, kv_tokens=self.size)
        self.weights, self.head = weights, Head(ops, weights.head, head_bytes)
        self.original = Original(decoder, (self.limit - self.size) * position_bytes)
        self._states: Tensor = recording.states
        self._prefixes = Prefixes(self.engine.scheduler.cache)
        self._empty_cache = DynamicCache(config=decoder.config)
        for layer in self._empty_cache.layers:
            layer.lazy_initialization(weights.head, weights.head)  # it reads only their dtype and device

    @torch.inference_mode(False)
    @torch.no_grad()
    def start(self, prompts: list[Tensor]) -> tuple[list[Context], Tensor]:
        """Compute [n, hidden] prompts, reusing what is cached. Returns their contexts and their `slots`."""
        rows = [prompt.detach().float().contiguous() for prompt in prompts]
        try:
            if self.original.edited():
                self._forget()
            contexts = [self._prefixes.context(each) for each in rows]
            reused = sum(map(_cached_rows, contexts))
            tables = self._compute(contexts)
        except BaseException as error:  # it may be Ctrl-C, while slots were changing hands
            self._forget()
            if isinstance(error, torch.OutOfMemoryError | MemoryError):
                raise Unsupported("the engine ran out of memory") from None
            raise
        self._usage.reused_positions += reused
        self._usage.computed_positions += sum(map(len, rows)) - reused
        return contexts, self._padded(tables)

    @torch.inference_mode(False)
    def slots(self, contexts: list[Context]) -> Tensor:
        """[B, longest]: the contexts' slots, computed, and valid until the engine next runs. Padded on the left."""
        return self._padded(self._compute(contexts))

    def hidden_states(self, slots: Tensor, every_layer: bool) -> list[Tensor]:
        """[B, n, hidden] each: as transformers' `hidden_states` after the first, or only the last."""
        layers = self._states if every_layer else self._states[-1:]
        flat = slots.flatten()
        return [layer.index_select(0, flat).unflatten(0, slots.shape) for layer in layers]

    def keys_and_values(self, slots: Tensor) -> list[Tensor]:
        """[B, kv_heads, n, head_dim] each: the first layer's keys, its values, the second's keys and so on."""
        kv = self.engine.scheduler.runner.kv
        heads, pool, width = kv.shape[2:]
        rows = (slots[:, None] + torch.arange(0, heads * pool, pool, device=slots.device)[:, None]).flatten()
        shape = (len(slots), heads, -1, width)
        return [plane.index_select(0, rows).view(shape) for plane in kv.view(-1, heads * pool, width)]

    def cache(self, keys_and_values: list[Tensor]) -> Any:
        cache = copy(self._empty_cache)  # a millisecond quicker than making one
        cache.layers = [copy(layer) for layer in cache.layers]
        for layer, keys, values in zip(cache.layers, keys_and_values[::2], keys_and_values[1::2], strict=True):
            if layer.is_sliding:
                layer.update(keys, values)
            else:  # `update` would copy them again
                layer.keys, layer.values = keys, values
        return cache

    def _forget(self) -> None:
        self._prefixes.clear()
        self.engine.scheduler.drop_kv()

    def _compute(self, contexts: list[Context]) -> list[np.ndarray]:
        self.engine.run(lambda model: model.gather(Prefill(it, lambda *_: None, len(it)) for it in contexts))
        lineages = [context.lineage() for context in contexts]
        if any(node.residence.computed < used for lineage in lineages for node, used in lineage):
            # Rows that they do not use crowded one of them out. Alone, they fit.
            self.engine.scheduler.cache.evict_all()
            return self._compute(contexts)
        return [np.concatenate([node.residence.slots[:used] for node, used in lineage]) for lineage in lineages]

    def _padded(self, tables: list[np.ndarray]) -> Tensor:
        padded = np.empty((len(tables), max(map(len, tables))), np.int64)
        for row, table in zip(padded, tables, strict=True):
            row[: -len(table)], row[-len(table) :] = table[0], table
        return to_device(padded, self.device)


def _cached_rows(context: Context) -> int:
    for node, used in reversed(context.lineage()):
        if node.residence.computed:
            return node.start + min(node.residence.computed, used)
    return 0


def _with_own_rotations(spec: Spec, decoder: Any, length: int) -> Spec:
    """Casting a model rounds its rope frequencies too, so the tables come from its module and not from its config."""
    positions = torch.arange(length, device=decoder.device)[None]
    kinds = [(kind,) for kind in decoder.config.layer_types] if spec.gemma else [()] * len(spec.layers)
    tables = {}
    for kind in set(kinds):
        cos, sin = decoder.rotary_emb(positions.float(), positions, *kind)
        tables[kind] = torch.cat([cos[0].chunk(2, -1)[0], sin[0].chunk(2, -1)[0]], -1)
    layers = tuple(replace(layer, rotation=tables[kind]) for layer, kind in zip(spec.layers, kinds, strict=True))
    return replace(spec, layers=layers, context_length=length)
