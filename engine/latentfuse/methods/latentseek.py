"""LatentSeek: while an answer fails the model's own checks, move its first hidden states away from their tokens."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from latentfuse.methods.settings import setting
from latentfuse.methods.shared.judge import (
    CALCULATION,
    COMPLETENESS,
    COMPREHENSION,
    FINAL_ANSWER,
    FollowUpJudge,
    Judge,
    Judged,
)
from latentfuse.methods.shared.rollouts import Rollouts
from latentfuse.question import Output, Question, Solution

if TYPE_CHECKING:
    from latentfuse import Model

CHECKS = {CALCULATION: 2.0, COMPLETENESS: 2.0, FINAL_ANSWER: 1.0, COMPREHENSION: 1.0}
# A right answer to an easy question. The judge's verdicts on it show how much the model leans towards Yes.
EASY = Question("A bus carries 20 people. At a stop, 5 get off and 9 get on. How many are on the bus now?")
EASY_ANSWER = (
    "Step 1: After 5 people get off, 20 - 5 = 15 are left.\nStep 2: After 9 get on, there are 15 + 9 = 24.\n\n"
    "The final answer is \\boxed{24}."
)


@dataclass(frozen=True)
class LatentSeek(Judged):
    """Moves an answer's first hidden states away from their tokens, while the answer fails the model's own checks.

    The reward is Q - 1, which is minus the weighted share of failed checks.
    """

    steps: int = setting(10, "optimisation steps at most", least=0, most=10_000)
    lr: float = setting(0.05, "Adam's step size", least=0)
    fraction: float = setting(0.2, "the share of the first answer whose states are optimised", above=0, most=1)
    max_latents: int = setting(300, "the cap on their count", least=1, most=4096)
    threshold: float = setting(-0.2, "stop once the reward exceeds this; 0 never stops", least=-1)
    strictness: float | None = setting(
        0.55,
        "a check passes at this share of the margin that an easy right answer gets; none passes at P(yes) = 0.5",
        least=0,
        most=10,
        added=True,
        former=None,
    )

    async def solve(self, question: Question, model: Model) -> Solution:
        import torch

        from latentfuse.methods.shared.lm_head import LatentHead, reproducible

        head = LatentHead(model.checkpoint, model.account)
        rollouts = Rollouts(question, model, await self._judge(question, model))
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
        answer = replace(await rollouts.answer(opening), context=None)
        trace = {"rewards": rewards, "latents": count, **rollouts.trace(before, opening)}
        return Solution(answer, trace, latents={"final_start": first.hidden_states[:count], "final": latents})

    async def _judge(self, question: Question, model: Model) -> Judge:
        """Small models say Yes to nearly everything, so a margin of Yes over No is read against one that is earned."""
        if self.strictness is None or self.judge is not None or self.verdicts == "written":
            return Judge(self, CHECKS, question, model, [0.5] * len(self.criteria or CHECKS))
        ids = model.chat.encode(EASY_ANSWER)
        easy = Output(ids, EASY_ANSWER, "length", context=model.context(model.chat.ask(EASY), ids))
        [shares] = await FollowUpJudge(self, CHECKS, EASY, model).scores([easy])
        # A margin is the logarithm of the odds, so a share of it is a power of them.
        odds = [(share**self.strictness, (1 - share) ** self.strictness) for share in shares]
        return FollowUpJudge(self, CHECKS, question, model, [yes / (yes + no) for yes, no in odds])
