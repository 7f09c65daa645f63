"""A question's latent vectors: in a safetensors file beside its record, and as tokens in the record itself."""

from __future__ import annotations

import os
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any

from latentfuse.evaluation.run.folder import RunFolder
from latentfuse.evaluation.settings import InputError

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Engine

SHOWN_VECTORS, SHOWN_TOKENS = 16, 3  # of each tensor, in a record


def stored_form(engine: Engine, latents: dict[str, Tensor]) -> dict[str, Any]:
    """An outcome's fields: the file's bytes, and what a report can show with no model."""
    from safetensors.torch import save

    from latentfuse.runtime.lens import is_final

    shown, hidden = {}, engine.checkpoint.decoder.spec.hidden
    for name, vectors in latents.items():
        shown[name] = {"shape": list(vectors.shape)}
        if vectors.shape[-1:] == (hidden,) and vectors.numel() and vectors.isfinite().all():
            rows = vectors.reshape(-1, hidden)[:SHOWN_VECTORS]
            nearest, lens = (
                engine.nearest_tokens(rows, SHOWN_TOKENS),
                engine.logit_lens(rows, SHOWN_TOKENS, not is_final(name)),
            )
            shown[name] |= {"nearest": _rounded(nearest), "lens": _rounded(lens)}
    return {"latents": shown, "safetensors": save(latents)}


def _rounded(tokens: list[list[tuple[str, float]]]) -> list[Any]:
    return [[[text, round(value, 3)] for text, value in row] for row in tokens]


def load_latents(
    folder: str | os.PathLike[str], ids: Iterable[str] | str | None = None
) -> dict[str, dict[str, Tensor]]:
    """Read the latents that a run stored with `--save-latents`, as `{question id: {name: tensor}}`.

    Args:
        folder: One method's folder, such as `runs/study/ltpo`.
        ids: The questions to read. The default is all of them.
    """
    from safetensors import SafetensorError
    from safetensors.torch import load

    stored = RunFolder(Path(folder).expanduser())
    if not stored.samples.exists():
        raise InputError(f"{folder} holds no {stored.samples.name}; give one method's folder, such as DIR/ltpo")
    paths = {record["id"]: stored.latents(record["index"]) for record in stored.records() if record.get("latents")}
    if not paths:
        raise InputError(f"{folder} holds no latents; run a method that has some with --save-latents")
    found = {}
    for name in paths if ids is None else [ids] if isinstance(ids, str) else ids:
        if name not in paths:
            raise InputError(f"{folder} holds no latents for the id {name!r}; its first is {next(iter(paths))!r}")
        try:
            found[name] = load(paths[name].read_bytes())
        except SafetensorError as error:
            raise InputError(f"{paths[name]} is damaged ({error}); restore it") from None
    return found
