"""A hub id, a folder or a loaded model, made ready for the engine."""

import os
import platform
from collections.abc import Callable
from contextlib import nullcontext
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any

import torch
from transformers import AutoModelForCausalLM

from latentfuse import compat
from latentfuse.console import plural
from latentfuse.model.blocks import row_major
from latentfuse.model.decoder import Decoder
from latentfuse.model.guard import Guard
from latentfuse.model.live_lora import LiveAdapters, View, has_adapters
from latentfuse.model.pretrained import Pretrained
from latentfuse.model.sharing import require_plain_modules, take_weights, text_parameters
from latentfuse.model.spec import Spec, read_spec, require_unquantised
from latentfuse.repository import Repository
from latentfuse.text.chat import Chat
from latentfuse.text.tokenizer import has_tokenizer, load_tokenizer
from latentfuse_kernels import Ops, ops_for

DTYPES = {
    **dict.fromkeys(("bfloat16", "bf16"), torch.bfloat16),
    **dict.fromkeys(("float16", "fp16"), torch.float16),
    **dict.fromkeys(("float32", "fp32"), torch.float32),
}


def _unguarded() -> None:
    """No script holds the model, so nothing can alter it."""


@dataclass(frozen=True)
class Checkpoint:
    name: str
    decoder: Decoder
    ops: Ops
    chat: Chat
    stop_ids: frozenset[int]
    require_unaltered: Callable[[], None] = _unguarded  # refuses a live model that has since got a hook or a patch
    quantize: str | None = None

    @property
    def device(self) -> torch.device:
        return self.decoder.weights.embedding.device

    @property
    def dtype(self) -> torch.dtype:
        return self.decoder.weights.dtype

    @cached_property
    def embedding_rms(self) -> float:
        """The RMS of `embed` over the tokenizer's vocabulary: the unit for sizes that carry across models."""
        table = self.decoder.weights.embedding
        count = min(len(self.chat.tokenizer), len(table)) if self.chat.tokenizer is not None else len(table)
        blocks = (replace(table, scale=1.0).rows(slice(at, min(at + 4096, count))) for at in range(0, count, 4096))
        squares = sum(rows.square().sum(1).double().sum() for rows in blocks)
        return table.scale * float(squares / (count * table.inputs)) ** 0.5

    def embed(self, ids: torch.Tensor) -> torch.Tensor:
        return self.decoder.weights.embedding.rows(ids).to(self.dtype)

    def describe(self) -> dict[str, str]:
        return {
            "model": self.name,
            "dtype": str(self.dtype).removeprefix("torch."),
            **({"quantize": self.quantize} if self.quantize else {}),
            "device": str(self.device),
            "hardware": hardware(self.device),
            "backend": self.ops.name,
        }


