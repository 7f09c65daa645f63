"""95% intervals for an accuracy and for the difference of two accuracies on the same questions."""

from __future__ import annotations

from collections.abc import Sequence
from math import sqrt
from statistics import NormalDist, fmean

Z = NormalDist().inv_cdf(0.975)


def wilson(share: float, count: int) -> tuple[float, float]:
    """Wilson's score interval, which stays honest for few questions and near 0 or 1."""
    centre = (share + Z * Z / (2 * count)) / (1 + Z * Z / count)
    half = Z * sqrt(share * (1 - share) / count + Z * Z / (4 * count * count)) / (1 + Z * Z / count)
    return max(0.0, centre - half), min(1.0, centre + half)


def paired(gains: Sequence[float]) -> tuple[float, float]:
    """For the mean gain: the Wald interval after adding one to each discordant count (Bonett and Price)."""
    padded = [*gains, 1.0, -1.0]
    centre = fmean(padded)
    half = Z * sqrt(fmean((gain - centre) ** 2 for gain in padded) / len(padded))
    return max(-1.0, centre - half), min(1.0, centre + half)
