"""LoRA: the merge, which adapters it is exact for, and an adapter's files laid over its base's tensors."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NoReturn

import torch
from torch import Tensor

from latentfuse.model.blocks import EMBEDDING
from latentfuse.model.names import affects_text, decoder_name, tie
from latentfuse.model.stored import DTYPES, Stored

# Any other option must be off, so that one from a later peft is refused too.
_KNOWN_OPTIONS = {
    *("peft_type", "r", "lora_alpha", "rank_pattern", "alpha_pattern", "use_rslora", "use_dora", "init_lora_weights"),
    *("base_model_name_or_path", "revision", "modules_to_save", "ensure_weight_tying"),
    # These choose which tensors an adapter has, and every tensor that it has is used.
    *("target_modules", "exclude_modules", "layers_to_transform", "layers_pattern", "bias"),
    *("modules_to_tie", "target_modules_to_tie"),
    # These change nothing in a trained adapter, or only together with an option that is refused.
    *("task_type", "auto_mapping", "peft_version", "inference_mode", "lora_dropout", "fan_in_fan_out"),
    *("runtime_config", "megatron_core", "qalora_group_size", "loftq_config", "eva_config", "corda_config"),
}
_INITS_THAT_KEEP_THE_BASE = ("true", "false", "gaussian", "eva", "orthogonal", "nora")
_FACTOR = re.compile(r"(.+)\.lora_(A|B|embedding_A|embedding_B|magnitude_vector)(\.weight)?")
_ORIGINAL = re.compile(r"\.(base_layer|original_module)(?=\.)")


@dataclass(frozen=True)
class Update:
    """One adapter's change to one matrix: `scale * b @ a`, which an embedding's adapter has transposed."""

    a: Stored
    b: Stored
    scale: float
    transposed: bool
    magnitude: Stored | None  # DoRA's length for each row

    def rows(self, rows: slice, device: torch.device) -> Tensor:
        left, right = (self.a[:][:, rows].T, self.b[:].T) if self.transposed else (self.b[rows], self.a[:])
        return (left.to(device, torch.float32) @ right.to(device, torch.float32)).mul_(self.scale)


@dataclass(frozen=True, eq=False)
class Merged:
    """A matrix with its updates, in fp32. It is rounded once, on the way to its place."""

    base: Stored
    updates: Sequence[Update]
    dtype = torch.float32

    @property
    def shape(self) -> Sequence[int]:
        return self.base.shape

    def __getitem__(self, rows: slice) -> Tensor:
        merged = base = self.base[rows]
        with torch.autocast(base.device.type, enabled=False):
            for update in self.updates:
                change = update.rows(rows, base.device)
                if update.magnitude is None:
                    merged = change.add_(merged)
                else:  # as in peft's forward, the length is measured without the other adapters
                    factors = update.magnitude[rows].to(change) / (base + change).norm(dim=1)
                    merged = change.add_(merged).mul_(factors[:, None])
        return merged


def refuse(what: str, way_out: str = "merge it with peft's merge_and_unload(), if peft can") -> NoReturn:
    raise ValueError(f"an adapter with {what} cannot be merged at load; {way_out}")


def require_known_options(config: dict[str, Any]) -> None:
    if (kind := config.get("peft_type")) != "LORA":
        refuse(f"peft_type={getattr(kind, 'value', kind)}", "only LoRA is supported")
    for option, value in config.items():
        if option not in _KNOWN_OPTIONS and value:
            refuse(f"{option}={value}")


def require_mergeable(config: dict[str, Any]) -> None:
    """For an adapter's files, which lack any change that its initialisation made to the base."""
    require_known_options(config)
    if str(init := config.get("init_lora_weights", True)).lower() not in _INITS_THAT_KEEP_THE_BASE:
        refuse(f"init_lora_weights={init}, which may have changed the base's weights,", "pass the loaded PeftModel")


def with_adapter(
    base: dict[str, Stored], adapter: dict[str, Stored], config: dict[str, Any], tied: bool
) -> dict[str, Stored]:
    """The base's tensors, by the decoder's names, as the adapter's file changes them."""
    factors: dict[str, dict[str, Stored]] = {}
    originals: dict[str, Stored] = {}  # such as biases and a resized vocabulary
    copies: dict[str, Stored] = {}  # `modules_to_save`, which are tied to nothing
    saved = tuple(config.get("modules_to_save") or ())
    for key in filter(affects_text, adapter):
        name = decoder_name(_ORIGINAL.sub("", key))
        if adapter[key].dtype not in DTYPES.values():
            refuse(f"the quantised weight {key}", "save it in bf16, fp16 or fp32")
        elif found := _FACTOR.fullmatch(key):
            factors.setdefault(found[1].removeprefix("base_model.model."), {})[found[2]] = adapter[key]
        elif ".modules_to_save." in name:  # a copy for each adapter of the model; this one's is there by its plain name
            continue
        elif name not in base:
            refuse(f"the weight {key}", "the base model has no place for it")
        else:
            (copies if key.rpartition(".")[0].endswith(saved) and not _ORIGINAL.search(key) else originals)[name] = (
                adapter[key]
            )
    if tied:
        tie(originals)
        if config.get("ensure_weight_tying"):
            tie(copies)
    if lost := [name for name in base if name.rpartition(".")[0].endswith(saved) and name not in copies]:
        raise ValueError(f"the adapter lacks {lost[0]}, which its modules_to_save lists; save it again")
    tensors = base | originals | copies
    for module, parts in factors.items():
        if (name := f"{decoder_name(module)}.weight") not in tensors:
            refuse(f"the target {module}", "the base model has no such matrix")
        tensors[name] = Merged(tensors[name], [_update(module, parts, tensors[name].shape, config)])
    return tensors


def _update(module: str, parts: dict[str, Stored], shape: Sequence[int], config: dict[str, Any]) -> Update:
    def setting(name: str, patterns: str) -> Any:
        matches = (it for key, it in (config.get(patterns) or {}).items() if re.match(rf"(.*\.)?({key})$", module))
        return next(matches, config.get(name, 8))  # peft's default for both

    rank, alpha = setting("r", "rank_pattern"), setting("lora_alpha", "alpha_pattern")
    transposed = decoder_name(f"{module}.weight") == EMBEDDING
    if transposed and config.get("use_dora"):
        refuse(f"DoRA on {module}")
    a, b = ("embedding_A", "embedding_B") if transposed else ("A", "B")
    outputs, inputs = (shape[-1], shape[0]) if transposed else (shape[0], shape[-1])
    wanted = {a: [rank, inputs], b: [outputs, rank]}
    if config.get("use_dora"):
        wanted["magnitude_vector"] = [outputs]
    for part in wanted | parts:
        if (found := list(parts[part].shape) if part in parts else None) != wanted.get(part):
            raise ValueError(
                f"the adapter's {module}.lora_{part} {f'has the shape {found}' if found else 'is missing'}, but its "
                f"config and its base model call for {wanted.get(part, 'none')}; check that they belong together"
            )
    scale = alpha / (rank**0.5 if config.get("use_rslora") else rank)
    return Update(parts[a], parts[b], scale, transposed, parts.get("magnitude_vector"))
