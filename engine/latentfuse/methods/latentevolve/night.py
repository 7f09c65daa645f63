"""A night: train the weaver on the memory's episodes, and keep it if it is no worse on those held out."""

import math
import random
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

from latentfuse.console import console
from latentfuse.methods.head import reproducible
from latentfuse.methods.latentevolve import LatentEvolve
from latentfuse.methods.latentevolve.memory import Memory, stack
from latentfuse.methods.latentevolve.store import Episode
from latentfuse.methods.latentevolve.weaver import Weaver
from latentfuse.model.chat import require_folder_or_hub_id
from latentfuse.question import random_key
from latentfuse.runtime.memory import free_bytes

HOLD_OUT_EVERY = 5  # by episode number, so that no night ever trains on what a later one holds out
HELD_OUT = 128  # the newest of them
BATCH = 8
OUTPUT_STEP = 0.5  # roughly, the share of a typical shift by which one step can move the output


def require_weaver(name: str, device: torch.device, pool: int) -> None:
    """Raise unless `name` is a causal LM that can run beside the KV pool, and train in the pool's bytes too."""
    try:
        require_folder_or_hub_id(name)
        config = AutoConfig.from_pretrained(name, trust_remote_code=False)
        with torch.device("meta"):  # a config may name classes of its own, or an attention kernel on the hub
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")
        size = 4 * model.base_model.num_parameters()
    except (OSError, ValueError) as error:
        cause = str(error).splitlines()[0]
        raise ValueError(f"weaver={name} does not load ({cause}); give another causal LM, or night=false") from None
    free = free_bytes(device)
    lent, way_out = (pool, "lower gpu_memory_utilization, or give") if device.type == "cuda" else (0, "give")
    if size > free or 4 * size > free + lent:  # weights, gradients and Adam's two moments
        raise ValueError(
            f"weaver={name} needs {size / 2**30:.1f} GiB by day and four times that by night, and {device} has "
            f"{free / 2**30:.1f} and {(free + lent) / 2**30:.1f} GiB free; {way_out} a smaller weaver"
        )


def squared_error(weaver: Weaver, episodes: Sequence[Episode], device: torch.device) -> Tensor:
    """Summed over the episodes and the positions that they have (the paper's Eq. 7)."""
    base, refined, mask = stack(episodes, device)
    return ((weaver(base) - refined) * mask).square().sum()


@torch.inference_mode(False)
def consolidate(
    settings: LatentEvolve, memory: Memory, old: Path | None, new: Path, device: torch.device
) -> dict[str, Any]:
    """Train the weaver in `old`, or a fresh one, and save it in `new` if the returned record says "kept"."""
    held_out = [n for n in memory.episodes if n % HOLD_OUT_EVERY == HOLD_OUT_EVERY - 1][-HELD_OUT:]
    others = [n for n in memory.episodes if n % HOLD_OUT_EVERY != HOLD_OUT_EVERY - 1]
    draws = random.Random(key := random_key("night", new.name))
    chosen = draws.sample(others, min(len(others), settings.night_episodes))
    record = {"trained_on": len(chosen), "held_out": len(held_out)}
    if not (chosen and held_out):
        console.print(f"No night: the memory has {len(memory.episodes)} episodes, too few to hold some out.")
        return record | {"kept": False}
    train, test = [memory.episode(n) for n in chosen], [memory.episode(n) for n in held_out]

    console.print(f"Night: training the weaver on {len(train)} episodes.")
    with reproducible(device):
        hidden, generator = train[0].base.shape[1], torch.Generator().manual_seed(key)
        weaver = (Weaver.load(old) if old else Weaver.pretrained(settings.weaver, hidden, generator)).to(device)
        before = _mean_error(weaver, test, device)
        batches = [
            order[first : first + BATCH]
            for order in (draws.sample(train, len(train)) for _ in range(settings.night_epochs))
            for first in range(0, len(order), BATCH)
        ]
        _train(weaver, batches, _mean_error(weaver, train[:HELD_OUT], device), settings.night_lr, device)
        after = _mean_error(weaver, test, device)
    if kept := after <= before:  # not if training diverged to NaN
        weaver.save(new)
    outcome = "the new weaver is kept" if kept else "the new weaver is dropped"
    console.print(f"Night: held-out loss {before:.4g} -> {after:.4g}; {outcome}.")
    return record | {"loss_before": before, "loss_after": after if math.isfinite(after) else None, "kept": kept}


@torch.enable_grad()
def _train(weaver: Weaver, batches: list[list[Episode]], error: float, lr: float, device: torch.device) -> None:
    """`error` is an episode's at the start. It sets the scale, as shifts differ a thousandfold between backbones."""
    if not error > 0:
        return
    maps, width = weaver.maps, weaver.maps["output"].shape[1]
    shift = math.sqrt(error / batches[0][0].base.size)
    weaver.body.requires_grad_(lr > 0)
    groups = [
        {"params": list(weaver.body.parameters()), "lr": lr},
        {"params": [maps["input"]], "lr": 0.01 * float(maps["input"].detach().std())},
        {"params": [maps["output"], maps["bias"]], "lr": OUTPUT_STEP * shift / width},
    ]
    adam = torch.optim.Adam(groups, fused=True)
    schedule = torch.optim.lr_scheduler.LinearLR(adam, 1.0, 0.0, len(batches))
    for batch in track(batches, "night", console=console, transient=True, disable=not console.is_terminal):
        (squared_error(weaver, batch, device) / (len(batch) * error)).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()


@torch.no_grad()
def _mean_error(weaver: Weaver, episodes: Sequence[Episode], device: torch.device) -> float:
    batches = (episodes[first : first + BATCH] for first in range(0, len(episodes), BATCH))
    return sum(float(squared_error(weaver, batch, device)) for batch in batches) / len(episodes)
