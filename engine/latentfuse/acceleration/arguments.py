"""Which arguments of transformers' `forward` and `generate` the engine can serve."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_outputs import BaseModelOutputWithPast

from latentfuse.acceleration.support import Unsupported

CACHE_NAMES = ("cache", "past_key_values")  # transformers has renamed it
CACHE_NAME = next(name for name in CACHE_NAMES if name in BaseModelOutputWithPast.__dataclass_fields__)
OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus", "tokenizer")


@dataclass(frozen=True)
class Call:
    """The arguments of a forward call that the engine can serve."""

    ids: Tensor | None
    embeddings: Tensor | None
    use_cache: bool
    hidden_states: bool
    return_dict: bool

    @classmethod
    def read(cls, arguments: dict[str, Any], decoder: Any) -> "Call":
        given = present(arguments)
        use_cache, hidden_states, attentions, return_dict = (
            given.pop(name, getattr(decoder.config, name, False))
            for name in ("use_cache", "output_hidden_states", "output_attentions", "return_dict")
        )
        require_no_cache(given)
        require_plain_outputs(attentions, hidden_states)
        require_no_router_logits(given, decoder.config)
        ids, embeddings = given.pop("input_ids", None), given.pop("inputs_embeds", None)
        inputs = one_batch(ids, embeddings, decoder.embed_tokens.weight)
        given.pop("labels", None)
        if left_padding(given, inputs).any():
            raise Unsupported("a forward call has padding, whose outputs depend on the attention implementation")
        return cls(ids, embeddings, bool(use_cache), bool(hidden_states), return_dict is not False)

    @property
    def positions(self) -> int:
        inputs = self.embeddings if self.ids is None else self.ids
        assert inputs is not None
        return inputs.shape[0] * (inputs.shape[1] + 1)  # a request needs one slot to spare


def present(arguments: dict[str, Any]) -> dict[str, Any]:
    return {name: it for name, it in arguments.items() if it is not None and not (isinstance(it, dict) and not it)}


def require_no_cache(arguments: dict[str, Any]) -> None:
    if any(arguments.get(name) is not None for name in CACHE_NAMES):
        raise Unsupported("the caller passes its own cache")


def require_plain_loop(arguments: dict[str, Any]) -> None:
    require_no_cache(arguments)
    for name in OTHER_LOOPS:
        if arguments.get(name):
            raise Unsupported(f"generate was given {name}")
    if arguments.get("cache_implementation") is not None:
        raise Unsupported("a cache_implementation was chosen")


def require_plain_outputs(attentions: Any, hidden_states: Any) -> None:
    if attentions:
        raise Unsupported("attention outputs were asked for")
    if hidden_states is not None and not isinstance(hidden_states, int):
        raise Unsupported("hidden states of chosen layers were asked for")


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


def left_padding(arguments: dict[str, Any], inputs: Tensor) -> Tensor:
    """[B] on the host: each row's count of padding. `arguments` must say nothing else that changes the result."""
    mask, positions, types = (arguments.pop(it, None) for it in ("attention_mask", "position_ids", "token_type_ids"))
    if arguments:
        raise Unsupported(f"the argument {min(arguments)} was given")
    if types is not None and types.any():
        raise Unsupported("token_type_ids mark an image")
    count, length = inputs.shape[:2]
    columns, padding = torch.arange(length, device="cpu"), torch.zeros(count, 1, dtype=torch.long, device="cpu")
    if mask is not None:
        if not isinstance(mask, Tensor) or mask.shape != (count, length) or mask.requires_grad:
            raise Unsupported("the attention mask is not [batch, length]")
        mask = mask.cpu() != 0
        padding = (~mask).sum(1, keepdim=True)
        if not (mask == (columns >= padding)).all() or padding.max() == length:
            raise Unsupported("the attention mask has padding other than on the left")
    if positions is not None and (
        positions.shape not in ((1, length), (count, length))
        or not ((positions.cpu() == columns - padding) | (columns < padding)).all()
    ):
        raise Unsupported("position_ids do not count up from 0")
    return padding[:, 0]
