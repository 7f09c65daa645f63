"""The paper's day: the latents are final hidden states, each of which picks a token, and the judge is the reward."""

import math
import statistics

from torch import Tensor

from latentfuse import Model, Question, Solution
from latentfuse.methods.latentevolve.day import Day, advantages
from latentfuse.methods.shared.judge import CALCULATION, CLARITY, COMPREHENSION, FINAL_ANSWER, FORMAT, Judge
from latentfuse.methods.shared.lm_head import LatentHead
from latentfuse.methods.shared.rollouts import Rollouts

CRITERIA = {FINAL_ANSWER: 1.0, COMPREHENSION: 1.0, CALCULATION: 1.0, FORMAT: 2.0, CLARITY: 2.0}


def has_risen(first: list[float], last: list[float], errors: float | None) -> bool:
    """Whether the mean rose by more than `errors` standard errors: Welch's t, which any scale of Q leaves alike."""
    variance = (statistics.pvariance(first) + statistics.pvariance(last)) / max(len(first) - 1, 1)
    return errors is None or statistics.mean(last) - statistics.mean(first) > errors * math.sqrt(variance)


class StateDay(Day):
    async def solve(self, question: Question, model: Model) -> Solution:
        settings, head = self.settings, LatentHead(model.checkpoint, model.account)
        rollouts = Rollouts(question, model, Judge(settings, CRITERIA, question, model))
        greedy = await rollouts.greedy(settings.latents, settings.latents)
        base = greedy.hidden_states
        start, neighbours = self.start(base, model.account)
        latents, scores = await self.refine(question, rollouts, start, head)
        means = [statistics.mean(quality) for quality in scores]
        # A step follows the judge's noise as readily as its signal, and on noise it only garbles the opening.
        undone = len(scores) > 1 and not has_risen(scores[0], scores[-1], settings.significance)
        if undone:
            latents = start

        [started] = rollouts.openings(head.likeliest(head.logits(start)))
        [opening] = rollouts.openings(head.likeliest(head.logits(latents)))
        answer = await rollouts.answer(opening)
        quality = means[0 if undone else -1] if means else -math.inf
        trace = {"rewards": means, "neighbours": neighbours, "opening_started": model.chat.decode(started)}
        trace |= {**rollouts.trace(tuple(greedy.token_ids), opening), "undone": undone}
        if means:
            trace |= {"start_reward": means[0], "kept_reward": quality}
        vectors = {"final_base": base, "final_start": start, "final": latents}
        return self.lesson(question, Solution(answer, trace, latents=vectors), quality, settings.threshold)

    async def refine(
        self, question: Question, rollouts: Rollouts, latents: Tensor, head: LatentHead
    ) -> tuple[Tensor, list[list[float]]]:
        """The latents after the rounds of policy gradient (Eq. 6), and each round's scores."""
        settings = self.settings
        scores, means = [], []
        for round in range(settings.rounds):
            keys = [question.key("opening", round, sample) for sample in range(settings.rollouts)]
            tokens = head.sample(head.logits(latents), keys)
            scores.append(quality := await rollouts.quality(rollouts.openings(tokens)))
            # Logits are not kept over the rollouts, when every question of the wave would hold a copy.
            logits = head.logits(latents) if settings.advantage == "raw" else None
            latents = latents + self.lr * head.gradient(tokens, advantages(quality, settings.advantage), logits)
            means.append(statistics.mean(quality))
            if self.has_stalled(means):
                break
        return latents, scores
