"""LatentSeek: while an answer fails the model's own checks, move its first hidden states away from their tokens."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from latentfuse.methods.settings import setting
from latentfuse.methods.shared.judge import CALCULATION, COMPLETENESS, COMPREHENSION, FINAL_ANSWER, Judge, Judged
from latentfuse.methods.shared.rollouts import Rollouts
from latentfuse.question import Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model

CHECKS = {CALCULATION: 2.0, COMPLETENESS: 2.0, FINAL_ANSWER: 1.0, COMPREHENSION: 1.0}


@dataclass(frozen=True)
class LatentSeek(Judged):
    """The reward is Q - 1: minus the weighted share of failed checks."""

    steps: int = setting(10, "optimisation steps at most", least=0, most=10_000)
    lr: float = setting(0.05, "Adam's step size", least=0)
    fraction: float = setting(0.2, "the share of the first answer whose states are optimised", above=0, most=1)
    max_latents: int = setting(300, "the cap on their count", least=1, most=4096)
    threshold: float = setting(-0.2, "stop once the reward exceeds this; 0 never stops", least=-1)

    async def solve(self, question: Question, model: Model) -> Solution:
        import torch

        from latentfuse.methods.shared.lm_head import LatentHead, reproducible

        head = LatentHead(model.checkpoint, model.account)
        rollouts = Rollouts(question, model, Judge(self, CHECKS, question, model, pass_mark=0.5))
        first = await rollouts.greedy(question.max_new_tokens, self.max_latents)
        count = min(int(self.fraction * len(first.token_ids)), self.max_latents)
        before = opening = tuple(first.token_ids[:count])
        rollouts.remember(before, first)
        rewards = [(await rollouts.quality([before]))[0] - 1]

        latents = first.hidden_states[:count].clone()
        adam = torch.optim.Adam([latents], self.lr, maximize=True, foreach=False)
        while count and len(rewards) <= self.steps and rewards[-1] <= self.threshold:
            # Logits are computed twice a step and not kept: 300 rows of them would take 180 MB a question.
            logits = head.logits(latents)
            latents.grad = head.gradient(head.likeliest(logits), rewards[-1:], logits)
            del logits
            with reproducible(model.device):
                adam.step()
            [opening] = rollouts.openings(head.likeliest(head.logits(latents)))
            rewards.append((await rollouts.quality([opening]))[0] - 1)
        answer = await rollouts.answer(opening)
        trace = {"rewards": rewards, "latents": count, **rollouts.trace(before, opening)}
        return Solution(answer, trace, latents={"final_start": first.hidden_states[:count], "final": latents})
