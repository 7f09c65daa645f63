"""A day: start one question's latents from the weaver and the memory, and refine them on the judge's scores."""

import math
import statistics
from dataclasses import dataclass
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
from latentfuse.methods.shared.judge import CALCULATION, CLARITY, COMPREHENSION, FINAL_ANSWER, FORMAT, Judge
from latentfuse.methods.shared.lm_head import LatentHead, reproducible
from latentfuse.methods.shared.rollouts import Rollouts
from latentfuse.runtime.execute.step import to_device

CRITERIA = {FINAL_ANSWER: 1.0, COMPREHENSION: 1.0, CALCULATION: 1.0, FORMAT: 2.0, CLARITY: 2.0}


@dataclass(frozen=True)
class Lesson(Solution):
    episode: Episode | None = None


def advantages(quality: list[float], kind: str) -> list[float]:
    if kind == "raw":
        return quality
    mean, count = statistics.mean(quality), len(quality)  # exact, so that equal scores mean no step
    scale = (count - 1) / count if kind == "leave-one-out" else statistics.pstdev(quality) or 1.0
    return [(q - mean) / scale for q in quality]


def has_risen(first: list[float], last: list[float], errors: float | None) -> bool:
    """Whether the mean rose by more than `errors` standard errors: Welch's t, which any scale of Q leaves alike."""
    variance = (statistics.pvariance(first) + statistics.pvariance(last)) / max(len(first) - 1, 1)
    return errors is None or statistics.mean(last) - statistics.mean(first) > errors * math.sqrt(variance)


@dataclass(frozen=True)
class Day:
    """The method that answers one wave."""

    settings: LatentEvolve
    head: LatentHead  # the wave's, which knows its gain; each question counts its products on one of its own
    memory: Memory
    weaver: Weaver | None
    cycle: int  # counted from 1 over the memory's life

    async def solve(self, question: Question, model: Model) -> Solution:
        settings, head = self.settings, LatentHead(model.checkpoint, model.account)
        rollouts = Rollouts(question, model, Judge(settings, CRITERIA, question, model))
        greedy = await rollouts.greedy(settings.latents, settings.latents)
        base = greedy.hidden_states
        start, neighbours = self.start(base)
        if self.weaver:
            model.account.compute += self.weaver.compute(1 + len(neighbours), settings.latents)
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
        archived = quality >= settings.threshold and not settings.frozen
        trace = {"rewards": means, "neighbours": neighbours, "opening_started": model.chat.decode(started)}
        trace |= {**rollouts.trace(tuple(greedy.token_ids), opening), "undone": undone}
        trace |= {"archived": archived, "cycle": self.cycle}
        if means:
            trace |= {"start_reward": means[0], "kept_reward": quality}
        vectors = {"final_base": base, "final_start": start, "final": latents}
        if not archived:
            return Solution(answer, trace, latents=vectors)
        note = {"id": question.id, "question": question.statement, "length": len(base), "quality": quality}
        note |= {name: trace[name] for name in ("opening_before", "opening_after")}
        before, after = (self._padded(rows).cpu().numpy() for rows in (base, latents))
        return Lesson(answer, trace, latents=vectors, episode=Episode(before, after, note))

    async def refine(
        self, question: Question, rollouts: Rollouts, latents: Tensor, head: LatentHead
    ) -> tuple[Tensor, list[list[float]]]:
        """The latents after the rounds of policy gradient (Eq. 6), and each round's scores."""
        settings = self.settings
        lr = settings.lr / self.head.gain if settings.lr_unit == "logits" else settings.lr
        scores, means = [], []
        for round in range(settings.rounds):
            keys = [question.key("opening", round, sample) for sample in range(settings.rollouts)]
            tokens = head.sample(head.logits(latents), keys)
            scores.append(quality := await rollouts.quality(rollouts.openings(tokens)))
            # Logits are not kept over the rollouts, when every question of the wave would hold a copy.
            logits = head.logits(latents) if settings.advantage == "raw" else None
            latents = latents + lr * head.gradient(tokens, advantages(quality, settings.advantage), logits)
            means.append(statistics.mean(quality))
            if 0 < settings.patience <= round - means.index(max(means)):
                break
        return latents, scores

    @torch.no_grad()
    def start(self, base: Tensor) -> tuple[Tensor, list[dict[str, Any]]]:
        """The weaver's latents plus the neighbours' momenta (Eq. 5 and 8), and those neighbours for the trace."""
        cosines = self.memory.nearest(base[0], self.settings.neighbours) if self.settings.day else {}
        episodes = [self.memory.episode(number) for number in cosines]
        woven = self._padded(base)[None]
        if episodes:
            bases, refined, mask = stack(episodes, base.device)
            woven = torch.cat([woven, bases])
        with reproducible(base.device):
            # One batch a question, whose shape and so whose rounding owe nothing to the rest of the wave.
            woven = self.weaver(woven) if self.weaver else woven
            latents = woven[0]
            if episodes:  # a momentum is the part of a journey that the current weaver has not absorbed
                shares = to_device(np.array([*cosines.values()], np.float32), base.device).softmax(0)
                latents = latents + (shares[:, None, None] * (refined - woven[1:]) * mask).sum(0)
        found = zip(cosines.items(), episodes, strict=True)
        return latents[: len(base)], [{"episode": n, "id": it.note["id"], "cosine": c} for (n, c), it in found]

    def _padded(self, latents: Tensor) -> Tensor:
        return F.pad(latents, (0, 0, 0, self.settings.latents - len(latents)))
