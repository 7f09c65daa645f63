"""A model in files, with its adapter if it has one. Its weights are streamed to their places."""

import math
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from typing import Any

import torch
import transformers.activations  # noqa: F401  Every config class needs it, and a run imports faster all at once.
from rich.progress import BarColumn, DownloadColumn, Progress, TimeRemainingColumn
from torch import Tensor

from latentfuse import compat
from latentfuse.console import add_note, console, plural
from latentfuse.model import lora
from latentfuse.model.blocks import EMBEDDING, HEAD, build_weights
from latentfuse.model.names import Shapes, affects_text, decoder_name, stored_parts, tie
from latentfuse.model.spec import Spec
from latentfuse.model.stored import DTYPES, Cast, Stored, fill, open_tensors, same
from latentfuse.repository import ADAPTER_WEIGHTS, CONFIG, WEIGHTS, Repository, read_json
from latentfuse.text.tokenizer import load_tokenizer
from latentfuse_kernels import Ops


class Pretrained:
    """Making one reads the configs, and an adapter's table of contents. The rest is read once, when it is needed."""

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.files = files = Repository(name)
        self._adapter: dict[str, Stored] = {}
        if files.adapter is not None:
            lora.require_mergeable(files.adapter)
            self._adapter = open_tensors(path := files.first_file(*ADAPTER_WEIGHTS))
            if not self._adapter:
                raise ValueError(f"{path} holds no weights; save the adapter again")
        try:
            self.config = compat.read_config(files.base.name, files.base.revision)
        except (OSError, ValueError) as error:
            if files.adapter is not None:
                add_note(error, f"It is the base_model_name_or_path in adapter_config.json of {files.name}.")
            raise
        for key, tensor in self._adapter.items():  # an adapter that was trained with added tokens brings all the rows
            if decoder_name(key).replace(".base_layer", "") == EMBEDDING:
                self.config.get_text_config().vocab_size = tensor.shape[0]

    @cached_property
    def tokenizer(self) -> Any:
        return load_tokenizer(self.files, self.config)

    @property
    def generation_eos(self) -> Any:
        """As in transformers, config.json stands in for a missing generation_config.json."""
        return read_json(self.files.base.first_file("generation_config.json", CONFIG)).get("eos_token_id")

    @property
    def dtype(self) -> torch.dtype:
        """What transformers takes "auto" to mean: the config's, or else that of the first weight."""
        stored = (it.dtype for it in self._base.values() if it.dtype in DTYPES.values())
        return getattr(self.config, compat.DTYPE) or next(stored, torch.float32)

    def load(
        self,
        spec: Spec,
        ops: Ops,
        dtype: torch.dtype,
        device: torch.device,
        quantize: str | None = None,
        *,
        build: Callable[..., Any] = build_weights,
    ) -> Any:
        """What `build` makes of the tensors. It takes the arguments of `build_weights`."""
        tied = self._may_tie and EMBEDDING in self._tensors and same(self._tensors[EMBEDDING], self._tensors[HEAD])
        wanted: Shapes = {}

        def rehearse(shapes: Shapes) -> Tensor:
            wanted.update(stored_parts(shapes, self._tensors))
            return torch.empty(_joined(shapes), dtype=dtype, device="meta")

        build(spec, rehearse, tied)
        self._require_exactly(wanted)
        with _bar(sum(map(math.prod, wanted.values())) * dtype.itemsize) as advance:

            def take(shapes: Shapes) -> Tensor:
                whole = self.read(shapes, ops.allocate(_joined(shapes), dtype, device))
                advance(whole.nbytes)
                return whole

            return build(spec, take, tied, partial(ops.store, quantize=quantize))

    def read(self, shapes: Shapes, whole: Tensor) -> Tensor:
        """Fills `whole` with the named tensors, joined along their first axis."""
        parts = stored_parts(shapes, self._tensors)
        places = whole.view(-1).split([math.prod(shape) for shape in parts.values()])
        for place, (name, shape) in zip(places, parts.items(), strict=True):
            fill(place.view(shape), self._tensors[name])
        return whole

    @property
    def _may_tie(self) -> bool:
        """Even so, a head that is stored with other numbers than the embedding's stays apart, as in transformers."""
        return any(getattr(it, "tie_word_embeddings", False) for it in (self.config, self.config.get_text_config()))

    @cached_property
    def _base(self) -> dict[str, Stored]:
        files, named = self.files.base, getattr(self.config, "transformers_weights", None)
        paths = [files.first_file(*([named] if named else WEIGHTS))]
        if paths[0].suffix == ".json":
            shards = read_json(paths[0]).get("weight_map")
            if not isinstance(shards, dict) or not all(isinstance(it, str) for it in shards.values()):
                raise ValueError(f"{paths[0]} is damaged: it has no weight_map of file names; restore it")
            paths = list(map(files.first_file, sorted({shard for key, shard in shards.items() if affects_text(key)})))
        return {decoder_name(key): it for path in paths for key, it in open_tensors(path).items() if affects_text(key)}

    @cached_property
    def _tensors(self) -> dict[str, Stored]:
        """By the decoder's names. Weights pass through the checkpoint's own dtype, as they do in transformers."""
        dtype = self.dtype
        tensors = {name: Cast(it, dtype) if it.dtype in DTYPES.values() else it for name, it in self._base.items()}
        if self._may_tie:
            tie(tensors)
        if self.files.adapter is None:
            return tensors
        return lora.with_adapter(tensors, self._adapter, self.files.adapter, self._may_tie)

    def _require_exactly(self, wanted: Shapes) -> None:
        checkpoint, tensors = f"checkpoint {self.files.base.name}", self._tensors
        if missing := sorted(wanted.keys() - tensors.keys()):
            raise ValueError(f"{checkpoint} lacks {plural(len(missing), 'weight')}, such as {missing[0]}")
        for name, shape in wanted.items():
            if tuple(found := tensors[name].shape) != shape:
                raise ValueError(
                    f"{name} of {self.files.name} has the shape {list(found)}, but the config gives {list(shape)}"
                )
            if name in self._base and self._base[name].dtype not in DTYPES.values():
                raise ValueError(f"{name} of {checkpoint} is quantised; use bf16, fp16 or fp32 weights")
        unused = sorted(tensors.keys() - wanted.keys() - {HEAD})
        used_blocks = {_block(name) for name in (*wanted, HEAD)}
        if inside := [name for name in unused if _block(name) in used_blocks]:
            raise ValueError(
                f"{checkpoint} has {plural(len(inside), 'weight')} that its config has no place for, "
                f"such as {inside[0]}; correct the config, or remove them"
            )
        if unused:  # a value head, or layers that the config leaves out
            count = plural(len(unused), "weight")
            console.print(f"{checkpoint} has {count} that its config does not use, such as {unused[0]}", style="yellow")


def _block(name: str) -> str:
    """The layer that a weight belongs to, or else its module."""
    return ".".join(name.split(".")[: 2 if name.startswith("layers.") else 1])


def _joined(shapes: Shapes) -> tuple[int, ...]:
    return (sum(shape[0] for shape in shapes.values()), *next(iter(shapes.values()))[1:])


@contextmanager
def _bar(total: int) -> Iterator[Callable[[int], None]]:
    """Yields the function to call with each count of bytes. A worker's console is never a terminal."""
    if not console.is_terminal:
        yield lambda _: None
        return
    columns = "Loading weights", BarColumn(), DownloadColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task("", total=total)
        yield lambda size: bar.advance(task, size)
