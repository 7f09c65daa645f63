"""LTPO: raise the model's confidence by moving a few latent tokens, then answer. One loop, several estimators."""

from __future__ import annotations

import math
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.console import plural
from latentfuse.methods.settings import setting
from latentfuse.methods.thoughts import Thoughts, ThoughtSettings
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from torch import Tensor

    from latentfuse import Model
    from latentfuse.runtime.schedule.score import Scores

MOST_ROWS = 65_536  # of a group's candidates, which are held at once: 1 GiB at a hidden size of 4,096


@dataclass(frozen=True)
class Move:
    """One step of an estimator. Its tensors stay on the device, so the loop never waits for them."""

    latents: Tensor  # after the update
    reward: Tensor  # the step's best
    keep: Tensor  # the latents to answer from, if no step's reward is higher


@dataclass(frozen=True)
class LatentSearch(ThoughtSettings):
    steps: int = setting(10, "optimisation steps at most", least=0, most=10_000)
    top_k: int = setting(10, "likeliest tokens that confidence is measured on", least=1)
    keep: str = setting("best", "which step's latents to answer from", choices=("best", "last"))
    threshold: float | None = setting(None, "stop once a step's reward reaches this", above=-math.inf)
    reward: Callable[[Scores], Tensor] | None = setting(None, "maps Scores to rewards, in place of confidence")

    def moves(self, thoughts: Thoughts) -> AsyncGenerator[Move, None]:
        raise NotImplementedError

    async def solve(self, question: Question, model: Model) -> Solution:
        thoughts = self.lay_out(question, model)
        kept, best, rewards = thoughts.start, thoughts.start.new_full((), -math.inf), []
        async with aclosing(self.moves(thoughts)) as moves:
            async for move in moves:
                rewards.append(move.reward)
                kept = move.latents if self.keep == "last" else move.keep.where(move.reward > best, kept)
                best = best.maximum(move.reward)
                if self.threshold is not None and move.reward >= self.threshold:
                    break
        # The steps' rewards are of perturbed latents, and their best rises by chance alone. These two have no noise.
        ends = (self.rewards(thoughts, latents[None]) for latents in (thoughts.start, kept))
        [start_reward], [kept_reward] = await model.gather(ends)
        output = await thoughts.answer(kept)
        if rewards and best.isnan():
            raise FloatingPointError("a reward was NaN; check the reward function, or use bfloat16 instead of float16")
        trace = {"rewards": rewards, "start_reward": start_reward, "kept_reward": kept_reward}
        return Solution(output, trace, latents={"start": thoughts.start})

    async def rewards(self, thoughts: Thoughts, candidates: Tensor) -> Tensor:
        """[G] for [G, K, hidden] candidates."""
        custom = self.reward is not None
        rows = thoughts.rows(candidates)
        scores = await thoughts.model.score(thoughts.head, rows, self.top_k, logits=custom, hidden_states=custom)
        if self.reward is None:
            return scores.confidence
        import torch

        rewards = torch.as_tensor(self.reward(scores), dtype=torch.float32, device=rows.device)
        if rewards.numel() != len(rows):
            wanted, shape = plural(len(rows), "value"), list(rewards.shape)
            raise ValueError(f"reward must give {wanted}, one a candidate, not shape {shape}")
        return rewards.reshape(-1)


@dataclass(frozen=True)
class LTPO(LatentSearch):
    """Latent Thought Policy Optimization: moves a few latent tokens to raise the model's confidence, then answers.

    Each step scores one random perturbation, with no baseline, as in the paper. `sigma` and `lr` are absolute sizes.
    """

    sigma: float = setting(4.0, "deviation of the first perturbation", above=0)
    decay: float = setting(0.9, "factor on sigma after each step", above=0, most=1)
    lr: float = setting(0.04, "step size", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.sigma * self.decay**self.steps < 1e-30:  # a step is lr * R / sigma long, and would overflow
            raise self._refusal("steps", f"fewer, since decay={self.decay} takes sigma to zero")

    async def moves(self, thoughts: Thoughts) -> AsyncGenerator[Move, None]:
        ops, key, latents = thoughts.model.ops, thoughts.question.key("latents"), thoughts.start
        for step in range(self.steps):
            sigma = self.sigma * self.decay**step
            reward = await self.rewards(thoughts, ops.perturb(latents, sigma, key, step, 1))
            latents = ops.update(latents, reward * (self.lr / sigma), key, step)  # lr * R * e / sigma^2
            yield Move(latents, reward[0], latents)


@dataclass(frozen=True)
class LTPOGroup(LatentSearch):
    """LTPO with a group of perturbations in each step, scored in one pass and weighted by their normalised rewards."""

    group: int = setting(8, "candidates in each step, G", least=2, most=4096)
    sigma: float = setting(1.6, "deviation of a perturbation, in units of the embeddings' RMS", above=0)
    lr: float = setting(1.6, "step size, in the same units as sigma", least=0)

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.group * self.tokens > MOST_ROWS:
            raise self._refusal("group", f"at most {MOST_ROWS // self.tokens:,} with tokens={self.tokens}")

    async def moves(self, thoughts: Thoughts) -> AsyncGenerator[Move, None]:
        import torch

        ops, key, latents = thoughts.model.ops, thoughts.question.key("latents"), thoughts.start
        unit = thoughts.model.checkpoint.embedding_rms
        for step in range(self.steps):
            candidates = ops.perturb(latents, self.sigma * unit, key, step, self.group)
            if step == 0:  # the start competes too
                candidates = torch.cat([latents[None], candidates])
            rewards = await self.rewards(thoughts, candidates)
            # Measured from one of them, equal rewards are exactly zero, and so mean no step.
            gaps = rewards[-self.group :] - rewards[-1]
            deviation, mean = torch.std_mean(gaps, correction=0)
            advantages = (gaps - mean) / deviation.clamp(min=1e-12)
            latents = ops.update(latents, advantages * (self.lr * unit / self.group), key, step)
            reward, best = rewards.max(0, keepdim=True)
            yield Move(latents, reward[0], candidates[best][0])
