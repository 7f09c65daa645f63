"""What the ops take besides plain tensors. T is a step's rows, H the hidden size and D a head's."""

from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray
from torch import Tensor, dtype

from latentfuse_kernels.matrix import Matrix

Ints = NDArray[np.int32]
Activation = Literal["silu", "gelu_tanh"]
WINDOW = 3  # the earlier rows that a DeltaNet's convolution reads


@dataclass(frozen=True)
class Norm:
    """RMS norm over the last axis, scaled by `offset + weight` in fp32. With no `eps`, it only scales."""

    weight: Tensor
    eps: float | None
    offset: float = 0.0


@dataclass(frozen=True)
class Attention:
    """One layer's attention, up to its output projection."""

    weight: Matrix  # [(heads + 2 * kv_heads) * D, H]: the rows of q, k and v
    bias: Tensor | None
    q_norm: Norm | None  # before the rotation, over each head or, if it is that wide, all of them; set with k_norm
    k_norm: Norm | None
    # [positions, R] fp32: R/2 cosines, then R/2 sines. A head's first R elements rotate, element i with i + R/2.
    rotation: Tensor
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    window: int | None  # a row sees this many positions, its own included
    dtype: dtype  # of the KV
    gated: bool = False  # `weight` has D more rows after each head's q, whose sigmoids scale that head's output

    @property
    def norms_whole_projection(self) -> bool:
        return self.q_norm is not None and len(self.q_norm.weight) > self.head_dim


@dataclass(frozen=True)
class DeltaShape:
    """Each head of a DeltaNet has its own v, and shares its q and k with its neighbours. K and V are their sizes."""

    key_heads: int
    heads: int
    key_dim: int
    value_dim: int

    def __post_init__(self) -> None:
        if min(self.heads, self.key_heads) < 1 or self.heads % self.key_heads:
            raise ValueError(f"{self.heads} value heads must be a positive multiple of the {self.key_heads} key heads")
        if not {self.key_dim, self.value_dim} <= {16, 32, 64, 128}:
            sizes = f"{self.key_dim} and {self.value_dim}"
            raise ValueError(f"linear attention's head sizes must each be 16, 32, 64 or 128, not {sizes}")

    @property
    def channels(self) -> int:
        """Of the convolution: all of q, then k, then v."""
        return 2 * self.key_heads * self.key_dim + self.heads * self.value_dim

    @property
    def outputs(self) -> int:
        return self.channels + self.heads * (self.value_dim + 2)

    @property
    def state(self) -> tuple[int, int]:
        """The shape of one sequence's fp32 state."""
        return self.heads, WINDOW * (2 * self.key_dim + self.value_dim) + self.key_dim * self.value_dim

    def split_state(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Views of each head's [WINDOW, 2K + V] last inputs to the convolution, and of its [K, V] matrix."""
        window, matrix = state.tensor_split([-self.key_dim * self.value_dim], -1)
        return window.unflatten(-1, (WINDOW, -1)), matrix.unflatten(-1, (self.key_dim, -1))


@dataclass(frozen=True)
class DeltaNet:
    """One layer's gated DeltaNet, up to its output projection. It keeps a state where attention keeps KV."""

    weight: Matrix  # [shape.outputs, H]: the rows of q, k and v, of the gates z, and of each head's b and then a
    convolution: Tensor  # [shape.channels, WINDOW + 1], the oldest row's weight first
    log_rates: Tensor  # [heads]: a row multiplies the state by exp(-exp(log_rate) * softplus(a + step_bias))
    step_bias: Tensor  # [heads]
    norm: Norm  # over each head's output, with no offset
    shape: DeltaShape


@dataclass(frozen=True)
class Router:
    """Gives each row the experts with the largest logits; of equals, the lowest first."""

    weight: Matrix  # [E, H], for E experts
    chosen: int  # experts a row
    normalise: bool  # the softmax is over the chosen experts alone, so that their shares add up to 1
    abstains: bool = False  # the softmax has one more logit, of 0, which makes a lone expert's share a sigmoid


class Routes(NamedTuple):
    """What `Ops.route` chose. A pair is a row with one of its experts, and is numbered `row * chosen + place`."""

    experts: Tensor  # [T, chosen] int32, best first; -1 in a row of padding
    order: Tensor  # [T * chosen] int32: expert e has the pairs `order[starts[e] : starts[e + 1]]`
    starts: Tensor  # [E + 1] int32
    shares: Tensor  # [T, chosen] fp32: the weight of each pair's result
    chances: Tensor  # [T, E] fp32: the softmax, from which the shares are taken

    @property
    def expert_count(self) -> int:
        return len(self.starts) - 1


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

    Row r attends to the slots `table[starts[r] : starts[r] + positions[r] + 1]`, the last of which is usually its own.
    A padding row has position -1 and slot -1: it writes no KV, and its results are unspecified. Any other row with
    slot -1 is computed again for its state alone, and reads the KV that it wrote before.

    A walk loads a snapshot, takes its state through some rows, and saves it. Its words are the snapshot to load, or -1
    for zeros; the one to save, or -1; its count of rows; and those rows. A row may be in several walks of one group.
    The walks of a group run in order, and groups side by side, so no group may read or write what another saves.
    `walks` holds the count of groups, where each starts and the last ends, and then their walks.
    """

    positions: Tensor  # [T]
    slots: Tensor  # [T]
    starts: Tensor  # [T]
    shared: Tensor  # [T]: at least this many of the row's leading slots equal the previous row's; 0 is always valid
    table: Tensor
    plan: Plan = field(default_factory=Plan)
    plan_words: Tensor | None = None  # plan.words on the device
    rotations: Tensor | None = None  # [T]: each row's line of `Attention.rotation`, if that is not its position
    walks: Tensor | None = None  # for a model with states

    @property
    def rotation_lines(self) -> Tensor:
        return self.positions if self.rotations is None else self.rotations


@dataclass(frozen=True)
class Draws:
    """How each of R rows picks its token. A draw depends on the row's key and counter alone."""

    keys: Tensor  # [R] int64, not negative
    counters: Tensor  # [R] int32
    temperature: Tensor  # [R] fp32, above 0
    top_k: Tensor  # [R] int32; 0 keeps every token
    top_p: Tensor  # [R] fp32; 1 keeps every token
