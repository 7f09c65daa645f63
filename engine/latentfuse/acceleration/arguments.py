"""Which arguments of transformers' `forward` and `generate` the engine can serve."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import DynamicCache

from latentfuse import compat
from latentfuse.acceleration.support import Unsupported
from latentfuse.runtime.given_kv import Columns


@dataclass(frozen=True)
class Call:
    """What the layers' arguments will mean, in a forward call that the engine can serve."""

    columns: Columns
    hidden_states: bool

    @classmethod
    def read(cls, arguments: dict[str, Any], decoder: Any) -> "Call":
        given, config = present(arguments), decoder.config
        hidden_states, attentions = (
            given.pop(name, getattr(config, name, False)) for name in ("output_hidden_states", "output_attentions")
        )
        if attentions:
            raise Unsupported("attention outputs were asked for")
        require_no_router_logits(given, config)
        cache = compat.cache_among(given)
        if cache is not None and not is_plain_cache(cache):
            raise Unsupported(f"the cache is a {type(cache).__name__}, and not a DynamicCache that stays on the device")
        for name in (*compat.CACHE_NAMES, "use_cache", "return_dict", "labels"):  # the model's own code deals with them
            given.pop(name, None)
        inputs = one_batch(given.pop("input_ids", None), given.pop("inputs_embeds", None), decoder.embed_tokens.weight)
        past = 0 if cache is None else int(cache.get_seq_length())
        return cls(read_columns(given, inputs, past, config), hidden_states is not None and hidden_states is not False)

    @property
    def past(self) -> int:
        return self.columns.past

    @cached_property
    def length(self) -> int:
        """The lines of the rotation that it needs."""
        return int(self.columns.positions.max()) + 1

    @property
    def positions(self) -> int:
        """The size of the pool that it needs. A request needs one slot to spare."""
        return max(self.columns.visible.size + len(self.columns.visible), self.length)

    @cached_property
    def is_prompt(self) -> bool:
        """Whether its rows are whole sequences, which the prefix cache can hold."""
        return not (self.past or self.columns.has_holes) and self.columns.are_sequences


def require_no_image_offsets(body: Any, arguments: dict[str, Any]) -> None:
    """After an image or a `generate`, a multimodal Qwen3.5 counts positions by the mask, and adds its own offsets."""
    offsets, mask = getattr(body, "rope_deltas", None), arguments.get("attention_mask")
    if offsets is None or arguments.get("position_ids") is not None:
        return
    if offsets.any() or (mask is not None and not mask.all()):
        raise Unsupported("the positions depend on rope_deltas from an earlier call")


def is_plain_cache(cache: Any) -> bool:
    return type(cache) is DynamicCache and not getattr(cache, "offloading", False)


def present(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in arguments.items() if it is not None and not (isinstance(it, dict) and not it)}


def require_no_router_logits(arguments: dict[str, Any], config: Any) -> None:
    if arguments.pop("output_router_logits", getattr(config, "output_router_logits", False)):
        raise Unsupported("router logits were asked for")


def one_batch(ids: Any, embeddings: Any, table: Tensor) -> Tensor:
    """Whichever of the two was given: [B, n] ids, or [B, n, hidden] embeddings that are like the `table`'s."""
    inputs, axes = (embeddings, 3) if ids is None else (ids, 2)
    if not (
        (ids is None or embeddings is None)
        and type(inputs) in (Tensor, torch.nn.Parameter)
        and (inputs.ndim, inputs.device) == (axes, table.device)
        and inputs.numel()
        and (axes == 2 or (inputs.shape[2], inputs.dtype) == (table.shape[1], table.dtype))
    ):
        raise Unsupported("the input is not one batch of ids or embeddings, on the model's device and in its dtype")
    return inputs


def read_columns(arguments: dict[str, Any], inputs: Tensor, past: int, config: Any) -> Columns:
    """The mask and the positions, on the host. `arguments` must say nothing else that changes the result."""
    names = ("attention_mask", "position_ids", "token_type_ids", "cache_position")
    mask, positions, types, places = (arguments.pop(name, None) for name in names)
    types = arguments.pop("mm_token_type_ids", None) if types is None else types
    if arguments:
        raise Unsupported(f"the argument {min(arguments)} was given")
    if types is not None and types.any():
        raise Unsupported("token_type_ids mark an image")
    count, length = inputs.shape[:2]
    visible, lines = np.ones((count, past + length), bool), np.arange(past, past + length)
    if places is not None and places.tolist() != lines.tolist():
        raise Unsupported("cache_position does not go on from the end of the cache")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != visible.shape or mask.requires_grad:
            raise Unsupported("the attention mask is not [batch, cached and new positions]")
        visible = (mask != 0).cpu().numpy()
    if positions is not None:
        if positions.ndim == 3 and (positions == positions[:1]).all():  # Qwen3.5's axes, which only an image parts
            positions = positions[0]
        if positions.shape not in ((1, length), (count, length)) or positions.is_floating_point():
            raise Unsupported("position_ids are not [batch or 1, new positions] integers")
        lines = positions.cpu().numpy()
    lines = np.broadcast_to(lines, (count, length))
    flash = "flash" in (config._attn_implementation or "")
    if (mask is None or (flash and visible.all())) and (np.diff(lines) != 1).any():
        raise Unsupported("position_ids jump with no attention mask, which can mean packed sequences")
    if (lines < 0)[visible[:, past:]].any():
        raise Unsupported("position_ids are negative")
    columns = Columns(visible, lines.clip(0))
    if "linear_attention" in (getattr(config, "layer_types", None) or ()) and columns.pads_a_state:
        raise Unsupported("a model with recurrent states has padding other than at the start")
    if flash and columns.cuts(getattr(config, "sliding_window", None)):
        raise Unsupported("FlashAttention has a sliding window and padding other than on the left")
    return columns
