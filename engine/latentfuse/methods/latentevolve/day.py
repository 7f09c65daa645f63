"""What every day does: start a question's latents from the weaver and the memory, and make an episode of them."""

import statistics
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse import Model, Question, Solution
from latentfuse.methods.latentevolve import LatentEvolve
from latentfuse.methods.latentevolve.memory import Memory, stack
from latentfuse.methods.latentevolve.store import Episode
from latentfuse.methods.latentevolve.weaver import Weaver
from latentfuse.methods.shared.lm_head import LatentHead, reproducible
from latentfuse.runtime.account import Account
from latentfuse.runtime.execute.step import to_device

KEPT_MOMENTA = 256  # on the device, since each costs a pass of the weaver


@dataclass(frozen=True)
class Lesson(Solution):
    episode: Episode | None = None


def advantages(quality: list[float], kind: str) -> list[float]:
    if kind == "raw":
        return quality
    mean, count = statistics.mean(quality), len(quality)  # exact, so that equal scores mean no step
    scale = (count - 1) / count if kind == "leave-one-out" else statistics.pstdev(quality) or 1.0
    return [(q - mean) / scale for q in quality]


def _momentum(memory: Memory, weaver: Weaver | None, device: torch.device, number: int) -> tuple[Tensor, str]:
    """The part of an episode's journey that the current weaver has not absorbed, and its question's id."""
    base, refined, mask = stack([episode := memory.episode(number)], device)
    return ((refined - (weaver(base) if weaver else base)) * mask)[0], episode.note["id"]


@dataclass(frozen=True)
class Day(ABC):
    """The method that answers one wave."""

    settings: LatentEvolve
    head: LatentHead  # the wave's, which knows its gain; each question counts its products on one of its own
    memory: Memory
    weaver: Weaver | None
    cycle: int  # counted from 1 over the memory's life

    @abstractmethod
    async def solve(self, question: Question, model: Model) -> Solution: ...

    @property
    def lr(self) -> float:
        return self.settings.lr / self.head.gain if self.settings.lr_unit == "logits" else self.settings.lr

    def has_stalled(self, means: list[float]) -> bool:
        """Whether `patience` rounds have passed since the one with the best mean Q."""
        return 0 < self.settings.patience < len(means) - means.index(max(means))

    @torch.no_grad()
    def start(self, base: Tensor, account: Account) -> tuple[Tensor, list[dict[str, Any]]]:
        """The weaver's latents plus the neighbours' momenta (Eq. 5 and 8), and those neighbours for the trace."""
        settings, latents = self.settings, self._padded(base)
        cosines = self.memory.nearest(base[0], settings.neighbours) if settings.day else {}
        # The weaver reads one episode at a time, so its rounding owes nothing to the rest of the wave.
        with reproducible(base.device):
            if self.weaver:
                latents = self.weaver(latents[None])[0]
                account.compute += self.weaver.compute(1 + len(cosines), settings.latents)
            found = [self._momenta(base.device, number) for number in cosines]
            if found:
                shares = to_device(np.array([*cosines.values()], np.float32), base.device).softmax(0)
                latents = latents + (shares[:, None, None] * torch.stack([it for it, _ in found])).sum(0)
        listed = zip(cosines.items(), found, strict=True)
        return latents[: len(base)], [{"episode": n, "id": name, "cosine": c} for (n, c), (_, name) in listed]

    def lesson(self, question: Question, solution: Solution, quality: float, needed: float) -> Solution:
        """The solution, with its latents as an episode if their `quality` is what the memory needs."""
        archived = quality >= needed and not self.settings.frozen
        trace, vectors = solution.trace | {"archived": archived, "cycle": self.cycle}, solution.latents
        if not archived:
            return Solution(solution.output, trace, latents=vectors)
        base, refined = vectors["final_base"], vectors["final"]
        note = {"id": question.id, "question": question.statement, "length": len(base), "quality": quality}
        note |= {name: trace[name] for name in ("opening_before", "opening_after")}
        before, after = (self._padded(rows).cpu().numpy() for rows in (base, refined))
        return Lesson(solution.output, trace, latents=vectors, episode=Episode(before, after, note))

    @cached_property
    def _momenta(self) -> Callable[[torch.device, int], tuple[Tensor, str]]:
        # It does not refer to the day, or the cycle would keep an old weaver on the device through a night.
        return lru_cache(KEPT_MOMENTA)(partial(_momentum, self.memory, self.weaver))

    def _padded(self, latents: Tensor) -> Tensor:
        return F.pad(latents, (0, 0, 0, self.settings.latents - len(latents)))
