"""What the ops take besides plain tensors. T is a step's rows, H the hidden size and D a head's."""

from dataclasses import dataclass, field
from typing import Literal

import numpy as np
from numpy.typing import NDArray
from torch import Tensor

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu_tanh"]


@dataclass(frozen=True)
class Norm:
    """RMS norm over the last axis, scaled by `offset + weight` in fp32."""

    weight: Tensor
    eps: float
    offset: float = 0.0


@dataclass(frozen=True)
class Attention:
    """One layer's attention, up to its output projection."""

    weight: Tensor  # [(heads + 2 * kv_heads) * D, H]: the rows of q, k and v
    bias: Tensor | None
    q_norm: Norm | None  # per head, before the rotation; set together with k_norm
    k_norm: Norm | None
    rotation: Tensor  # [positions, D] fp32: D/2 cosines, then D/2 sines; element i pairs with i + D/2
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None  # a row sees this many positions, its own included


@dataclass(frozen=True)
class Plan:
    """How a backend divides a step's attention, worked out on the host. Only the GPU's is not empty."""

    words: Ints = field(default_factory=lambda: np.zeros(0, np.int32))
    partials: int = 0  # (row, chunk of keys) results that need scratch memory
    slabs: tuple[tuple[int, int, int], ...] = ()  # rows that use it at one time: first, end, place in words; () for all
    long_runs: tuple[tuple[int, int, int, int], ...] = ()  # attended apart: first row, rows, table start, keys


@dataclass(frozen=True)
class Layout:
    """Where a step's rows stand. All int32.

    Row r attends to the slots `table[starts[r] : starts[r] + positions[r] + 1]`, the last of which is its own.
    A padding row has position -1 and slot -1: it writes no KV, and its results are unspecified.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T]
    starts: Tensor  # [T]
    shared: Tensor  # [T]: at least this many of the row's leading slots equal the previous row's; 0 is always valid
    table: Tensor
    plan: Plan = field(default_factory=Plan)
    plan_words: Tensor | None = None  # plan.words on the device


@dataclass(frozen=True)
class Draws:
    """How each of R rows picks its token. A draw depends on the row's key and counter alone."""

    keys: Tensor  # [R] int64, not negative
    counters: Tensor  # [R] int32
    temperature: Tensor  # [R] fp32, above 0
    top_k: Tensor  # [R] int32; 0 keeps every token
    top_p: Tensor  # [R] fp32; 1 keeps every token
