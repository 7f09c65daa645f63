"""What comes before a DeltaNet's state: the convolution, and each row's q, k, v, strength and decay.

Here and in the kernels that follow, a program takes one head along the walks of some groups. An `entry` counts a
walk's rows from 0, and the three before those are the snapshot's window. It is a column for a chunk of rows.
"""

import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels import arguments, delta
from latentfuse_kernels.arguments import DeltaNet, DeltaShape, Layout
from latentfuse_kernels.gpu.target import Target, start_next, wait

WINDOW, LENGTH_EPS = tl.constexpr(arguments.WINDOW), tl.constexpr(delta.LENGTH_EPS)
TAIL = tl.constexpr(16)  # after q, k and v, a head's line has the strength, the log of the decay, and padding
EVERY_GROUP = 0, 2**30  # the range of their sizes, in words


def grid(shape: DeltaShape, rows: int) -> tuple[int, int]:
    return shape.heads, min(rows, 64)


def sizes(shape: DeltaShape) -> dict[str, int]:
    return {"KEY_HEADS": shape.key_heads, "HEADS": shape.heads, "K": shape.key_dim, "V": shape.value_dim}


@triton.jit
def throughout(mask: tl.tensor, places: tl.tensor) -> tl.tensor:
    """`mask` for each of `places`. Triton's interpreter cannot broadcast a comparison's result by itself."""
    return tl.where(mask, places >= 0, False)


@triton.jit
def place_head(KEY_HEADS: tl.constexpr, HEADS: tl.constexpr, K: tl.constexpr, V: tl.constexpr) -> tl.tuple:
    """The projection's columns of the head's q, k, v, z, b and a, and the projection's width."""
    number = tl.program_id(0)
    q, values = number // (HEADS // KEY_HEADS) * K + tl.arange(0, K), 2 * KEY_HEADS * K
    v, b = values + number * V + tl.arange(0, V), values + 2 * HEADS * V + number
    return q, q + KEY_HEADS * K, v, v + HEADS * V, b, b + HEADS, tl.full((), values + HEADS * (2 * V + 2), tl.int64)


@triton.jit
def own(row: tl.tensor, SIZE: tl.constexpr) -> tl.tensor:
    """Where the head's part of a row starts, in a tensor of [rows, heads, SIZE]."""
    return (row.to(tl.int64) * tl.num_programs(0) + tl.program_id(0)) * SIZE


@triton.jit
def open_group(walks_ptr: tl.tensor, group: tl.tensor, least: tl.tensor, most: tl.tensor) -> tl.tuple:
    """Where its words start and end. It looks empty unless there are more than `least`, and at most `most`."""
    at, end = tl.load(walks_ptr + 1 + group), tl.load(walks_ptr + 2 + group)
    return at, tl.where((end - at > least) & (end - at <= most), end, at)


@triton.jit
def open_walk(words_ptr: tl.tensor) -> tl.tuple:
    """Its rows, their count, the snapshot that it loads, and the one that it saves."""
    return words_ptr + 3, tl.load(words_ptr + 2), tl.load(words_ptr), tl.load(words_ptr + 1)