def hardware(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{torch.cpu.get_capabilities().get('cpu_name') or platform.machine()}, {torch.get_num_threads()} threads"


def load_transformers(
    name: str, dtype: torch.dtype | str, auto: Any = AutoModelForCausalLM, revision: str | None = None
) -> Any:
    """With no code but transformers' own: a config can name an attention, or a quantiser, that comes from the hub."""
    config = compat.read_config(name, revision)
    require_unquantised(config)
    inert = {"trust_remote_code": False, "weights_only": True, "use_kernels": False, "attn_implementation": None}
    model, report = auto.from_pretrained(
        name, revision=revision, config=config, output_loading_info=True, **inert, **{compat.DTYPE: dtype}
    )
    if missing := sorted(report["missing_keys"]):  # transformers would fill them with random numbers
        raise ValueError(f"checkpoint {name} lacks {plural(len(missing), 'weight')}, such as {missing[0]}")
    return model


def load_checkpoint(
    source: Any,
    tokenizer: Any,
    dtype: torch.dtype | str,
    device: torch.device | str,
    batch_invariant: bool,
    quantize: str | None = None,
    require_fit: Callable[[Spec, Any], None] = lambda spec, tokenizer: None,
) -> Checkpoint:
    """`require_fit` may refuse the model, before any weights are read from files."""
    require_format(quantize)
    if isinstance(source, Checkpoint):
        require_fit(source.decoder.spec, source.chat.tokenizer)
        return source
    live = not isinstance(source, str | os.PathLike | Pretrained)
    if live and not (isinstance(source, torch.nn.Module) and hasattr(source, "config")):
        raise TypeError(f"model must be a hub id, a folder or a transformers model, not {type(source).__name__}")
    place = choose_device(source.device if live and device == "auto" else device)
    ops = ops_for(place, batch_invariant)  # refuses a device before any weights are read
    chosen = None if dtype == "auto" else _dtype(dtype)
    if isinstance(tokenizer, str | os.PathLike):
        tokenizer = load_tokenizer(Repository(tokenizer))
    if live:
        checkpoint = _from_live_model(source, tokenizer, ops, chosen, place, quantize)
        require_fit(checkpoint.decoder.spec, checkpoint.chat.tokenizer)
        return checkpoint

    model = source if isinstance(source, Pretrained) else Pretrained(source)
    spec = read_spec(model.config, place)  # refuses before any weights are read
    # The tokenizer comes first, so that the memory that its parsing needs is free again for the weights.
    chat = Chat(model.tokenizer if tokenizer is None and has_tokenizer(model.files) else tokenizer, spec.context_length)
    require_fit(spec, chat.tokenizer)
    stop_ids = _stop_ids(model.config, model.generation_eos, chat)
    decoder = Decoder(spec, model.load(spec, ops, chosen or _dtype(model.dtype), place, quantize))
    return Checkpoint(model.files.name, decoder, ops, chat, stop_ids, quantize=quantize)


def _from_live_model(
    model: Any, tokenizer: Any, ops: Ops, dtype: torch.dtype | None, place: torch.device, quantize: str | None
) -> Checkpoint:
    spec, name = read_spec(model.config, place), model.name_or_path
    adapters = LiveAdapters(model) if has_adapters(model) else None
    with adapters.view() if adapters else nullcontext(View(model)) as view:
        dtype = dtype or _dtype(view.model.dtype)
        require_plain_modules(view.model)
        guard = Guard(view.model)
        # A caller's model is never cast or moved: another dtype, device or format gets a copy.
        share = not quantize and all((it.dtype, it.device) == (dtype, place) for it in text_parameters(view.model))
        store = partial(ops.store, quantize=quantize) if quantize else row_major
        decoder = Decoder(spec, take_weights(view.model, spec, ops, dtype, place, share, view.updates, store))
        if adapters:
            adapters.watch(view, guard)
        elif share:
            guard.note_shared_weights(model)

    if tokenizer is None and (files := _files_of(name)) and has_tokenizer(files):
        tokenizer = load_tokenizer(files)
    chat = Chat(tokenizer, spec.context_length)
    stop_ids = _stop_ids(model.config, getattr(model.generation_config, "eos_token_id", None), chat)
    return Checkpoint(name or type(model).__name__, decoder, ops, chat, stop_ids, adapters or guard, quantize)


def _files_of(name: str) -> Repository | None:
    """A live model may have no name, or that of a folder that is gone."""
    try:
        return Repository(name)
    except ValueError:
        return None


def _stop_ids(config: Any, generation_eos: Any, chat: Chat) -> frozenset[int]:
    holders = config, config.get_text_config(), chat.tokenizer
    found = generation_eos, *(getattr(holder, "eos_token_id", None) for holder in holders)
    return frozenset(token for ids in found for token in ([ids] if isinstance(ids, int) else ids or ()))


def choose_device(device: torch.device | str) -> torch.device:
    if device == "auto":
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        place = torch.device(device)
    except RuntimeError:
        raise ValueError(f"device {device!r} is unknown; use auto, cpu, cuda or cuda:N") from None
    if place.type == "cuda" and (place.index or 0) >= torch.cuda.device_count():
        raise ValueError(f"device {place} was asked for, but torch sees {torch.cuda.device_count()} CUDA devices")
    return torch.empty(0, device=place).device  # with its index filled in


def require_format(quantize: Any) -> None:
    if quantize not in (None, "int8"):
        raise ValueError(f'quantize is {quantize!r}, but must be "int8", or None for the checkpoint\'s precision')


def _dtype(dtype: torch.dtype | str) -> torch.dtype:
    name = str(dtype).removeprefix("torch.")
    if name not in DTYPES:
        raise ValueError(f"dtype {name!r} is not supported; use auto, bfloat16, float16 or float32")
    return DTYPES[name]
