"""The weaver: a small pretrained LM between two linear maps, which learns the shift from base to refined latents."""

import json
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn
from transformers import AutoModel
from typing_extensions import Self

from latentfuse import compat
from latentfuse.durable import file_digest, naming, replace_file, sync
from latentfuse.methods.latentevolve.store import FORMAT, MAPS, reading, require_weaver_files
from latentfuse.model.checkpoint import load_transformers
from latentfuse.question import Compute

DIGESTS = "digests.json"  # of the weights, since damage can leave a file as long as it was. An older weaver has none.


def out_of_memory(error: BaseException) -> bool:
    """On a CPU, torch raises a plain RuntimeError."""
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or "can't allocate memory" in str(error)


@contextmanager
def loading(name: str, way_out: str) -> Iterator[None]:
    """Turns the many errors that transformers has for a damaged checkpoint into one line."""
    try:
        yield
    except Exception as error:
        if out_of_memory(error):
            raise
        cause = str(error).strip().partition("\n")[0] or type(error).__name__
        raise ValueError(f"{name} does not load ({cause}); {way_out}") from None


class Weaver(nn.Module):
    """fp32, and always in eval mode: dropout would draw from torch's global generator."""

    def __init__(self, body: Any, maps: dict[str, Tensor]) -> None:
        super().__init__()
        self.body, self.maps = body, nn.ParameterDict(maps)
        body.config._attn_implementation = "eager"  # the fused kernels' backward passes add in no fixed order
        self.eval()

    @classmethod
    @compat.no_progress_bars()
    def pretrained(cls, name: str, hidden: int, generator: torch.Generator) -> Self:
        """With a zero output map, so that it starts as the identity."""
        with loading(f"weaver={name}", "restore its files, and the same command goes on"):
            body = compat.body(load_transformers(name, torch.float32))
        with torch.no_grad():  # through the module, which in some families scales its rows
            table = body.get_input_embeddings()
            embeddings = table(torch.arange(0, table.num_embeddings, max(table.num_embeddings // 1024, 1)))
        width, size = embeddings.shape[1], embeddings.square().mean().sqrt()
        maps = {
            "input": torch.randn(width, hidden, generator=generator) * size / hidden**0.5,
            "output": torch.zeros(hidden, width),
            "bias": torch.zeros(hidden),
        }
        return cls(body, maps)

    @classmethod
    @compat.no_progress_bars()
    def load(cls, folder: Path) -> Self:
        require_weaver_files(folder)
        with reading(folder / DIGESTS) as path:
            digests = dict(json.loads(path.read_bytes())) if path.exists() else {}
        for path in folder.glob("*.safetensors"):
            with reading(path):
                if path.name in digests and digests[path.name] != file_digest(path):
                    raise ValueError("its bytes are not those that were written")
        with loading(f"the weaver {folder}", "restore it, or start a new memory"):
            maps = load_file(folder / MAPS)
            body = load_transformers(str(folder), torch.float32, AutoModel)
            return cls(body, {name: maps[name] for name in ("bias", "input", "output")})

    @compat.no_progress_bars()
    def save(self, folder: Path) -> None:
        """`folder` must be new. If writing fails, it is removed, so that a full disk gets its space back."""
        maps = {name: it.detach() for name, it in self.maps.items()}
        folder.mkdir()
        try:
            with naming(folder / "config.json"):
                self.body.save_pretrained(folder)
            replace_file(folder / MAPS, [save(maps, {"format": str(FORMAT)})])
            digests = {path.name: file_digest(path) for path in sorted(folder.glob("*.safetensors"))}
            replace_file(folder / DIGESTS, [json.dumps(digests)])
            for path in [*folder.iterdir(), folder]:
                sync(path)
        except (OSError, SafetensorError) as error:
            shutil.rmtree(folder, ignore_errors=True)
            if isinstance(error, OSError):
                raise
            raise OSError(f"{folder / 'model.safetensors'} could not be written: {error}") from None

    def compute(self, episodes: int, latents: int, training: bool = False) -> Compute:
        """That of a pass: two FLOPs for each weight and position, and twice that again for training's way back."""
        weights = self.body.num_parameters(exclude_embeddings=True) + sum(map(Tensor.numel, self.maps.values()))
        positions = episodes * (latents + 1)
        return Compute(positions, positions * training, (6 if training else 2) * weights * positions)

    def forward(self, base: Tensor) -> Tensor:
        """[n, L, hidden] to the same. It reads e and then the L latents, so padding affects only its own rows."""
        inputs = torch.cat([base[:, :1], base], dim=1)
        inputs = F.linear(F.rms_norm(inputs, inputs.shape[-1:]), self.maps["input"])
        states = self.body(inputs_embeds=inputs, use_cache=False).last_hidden_state[:, 1:]
        return base + F.linear(F.rms_norm(states, states.shape[-1:]), self.maps["output"], self.maps["bias"])