@triton.jit
def snapshot(snapshots_ptr: tl.tensor, index: tl.tensor, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    return snapshots_ptr + own(tl.maximum(index, 0), WINDOW * (2 * K + V) + K * V)


@triton.jit
def row_of(walk: tl.tuple, entry: tl.tensor) -> tl.tensor:
    return tl.load(walk[0] + entry, (entry >= 0) & (entry < walk[1]), 0)


@triton.jit
def places_of(PART: tl.constexpr, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    """Of q, k or v, which PART numbers from 0, in a line of a head's window or of its inputs."""
    return PART * K + tl.arange(0, V if PART == 2 else K)


@triton.jit
def _unconvolved(source: tl.tuple, entry: tl.tensor, PART: tl.constexpr, K: tl.constexpr, V: tl.constexpr) -> tl.tensor:
    x_ptr, window_ptr, head, walk = source
    now = x_ptr + row_of(walk, entry) * head[6] + head[PART]
    earlier = window_ptr + (entry + WINDOW) * (2 * K + V) + places_of(PART, K, V)
    exists = throughout(tl.where(entry >= 0, entry < walk[1], walk[2] >= 0), head[PART])
    return tl.load(tl.where(entry >= 0, now, earlier), exists, 0.0)


@triton.jit
def convolved(
    source: tl.tuple, taps_ptr: tl.tensor, entry: tl.tensor, PART: tl.constexpr, K: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    """`source` holds the projection, the snapshot that the walk loads, the head's columns and the walk."""
    taps_ptr += source[2][PART] * (WINDOW + 1)
    total = _unconvolved(source, entry - WINDOW, PART, K, V) * tl.load(taps_ptr).to(tl.float32)
    for tap in tl.static_range(1, WINDOW + 1):
        total += _unconvolved(source, entry - WINDOW + tap, PART, K, V) * tl.load(taps_ptr + tap).to(tl.float32)
    return total


@triton.jit
def silu(x: tl.tensor) -> tl.tensor:
    return x * tl.sigmoid(x)


@triton.jit
def to_unit_length(x: tl.tensor) -> tl.tensor:
    """The factor that brings each row there."""
    return tl.rsqrt(tl.sum(x * x, 1, keep_dims=True) + LENGTH_EPS)


@triton.jit(do_not_specialize=["least", "most"], do_not_specialize_on_alignment=["walks_ptr"])
def _delta_inputs(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    walks_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    head, number = place_head(KEY_HEADS, HEADS, K, V), tl.program_id(0)
    rate, bias = tl.exp(tl.load(rates_ptr + number).to(tl.float32)), tl.load(bias_ptr + number).to(tl.float32)
    walks_ptr += wait(PDL)
    for group in range(tl.program_id(1), tl.load(walks_ptr), tl.num_programs(1)):
        at, end = open_group(walks_ptr, group, least, most)
        while at < end:
            walk = open_walk(walks_ptr + at)
            source = x_ptr, snapshot(snapshots_ptr, walk[2], K, V), head, walk
            for first in tl.range(0, walk[1], ROWS, num_stages=1):
                entry = first + tl.arange(0, ROWS)[:, None]
                row, inside = row_of(walk, entry), entry < walk[1]
                line = lines_ptr + own(row, 2 * K + V + TAIL)
                for part in tl.static_range(3):
                    x = silu(convolved(source, taps_ptr, entry, part, K, V))
                    if part < 2:
                        x *= to_unit_length(x) * (K**-0.5 if part == 0 else 1.0)
                    tl.store(line + places_of(part, K, V), x, throughout(inside, head[part]))
                a = tl.load(x_ptr + row * head[6] + head[5]) + bias
                small = tl.exp(-tl.abs(a))  # log(1 + small) would round a slow head's decay to none
                softplus = tl.where(small < 0.01, small * (1 - small * (0.5 - small / 3)), tl.log(1 + small))
                tl.store(line + 2 * K + V, tl.sigmoid(tl.load(x_ptr + row * head[6] + head[4])), inside)
                tl.store(line + 2 * K + V + 1, -rate * (tl.maximum(a, 0.0) + softplus), inside)
            if walk[3] >= 0:  # this window may replace the one that the walk loaded, and the next walk may load it
                back = tl.arange(0, WINDOW + 1)[:, None]
                window = snapshot(snapshots_ptr, walk[3], K, V) + back * (2 * K + V)
                for part in tl.static_range(3):
                    last = _unconvolved(source, walk[1] - WINDOW + back, part, K, V)
                    tl.debug_barrier()
                    tl.store(window + places_of(part, K, V), last, throughout(back < WINDOW, head[part]))
                tl.debug_barrier()
            at += 3 + walk[1]


def delta_inputs(
    projected: Tensor,
    layer: DeltaNet,
    snapshots: Tensor,
    layout: Layout,
    target: Target,
    groups: tuple[int, int] = EVERY_GROUP,
    chunk: int = 4,
) -> Tensor:
    """Each head's line for the rows of those groups. It also saves their walks' windows."""
    shape, rows = layer.shape, len(projected)
    lines = projected.new_empty(rows, shape.heads, 2 * shape.key_dim + shape.value_dim + TAIL.value)
    _delta_inputs[grid(shape, rows)](
        *(projected, layer.convolution, layer.log_rates, layer.step_bias, layout.walks, snapshots, lines, *groups),
        **sizes(shape),
        ROWS=chunk,
        num_warps=min(chunk, 8),
        maxnreg=168,
        **target.overlap,
    )
    return lines
