"""The checkpoint that is given as a drafter: which kind it is, whether it fits the model, and its weights."""

import os
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.decoder import Decoder
from latentfuse.model.dflash import DFlashConfig, DFlashHead, is_dflash
from latentfuse.model.pretrained import Pretrained
from latentfuse.model.spec import Spec, read_spec
from latentfuse.repository import require_folder_or_hub_id
from latentfuse.text.tokenizer import has_tokenizer
from latentfuse_kernels import Ops, ops_for

CACHED_BYTES = 16 << 20


@dataclass(frozen=True)
class LoadedDrafter:
    decoder: Decoder
    ops: Ops  # its own, as captured steps with the same ops overwrite each other's results
    head: DFlashHead | None = None


def open_drafter(name: Any) -> "SmallModelFiles | HeadFiles":
    """Reads its config, which says what kind it is, and no weights."""
    if not isinstance(name, str | os.PathLike):
        raise TypeError(f"drafter must be a hub id or a folder, not {type(name).__name__}")
    require_folder_or_hub_id(os.path.expanduser(name), "drafter")
    try:
        model = Pretrained(name)
        return HeadFiles(model) if is_dflash(model.config) else SmallModelFiles(model)
    except (OSError, ValueError) as error:
        raise ValueError(f"drafter {os.fspath(name)} cannot be used: {error}") from error


class SmallModelFiles:
    def __init__(self, model: Pretrained) -> None:
        self.name, self._model = model.files.name, model
        self._spec = read_spec(model.config, torch.device("meta"))
        if any(layer.delta_net for layer in self._spec.layers):
            raise ValueError(f"{model.config.model_type} has recurrent states, which a drafter cannot have")

    def require_fit(self, spec: Spec, tokenizer: Any) -> None:
        """A token id must mean the same to both. Either may have more: added tokens, or a padded embedding."""
        if tokenizer is None or not has_tokenizer(self._model.files):
            if (size := self._spec.vocabulary) != spec.vocabulary:
                raise self._refusal(f"it has {size:,} tokens and the model has {spec.vocabulary:,}")
            return
        theirs = {index: piece for piece, index in tokenizer.get_vocab().items()}
        ours = self._model.tokenizer.get_vocab().items()
        if differing := [(index, piece) for piece, index in ours if theirs.get(index, piece) != piece]:
            index, piece = min(differing)
            raise self._refusal(f"its token {index:,} is {piece!r} and the model's is {theirs[index]!r}")

    def _refusal(self, reason: str) -> ValueError:
        return ValueError(f"drafter {self.name} does not fit the model: {reason}; use one with the model's tokenizer")

    def load(self, model: Checkpoint, batch_invariant: bool) -> LoadedDrafter:
        ops, spec = ops_for(model.device, batch_invariant), read_spec(self._model.config, model.device)
        # int8 is faster where a step waits for its weights: not while they fit a cache, nor on a GPU at this size.
        is_large = len(spec.layers) * spec.hidden * spec.intermediate * 3 * model.dtype.itemsize > CACHED_BYTES
        quantize = "int8" if is_large and model.device.type == "cpu" else None
        return LoadedDrafter(Decoder(spec, self._model.load(spec, ops, model.dtype, model.device, quantize)), ops)


class HeadFiles:
    def __init__(self, model: Pretrained) -> None:
        self.name, self._model, self._config = model.files.name, model, DFlashConfig(model.config)

    def require_fit(self, spec: Spec, tokenizer: Any) -> None:
        if reason := self._config.misfit(spec):
            raise ValueError(
                f"drafter {self.name} does not fit the model: {reason}; use a head that was trained for it"
            )

    def load(self, model: Checkpoint, batch_invariant: bool) -> LoadedDrafter:
        ops, spec = ops_for(model.device, batch_invariant), self._config.spec(model.decoder.spec, model.device)
        head = self._model.load(spec, ops, model.dtype, model.device, build=partial(self._config.build, model.decoder))
        return LoadedDrafter(head.decoder, ops, head)
