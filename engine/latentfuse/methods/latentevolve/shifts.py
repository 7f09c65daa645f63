"""The default day: the latents shift the states of an opening that is sampled in sequence, until rollouts agree."""

import math
import statistics
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from latentfuse import Model, Question, Solution
from latentfuse.methods.latentevolve.day import Day, advantages
from latentfuse.methods.latentevolve.standings import Standings, by_agreement, by_judge
from latentfuse.methods.shared.judge import FINAL_ANSWER, FollowUpJudge
from latentfuse.methods.shared.lm_head import LatentHead
from latentfuse.methods.shared.rollouts import Opening, Rollouts
from latentfuse.question import Output
from latentfuse.runtime.execute.step import to_device

TIE_BREAK = {FINAL_ANSWER: 1.0}


class ShiftDay(Day):
    """A shift is the paper's `z - z_base`, so the memory and the weaver hold `z` as they do for the paper's day."""

    async def solve(self, question: Question, model: Model) -> Solution:
        settings, head = self.settings, LatentHead(model.checkpoint, model.account)
        rollouts = Rollouts(question, model, FollowUpJudge(settings, TIE_BREAK, question, model))
        greedy = await rollouts.opening(settings.latents)
        base, before = greedy.hidden_states, tuple(greedy.token_ids)
        start, neighbours = self.start(base, model.account)
        shift, started = start - base, before
        # The greedy opening is decoded again only if the shift changes one of its tokens.
        if (neighbours or self.weaver) and rollouts.openings(head.likeliest(head.logits(start))) != [before]:
            started = tuple((await rollouts.opening(len(base), shift)).token_ids)

        trace: dict[str, Any] = {"rewards": [], "neighbours": neighbours, "opening_started": model.chat.decode(started)}
        best, quality, needed = started, -math.inf, settings.threshold
        if settings.rounds:
            shift, standings = await self.refine(question, model, rollouts, started, shift)
            best, means = await standings.best(rollouts), self._means(standings)
            trace |= {"rewards": means, "start_reward": means[0], "kept_reward": means[-1]}
            if settings.by_agreement:
                trace |= {"answers": standings.answers, "votes": max(standings.votes, default=0)}
                quality, needed = max(standings.quality) if standings.lead else -math.inf, settings.majority
            else:
                quality = means[-1]
        answer = replace(await rollouts.answer(best), context=None)
        vectors = {"final_base": base, "final_start": start, "final": base + shift}
        solution = Solution(answer, trace | rollouts.trace(before, best), latents=vectors)
        return self.lesson(question, solution, quality, needed)

    async def refine(
        self, question: Question, model: Model, rollouts: Rollouts, greedy: Opening, shift: Tensor
    ) -> tuple[Tensor, Standings]:
        """The shift after the rounds of policy gradient (Eq. 6), and the standings of all their rollouts.

        The greedy opening is the first rollout. It was not drawn, so it has a vote but no part in the gradient.
        """
        settings, head = self.settings, LatentHead(model.checkpoint, model.account)
        openings, answered = [greedy], 0
        for round in range(settings.rounds):
            keys = [question.key("opening", round, sample) for sample in range(settings.rollouts)]
            drawn = await model.gather(
                rollouts.opening(len(shift), shift, settings.opening_temperature, key) for key in keys
            )
            openings = [*openings, *(tuple(it.token_ids) for it in drawn)]
            answered += len(await rollouts.answers(openings[answered:]))
            if settings.by_agreement:
                standings = await by_agreement(openings, rollouts, question, model)
            else:
                standings = await by_judge(openings, rollouts)
            weights = advantages(standings.quality[-len(drawn) :], settings.advantage)
            shift = shift + self.lr * self._gradient(head, shift, drawn, weights)
            if self._is_settled(standings, (settings.rounds - 1 - round) * settings.rollouts):
                break
        return shift, standings

    def _means(self, standings: Standings) -> list[float]:
        """Each round's mean Q. Agreement is counted among all the rollouts so far, so that rounds can be compared."""
        quality, size = standings.quality, self.settings.rollouts
        return [statistics.mean(quality[first : first + size]) for first in range(1, len(quality), size)]

    def _is_settled(self, standings: Standings, rollouts_left: int) -> bool:
        if not standings.votes:
            return self.has_stalled(self._means(standings))
        return self.settings.lead > 0 and standings.lead >= min(self.settings.lead, rollouts_left + 1)

    def _gradient(self, head: LatentHead, shift: Tensor, drawn: list[Output], weights: list[float]) -> Tensor:
        """That of `mean_m(weights_m * log p(opening_m))`. Each opening has its own p, from its own first tokens."""
        total, temperature = torch.zeros_like(shift), self.settings.opening_temperature
        for opening, weight in zip(drawn, weights, strict=True):
            if weight and self.lr:
                tokens = to_device(np.array([opening.token_ids]), shift.device)
                logits = head.logits(opening.hidden_states) / temperature
                total[: len(logits)] += head.gradient(tokens, [weight / len(drawn) / temperature], logits)
        return total
