"""What fewer of a question's samples would have scored and cost: pass@k and maj@k."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache
from math import comb
from statistics import fmean
from typing import Any

Ballot = tuple[int | None, bool]  # a sample's group of equivalent answers, if it has an answer; and whether it is right
EVERY_K = 16  # beyond this, k takes the powers of two and the count of samples
MOST_ORDERS = 64


@dataclass(frozen=True, slots=True)
class Curve:
    """One record's scores at each k."""

    passes: dict[int, float]
    majorities: dict[int, float]
    shared_flops: float  # of the prompt
    sample_flops: float  # a sample's mean

    @classmethod
    def of(cls, record: dict[str, Any]) -> Curve:
        samples = record["samples"]
        own = sum(it["flops"] for it in samples)
        scores = _scores(tuple((it["vote"], bool(it["correct"])) for it in samples))
        return cls(*scores, max(record.get("flops", 0) - own, 0), own / len(samples))

    def flops(self, k: float) -> float:
        return self.shared_flops + k * self.sample_flops

    def majority(self, k: float) -> float:
        """Between two counts, that of a mixture of them whose mean count is `k`."""
        if k in self.majorities:
            return self.majorities[int(k)]
        low, high = max(it for it in self.majorities if it < k), min(it for it in self.majorities if it > k)
        return self.majorities[low] + (self.majorities[high] - self.majorities[low]) * (k - low) / (high - low)


@lru_cache(maxsize=16_384)
def _scores(ballots: tuple[Ballot, ...]) -> tuple[dict[int, float], dict[int, float]]:
    """Any k samples in a row are a fair draw of k, so maj@k is the mean over several starts, going round."""
    count, wrong = len(ballots), sum(not right for _, right in ballots)
    sizes = [k for k in range(1, count + 1) if k <= EVERY_K or k.bit_count() == 1 or k == count]
    starts = range(0, count, -(-count // MOST_ORDERS))
    winners = [_winners([*ballots[start:], *ballots[:start]]) for start in starts]
    majorities = {k: fmean(it[k - 1] for it in winners) for k in sizes}
    majorities |= {1: 1 - wrong / count, count: float(winners[0][-1])}  # the latter is the vote that was taken
    return {k: 1 - comb(wrong, k) / comb(count, k) for k in sizes}, majorities


def _winners(ballots: Sequence[Ballot]) -> list[bool]:
    """Whether the vote is right after each ballot. As in `vote`, a tie goes to the group that came first."""
    groups: dict[int, tuple[int, int, bool]] = {}  # its votes, minus its first place, and whether that one is right
    best, rights = (0, 0, ballots[0][1]), []
    for place, (group, right) in enumerate(ballots):
        if group is not None:
            votes, first, is_right = groups.get(group, (0, -place, right))
            groups[group] = votes + 1, first, is_right
            best = max(best, groups[group])
        rights.append(best[2])
    return rights
