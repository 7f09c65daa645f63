"""LTPO with the reward's exact gradient in place of an estimate."""

from __future__ import annotations

from collections.abc import AsyncGenerator
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.ltpo import LatentSearch, Move
from latentfuse.methods.settings import setting
from latentfuse.methods.thoughts import Thoughts

if TYPE_CHECKING:
    from torch import Tensor


@dataclass(frozen=True)
class LTPOGradient(LatentSearch):
    """LTPO with Adam on the exact gradient of the reward. A reward of your own must be differentiable."""

    lr: float = setting(0.16, "step size, in units of the embeddings' RMS", least=0)

    async def moves(self, thoughts: Thoughts) -> AsyncGenerator[Move, None]:
        if not self.steps:
            return
        import torch

        moving = thoughts.start.clone()
        adam = torch.optim.Adam(
            [moving], self.lr * thoughts.model.checkpoint.embedding_rms, maximize=True, foreach=False
        )
        at_start, gradient = await self._slope(thoughts, moving)
        for step in range(1, self.steps + 1):
            moving.grad = gradient
            adam.step()
            latents = moving.clone()
            if step < self.steps:
                reward, gradient = await self._slope(thoughts, latents)
            else:
                [reward] = await self.rewards(thoughts, latents[None])
            if step == 1:  # the start competes too
                yield Move(latents, reward.maximum(at_start), latents.where(reward > at_start, thoughts.start))
            else:
                yield Move(latents, reward, latents)

    async def _slope(self, thoughts: Thoughts, latents: Tensor) -> tuple[Tensor, Tensor]:
        rows = thoughts.rows(latents[None])
        rewards, gradients = await thoughts.model.gradient(thoughts.head, rows, self.reward, self.top_k)
        return rewards[0], gradients[0, : self.tokens]
