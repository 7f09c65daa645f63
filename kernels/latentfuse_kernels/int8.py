"""The arithmetic of int8, in plain torch.

A row is filled up with zeros to a multiple of TURN, and each TURN numbers are multiplied by a Hadamard matrix. That
spreads an outlier over its neighbours, which would otherwise round to nothing beside it. Weights and activations are
rotated alike, so their product only grows TURN times. The result is rounded to multiples of a unit, from -127 to 127.
"""

from functools import cache

import torch
import torch.nn.functional as F
from torch import Tensor

TURN = 64
RUN = 256  # activations that share a unit on a CPU. A weight row has one unit
LEAST = 2.0**-100  # stands in for the largest magnitude of a row of zeros


def rotated(x: Tensor) -> Tensor:
    """Along the last axis, in fp32. Doing it twice multiplies by TURN."""
    x = F.pad(x.float(), (0, -x.shape[-1] % TURN))
    for level in range(TURN.bit_length() - 1):
        low, high = x.unflatten(-1, (-1, 2, 1 << level)).unbind(-2)
        x = torch.stack([low + high, low - high], -2).flatten(-3)
    return x


@cache
def hadamard(device: torch.device) -> Tensor:
    with torch.inference_mode(False):
        return rotated(torch.eye(TURN, dtype=torch.float32, device=device))


def rounded(x: Tensor) -> tuple[Tensor, Tensor]:
    """Rotated rows as whole numbers in fp32, and each row's unit [..., 1]."""
    unit = x.abs().amax(-1, keepdim=True).clamp(min=LEAST) / 127
    return (x * unit.reciprocal()).round(), unit


def product(x: Tensor, whole: Tensor, run: int = RUN) -> Tensor:
    """`x @ whole.T`, with `x` rotated and rounded a run at a time. Each run's sum is exact, and they add in order."""
    total = x.new_zeros(*x.shape[:-1], len(whole), dtype=torch.float32)
    for inputs, weights in zip(rotated(x).split(run, -1), whole.split(run, -1), strict=True):
        inputs, unit = rounded(inputs)
        total += inputs @ weights.T * unit
    return total
