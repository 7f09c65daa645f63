"""A night: train the weaver on the memory's episodes, and keep it if it is no worse on those held out."""

import gc
import math
import random
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any

import torch
from rich.progress import track
from safetensors import safe_open
from torch import Tensor
from transformers import AutoModelForCausalLM

from latentfuse import compat
from latentfuse.console import console, plural
from latentfuse.methods.latentevolve import LatentEvolve
from latentfuse.methods.latentevolve.memory import Memory, stack
from latentfuse.methods.latentevolve.store import Episode
from latentfuse.methods.latentevolve.weaver import Weaver, loading, out_of_memory
from latentfuse.methods.shared.lm_head import reproducible
from latentfuse.question import random_key
from latentfuse.repository import require_folder_or_hub_id
from latentfuse.runtime.kv.budget import free_bytes

HOLD_OUT_EVERY = 5  # by episode number, so that no night ever trains on what a later one holds out
HELD_OUT = 128  # the newest of them
BATCH = 8
MICRO_BATCHES = (BATCH, 4, 2, 1)  # episodes in one pass: each size is tried if the one before runs out of memory
OUTPUT_STEP = 0.5  # roughly, the share of a typical shift by which one step can move the output


def require_weaver(name: str, device: torch.device, pool: int) -> None:
    """Raise unless `name` is a causal LM that can run beside the KV pool, and train in the pool's bytes too."""
    way_out = "give another causal LM, or night=false"
    with loading(f"weaver={name}", way_out):
        require_folder_or_hub_id(name)
        config = compat.read_config(name)
        with torch.device("meta"):  # a config may name classes of its own, or an attention kernel on the hub
            model = AutoModelForCausalLM.from_config(config, trust_remote_code=False, attn_implementation="eager")
        size = 4 * compat.body(model).num_parameters()
    for path in sorted(Path(name).glob("model*.safetensors")):
        with loading(f"the weaver's {path}", f"restore it, {way_out}"), safe_open(path, "numpy"):
            pass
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
    record: dict[str, Any] = {"trained_on": len(chosen), "held_out": len(held_out)}
    if not (chosen and held_out):
        console.print(f"No night: the memory has {plural(len(memory.episodes), 'episode')}, too few to hold some out.")
        return record | {"kept": False}
    train, test = [memory.episode(n) for n in chosen], [memory.episode(n) for n in held_out]

    orders = [draws.sample(train, len(train)) for _ in range(settings.night_epochs)]
    batches = [batch for order in orders for batch in _split(order, BATCH)]

    def attempt(size: int) -> tuple[float, float]:
        with reproducible(device):
            hidden, generator = train[0].base.shape[1], torch.Generator().manual_seed(key)
            weaver = (Weaver.load(old) if old else Weaver.pretrained(settings.weaver, hidden, generator)).to(device)
            before = _mean_error(weaver, test, size, device)
            error = _mean_error(weaver, train[:HELD_OUT], size, device)
            _train(weaver, batches, size, error, settings.night_lr, device)
            after = _mean_error(weaver, test, size, device)
        checks = weaver.compute(2 * len(test) + len(train[:HELD_OUT]), settings.latents)
        record["compute"] = vars(checks + weaver.compute(sum(map(len, batches)), settings.latents, training=True))
        if after <= before:  # not if training diverged to NaN
            weaver.save(new)
        return before, after

    console.print(f"Night: training the weaver on {plural(len(train), 'episode')}.")
    before, after = _within_memory(attempt, device)
    kept = after <= before
    outcome = "the new weaver is kept" if kept else "the new weaver is dropped"
    console.print(f"Night: held-out loss {before:.4g} -> {after:.4g}; {outcome}.")
    return record | {"loss_before": before, "loss_after": after if math.isfinite(after) else None, "kept": kept}


def _within_memory(attempt: Callable[[int], tuple[float, float]], device: torch.device) -> tuple[float, float]:
    """Each attempt starts afresh, since running out of memory can leave an optimiser's step half taken."""
    for size in MICRO_BATCHES:
        if size < BATCH:
            console.print(f"Night: out of memory; starting again with micro-batches of {size}.")
        try:
            return attempt(size)
        except (MemoryError, RuntimeError) as error:
            if not out_of_memory(error):
                raise
        finally:
            gc.collect()  # the KV pool or the next attempt needs the memory back, and an optimiser refers to itself
    raise MemoryError(
        f"the night ran out of memory on {device}, even with one episode at a time. Nothing is lost: free some memory "
        "and run it again, or start a new run with a smaller weaver or night_lr=0"
    )


def _split(episodes: Sequence[Episode], size: int) -> Iterator[Sequence[Episode]]:
    return (episodes[first : first + size] for first in range(0, len(episodes), size))


@torch.enable_grad()
def _train(
    weaver: Weaver, batches: list[Sequence[Episode]], size: int, error: float, lr: float, device: torch.device
) -> None:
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
        for part in _split(batch, size):  # the parts' gradients add up to the batch's
            (squared_error(weaver, part, device) / (len(batch) * error)).backward()
        adam.step()
        adam.zero_grad()
        schedule.step()


@torch.no_grad()
def _mean_error(weaver: Weaver, episodes: Sequence[Episode], size: int, device: torch.device) -> float:
    return sum(float(squared_error(weaver, part, device)) for part in _split(episodes, size)) / len(episodes)
