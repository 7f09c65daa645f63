"""From the names in checkpoints and adapters to the decoder's own."""

import re
from collections.abc import Container
from typing import Any

from latentfuse.model.blocks import EMBEDDING, HEAD

Shapes = dict[str, tuple[int, ...]]

# A causal LM puts "model." first, Gemma 3 "language_model.model." or "model.language_model.", and peft "base_model.".
_WRAPPERS = re.compile(r"((base_model|model|language_model)\.)*")
# Vision towers, and Qwen3.5's head for multi-token prediction.
BESIDE_TEXT = ("vision_tower", "multi_modal_projector", "visual", "mtp")


def decoder_name(key: str) -> str:
    return _WRAPPERS.sub("", key, count=1)


def affects_text(key: str) -> bool:
    """Old checkpoints also hold the rope's frequencies, which come from the config."""
    return not decoder_name(key).startswith(BESIDE_TEXT) and not key.endswith("rotary_emb.inv_freq")


def tie(tensors: dict[str, Any]) -> None:
    """Where there is only one of the embedding and the head, it stands for both."""
    for name, other in ((EMBEDDING, HEAD), (HEAD, EMBEDDING)):
        if name in tensors:
            tensors.setdefault(other, tensors[name])


def stored_parts(shapes: Shapes, stored: Container[str]) -> Shapes:
    """The tensors whose numbers, one after another, are those of `shapes`. Experts are often stored one by one."""
    parts: Shapes = {}
    for name, shape in shapes.items():
        module, _, matrix = name.rpartition(".")
        if name in stored or not module.endswith(".experts"):
            parts[name] = shape
            continue
        experts, rows, columns = shape
        pieces = ("gate_proj", "up_proj") if matrix == "gate_up_proj" else (matrix,)
        parts |= {f"{module}.{i}.{it}.weight": (rows // len(pieces), columns) for i in range(experts) for it in pieces}
    return parts
