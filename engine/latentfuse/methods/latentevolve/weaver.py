"""The weaver: a small pretrained LM between two linear maps, which learns the shift from base to refined latents."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, Self

import torch
import torch.nn.functional as F
from safetensors.torch import load_file, save_file
from torch import Tensor, nn
from transformers import AutoModel
from transformers.utils.logging import set_tqdm_hook

from latentfuse.durable import sync
from latentfuse.methods.head import spread_rows
from latentfuse.methods.latentevolve.store import FORMAT
from latentfuse.model.checkpoint import load_transformers

MAPS = "maps.safetensors"


@contextmanager
def _no_bars() -> Iterator[None]:
    """transformers' own would be drawn over the run's."""
    hook = set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    try:
        yield
    finally:
        set_tqdm_hook(hook)


class Weaver(nn.Module):
    """fp32, and always in eval mode: dropout would draw from torch's global generator."""

    def __init__(self, body: Any, maps: dict[str, Tensor]) -> None:
        super().__init__()
        self.body, self.maps = body, nn.ParameterDict(maps)
        body.set_attn_implementation("eager")  # the fused kernels' backward passes add in no fixed order
        self.eval()

    @classmethod
    @_no_bars()
    def pretrained(cls, name: str, hidden: int, generator: torch.Generator) -> Self:
        """With a zero output map, so that it starts as the identity."""
        body = load_transformers(name, torch.float32).base_model
        with torch.no_grad():  # through the module, which in some families scales its rows
            table = body.get_input_embeddings()
            embeddings = table(spread_rows(torch.arange(table.num_embeddings), 1024))
        width, size = embeddings.shape[1], embeddings.square().mean().sqrt()
        maps = {
            "input": torch.randn(width, hidden, generator=generator) * size / hidden**0.5,
            "output": torch.zeros(hidden, width),
            "bias": torch.zeros(hidden),
        }
        return cls(body, maps)

    @classmethod
    @_no_bars()
    def load(cls, folder: Path) -> Self:
        if not ((folder / MAPS).is_file() and any(folder.glob("model*.safetensors"))):
            raise ValueError(f"the weaver {folder} is missing or damaged; restore it, or start a new memory")
        return cls(load_transformers(str(folder), torch.float32, AutoModel), load_file(folder / MAPS))

    @_no_bars()
    def save(self, folder: Path) -> None:
        self.body.save_pretrained(folder)
        save_file({name: it.detach() for name, it in self.maps.items()}, folder / MAPS, {"format": str(FORMAT)})
        for path in [*folder.iterdir(), folder]:
            sync(path)

    def forward(self, base: Tensor) -> Tensor:
        """[n, L, hidden] to the same. It reads e and then the L latents, so padding affects only its own rows."""
        inputs = torch.cat([base[:, :1], base], dim=1)
        inputs = F.linear(F.rms_norm(inputs, inputs.shape[-1:]), self.maps["input"])
        states = self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, 1:]
        return base + F.linear(F.rms_norm(states, states.shape[-1:]), self.maps["output"], self.maps["bias"])
