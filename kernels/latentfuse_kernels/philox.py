"""Philox4x32-10, the counter-based generator that every backend reproduces."""

import numpy as np
import torch
from torch import Tensor

_LOW = np.uint64(0xFFFFFFFF)


def uniform(key: int, count: int, counter: int, sample: int = 0) -> Tensor:
    """[count, 4] fp32 in (0, 1): the top 23 bits of each word of the blocks (0..count-1, counter, sample, 0)."""
    a: np.ndarray = np.arange(count, dtype=np.uint64)
    b, c, d = (np.full_like(a, word) for word in (counter, sample, 0))
    low, high = np.uint64(key) & _LOW, np.uint64(key >> 32)
    for _ in range(10):
        first, second = a * np.uint64(0xD2511F53), c * np.uint64(0xCD9E8D57)
        a, b, c, d = (second >> 32) ^ b ^ low, second & _LOW, (first >> 32) ^ d ^ high, first & _LOW
        low, high = (low + np.uint64(0x9E3779B9)) & _LOW, (high + np.uint64(0xBB67AE85)) & _LOW
    bits = (np.stack([a, b, c, d], axis=1) >> 9).astype(np.float32)
    return (torch.from_numpy(bits) + 0.5) * 2.0**-23


def normal(key: int, count: int, counter: int, sample: int) -> Tensor:
    """[count] unit normals: element i is the Box-Muller cosine of block i's first two words."""
    words = uniform(key, count, counter, sample)
    return (-2 * words[:, 0].log()).sqrt() * (2 * torch.pi * words[:, 1]).cos()


def gumbel(key: int, count: int, counter: int) -> Tensor:
    """[count] Gumbel draws: element i comes from word i % 4 of block i // 4."""
    return -(-uniform(key, -(-count // 4), counter).flatten()[:count].log()).log()
