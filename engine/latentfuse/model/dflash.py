"""A DFlash head: a few Qwen3 layers that guess a block of tokens at once, from the states inside another model.

The head's layers attend to two kinds of rows. For each earlier position, keys and values come straight from a
projection of the model's residual stream there. The block is the last token followed by mask tokens, which pass
through the layers together. The embedding and the LM head are the model's own.
"""

import copy
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from latentfuse.model.blocks import EMBEDDING, Take, build_weights
from latentfuse.model.decoder import Decoder
from latentfuse.model.mixers import Mixer
from latentfuse.model.spec import Spec, read_spec
from latentfuse_kernels.arguments import Attention, Norm
from latentfuse_kernels.matrix import Matrix

LONGEST_BLOCK = 64


def is_dflash(config: Any) -> bool:
    return hasattr(config, "dflash_config") or any("DFlash" in name for name in config.architectures or ())


@dataclass(frozen=True)
class DFlashHead:
    decoder: Decoder  # for the block
    causal: tuple[bool, ...]  # by layer; in the others, each row sees the whole block
    points: tuple[int, ...]  # of the model's residual stream
    joining: Matrix  # from the streams at those points, side by side
    joined_norm: Norm
    context_layers: tuple[Attention, ...]  # each layer's keys and values, with as few queries as the ops allow
    block_size: int
    mask_token: int


class DFlashConfig:
    """Making one refuses a head that the engine cannot run. A setting may stand at the top or in `dflash_config`."""

    def __init__(self, config: Any) -> None:
        self._config = config
        if config.model_type != "qwen3":
            raise ValueError(f"its layers are {config.model_type!r}, and a DFlash head's must be 'qwen3'")
        for feature in ("conv_kernel_size", "selector_rank", "final_logit_softcapping"):
            if self._get(feature):
                raise ValueError(f"a DFlash head with {feature}={self._get(feature)} is not supported")
        self.block_size, self.mask_token = self._get("block_size", 16), self._get("mask_token_id")
        if not isinstance(self.block_size, int) or not 2 <= self.block_size <= LONGEST_BLOCK:
            raise ValueError(f"its block_size is {self.block_size!r}, and must be from 2 to {LONGEST_BLOCK}")
        if not isinstance(self.mask_token, int):
            raise ValueError(f"its mask_token_id is {self.mask_token!r}, and must be a token's id")
        windows = [layer.window for layer in read_spec(config, torch.device("meta")).layers]
        causal = getattr(config, "is_causal", None)
        self.causal = tuple(bool(window if causal is None else causal) for window in windows)
        if any(windows) and causal is False:
            raise ValueError("a DFlash head whose sliding layers are not causal is not supported")

    def _get(self, name: str, default: Any = None) -> Any:
        return (getattr(self._config, "dflash_config", None) or {}).get(name, getattr(self._config, name, default))

    def layers_read(self, depth: int) -> list[int]:
        """Of a model with `depth` layers. A config that names none spreads them from the second to the third last."""
        count = self._config.num_hidden_layers
        spread = [round(1 + index * (depth - 4) / (count - 1)) for index in range(count)] if count > 1 else [depth // 2]
        return self._get("target_layer_ids") or spread

    def misfit(self, model: Spec) -> str | None:
        """Why it cannot have been trained for this model."""
        config, depth = self._config, len(model.layers)
        sizes = {
            "hidden_size": (config.hidden_size, model.hidden),
            "num_target_layers": (self._get("num_target_layers", depth), depth),
            "vocab_size": (config.vocab_size, model.vocabulary),
        }
        for name, (ours, theirs) in sizes.items():
            if ours != theirs:
                return f"its {name} is {ours:,} and the model's is {theirs:,}"
        if not all(layer in range(depth) for layer in self.layers_read(depth)):
            return f"it reads the layers {self.layers_read(depth)}, and the model has {depth}"
        if self.mask_token not in range(model.vocabulary):
            return f"its mask_token_id is {self.mask_token:,}, and the model has {model.vocabulary:,} tokens"
        return None

    def spec(self, model: Spec, device: torch.device) -> Spec:
        """Its rotation covers every position of the model's, and a block after them."""
        config = copy.deepcopy(self._config)
        config.max_position_embeddings = max(config.max_position_embeddings, model.context_length + 2 * LONGEST_BLOCK)
        return read_spec(config, device)

    def build(self, model: Decoder, spec: Spec, take: Take, *_: Any) -> DFlashHead:
        borrowed, depth = model.weights, len(model.spec.layers)

        def own(shapes: dict[str, tuple[int, ...]]) -> Tensor:
            return borrowed.final_norm.weight.new_empty(0, spec.hidden) if EMBEDDING in shapes else take(shapes)

        def keys_and_values(layer: Mixer) -> Attention:
            assert isinstance(layer, Attention)
            rows = layer.weight.data[(spec.heads - spec.kv_heads) * spec.head_dim :]
            return replace(layer, weight=Matrix(rows), heads=spec.kv_heads)

        weights = replace(
            build_weights(spec, own, tied=True),
            embedding=replace(borrowed.embedding, scale=float(self._get("input_embedding_scale", 1.0))),
            head=replace(borrowed.head, scale=float(self._get("output_multiplier", 1.0))),
        )
        # It was trained on transformers' `hidden_states`, whose last entry comes after the final norm.
        points = tuple(depth if layer == depth - 1 else layer for layer in self.layers_read(depth))
        return DFlashHead(
            decoder=Decoder(spec, weights),
            causal=self.causal,
            points=points,
            joining=Matrix(take({"fc.weight": (spec.hidden, len(points) * spec.hidden)})),
            joined_norm=Norm(take({"hidden_norm.weight": (spec.hidden,)}), spec.eps),
            context_layers=tuple(keys_and_values(layer.attention) for layer in weights.layers),
            block_size=self.block_size,
            mask_token=self.mask_token,
        )
