"""The reward of a question's rollouts so far: how far their final answers agree, or else the judge's score."""

from collections import Counter
from dataclasses import dataclass

from latentfuse import Model, Question
from latentfuse.answers import vote
from latentfuse.methods.shared.rollouts import Opening, Rollouts


@dataclass(frozen=True)
class Standings:
    openings: list[Opening]
    quality: list[float]  # each rollout's Q
    answers: list[str | None]  # each rollout's final answer, if they were compared
    votes: list[int]  # for each final answer that is unlike the others, the most first; empty if Q is the judge's

    @property
    def lead(self) -> int:
        """The votes by which the leading answer is ahead of the next."""
        first, second, *_ = *self.votes, 0, 0
        return first - second

    async def best(self, rollouts: Rollouts) -> Opening:
        """The first rollout with the highest Q. If answers tie for the most votes, the judge chooses among theirs."""
        highest = max(self.quality)
        leaders = [opening for opening, q in zip(self.openings, self.quality, strict=True) if q == highest]
        if not self.votes or self.lead:
            return leaders[0]
        scores = await rollouts.judged(leaders)
        return leaders[scores.index(max(scores))]


async def by_judge(openings: list[Opening], rollouts: Rollouts) -> Standings:
    return Standings(openings, await rollouts.judged(openings), [], [])


async def by_agreement(openings: list[Opening], rollouts: Rollouts, question: Question, model: Model) -> Standings:
    """Q is the share of the rollouts that have an equivalent final answer, and 0 for a rollout that has none."""
    outputs = [await rollouts.answer(opening) for opening in openings]
    texts, cut_off = [it.text for it in outputs], [it.finish_reason == "length" for it in outputs]
    result = await model.wait(vote(texts, question.choices, cut_off, question.text))
    if not result.count:  # there is nothing to compare
        return await by_judge(openings, rollouts)
    sizes = Counter(group for group in result.groups if group is not None)
    quality = [0.0 if group is None else sizes[group] / len(openings) for group in result.groups]
    return Standings(openings, quality, result.answers, sorted(sizes.values(), reverse=True))
