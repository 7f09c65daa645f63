"""The gradient of gated DeltaNet, in the three passes along a walk that csrc/back_delta.h describes.

A head's line of `parts` holds, for one row, the gradients at q, k and v, the error, and the gradient at the output.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import DeltaNet, Layout
from latentfuse_kernels.gpu import delta_inputs as inputs
from latentfuse_kernels.gpu.backward.rows import back_normalised
from latentfuse_kernels.gpu.delta import load_matrix, read_line
from latentfuse_kernels.gpu.delta_inputs import (
    WINDOW,
    convolved,
    open_walk,
    own,
    place_head,
    places_of,
    row_of,
    silu,
    snapshot,
    throughout,
    to_unit_length,
)
from latentfuse_kernels.gpu.target import Target


@triton.jit
def _silu_slope(x: tl.tensor) -> tl.tensor:
    return tl.sigmoid(x) * (1 + x * tl.sigmoid(-x))


@triton.jit(do_not_specialize_on_alignment=["walks_ptr"])
def _back_delta(
    x_ptr: tl.tensor,
    lines_ptr: tl.tensor,
    rates_ptr: tl.tensor,
    bias_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    walks_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    gradient_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Fills `parts`, and writes the gradients at z, b and a."""
    head, number, columns = place_head(KEY_HEADS, HEADS, K, V), tl.program_id(0), tl.arange(0, V)
    rate, bias = tl.exp(tl.load(rates_ptr + number).to(tl.float32)), tl.load(bias_ptr + number).to(tl.float32)
    at_q, at_k, at_v = places_of(0, K, V), places_of(1, K, V), places_of(2, K, V)
    for group in range(tl.program_id(1), tl.load(walks_ptr), tl.num_programs(1)):
        at, end = tl.load(walks_ptr + 1 + group), tl.load(walks_ptr + 2 + group)
        while at < end:
            walk = open_walk(walks_ptr + at)
            matrix = load_matrix(snapshots_ptr, walk[2], columns, K, V)
            for entry in tl.range(0, walk[1], num_stages=1):
                row = tl.load(walk[0] + entry)
                part, in_x = parts_ptr + own(row, 2 * K + 3 * V), row * head[6]
                q, k, v, strength, log_decay = read_line(lines_ptr, row, row >= 0, columns, K, V)
                matrix *= tl.exp(log_decay)
                error = v - tl.sum(matrix * k[:, None], 0)
                matrix += k[:, None] * (error * strength)[None, :]
                out, z = tl.sum(matrix * q[:, None], 0), tl.load(x_ptr + in_x + head[3])
                gradient = tl.load(gradient_ptr + own(row, V) + columns) * tl.load(norm_ptr + columns).to(tl.float32)
                normed = out * tl.rsqrt(tl.sum(out * out) / V + eps)
                tl.store(out_ptr + in_x + head[3], gradient * normed * _silu_slope(z))
                gradient = back_normalised(gradient * silu(z), out, eps, V)
                tl.store(part + at_q, tl.sum(matrix * gradient[None, :], 1))
                tl.store(part + at_v + V, error)
                tl.store(part + at_v + 2 * V, gradient)
            tl.debug_barrier()

            matrix, at_log_decay = tl.zeros((K, V), tl.float32), tl.zeros((), tl.float32)
            for done in tl.range(0, walk[1], num_stages=1):
                row = tl.load(walk[0] + walk[1] - 1 - done)
                part, in_x = parts_ptr + own(row, 2 * K + 3 * V), row * head[6]
                q, k, v, strength, log_decay = read_line(lines_ptr, row, row >= 0, columns, K, V)
                matrix += q[:, None] * tl.load(part + at_v + 2 * V)[None, :]
                error, dv = tl.load(part + at_v + V), tl.sum(matrix * k[:, None], 0) * strength
                tl.store(part + at_k, tl.sum(matrix * error[None, :], 1) * strength)
                tl.store(part + at_v, dv)
                matrix = (matrix - k[:, None] * dv[None, :]) * tl.exp(log_decay)
                at_log_decay += tl.sum(q * tl.load(part + at_q)) - tl.sum(v * dv)
                slope = -rate * tl.sigmoid(tl.load(x_ptr + in_x + head[5]) + bias)
                tl.store(out_ptr + in_x + head[4], tl.sum(dv * error) * (1 - strength))
                tl.store(out_ptr + in_x + head[5], at_log_decay * slope)
            tl.debug_barrier()

            matrix = load_matrix(snapshots_ptr, walk[2], columns, K, V)
            for entry in tl.range(0, walk[1], num_stages=1):
                row = tl.load(walk[0] + entry)
                part = parts_ptr + own(row, 2 * K + 3 * V)
                q, k, v, strength, log_decay = read_line(lines_ptr, row, row >= 0, columns, K, V)
                matrix *= tl.exp(log_decay)
                dk = tl.load(part + at_k) - tl.sum(matrix * tl.load(part + at_v)[None, :], 1)
                matrix += k[:, None] * (tl.load(part + at_v + V) * strength)[None, :]
                tl.debug_barrier()  # several warps hold each number, and all must have read the old one
                tl.store(part + at_k, dk)
            at += 3 + walk[1]


@triton.jit(do_not_specialize_on_alignment=["walks_ptr"])
def _back_delta_inputs(
    x_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    walks_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    parts_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    ROWS: tl.constexpr,
) -> None:
    """Carries the gradients at q, k and v back to the convolution's results, in place."""
    head = place_head(KEY_HEADS, HEADS, K, V)
    for group in range(tl.program_id(1), tl.load(walks_ptr), tl.num_programs(1)):
        at, end = tl.load(walks_ptr + 1 + group), tl.load(walks_ptr + 2 + group)
        while at < end:
            walk = open_walk(walks_ptr + at)
            source = x_ptr, snapshot(snapshots_ptr, walk[2], K, V), head, walk
            for first in tl.range(0, walk[1], ROWS, num_stages=1):
                entry = first + tl.arange(0, ROWS)[:, None]
                for part in tl.static_range(3):
                    places = parts_ptr + own(row_of(walk, entry), 2 * K + 3 * V) + places_of(part, K, V)
                    x, inside = convolved(source, taps_ptr, entry, part, K, V), throughout(entry < walk[1], head[part])
                    gradient = tl.load(places, inside, 0.0)
                    if part < 2:
                        factor = to_unit_length(silu(x))
                        gradient -= silu(x) * factor * tl.sum(silu(x) * factor * gradient, 1, keep_dims=True)
                        gradient *= factor * (K**-0.5 if part == 0 else 1.0)
                    tl.debug_barrier()
                    tl.store(places, gradient * _silu_slope(x), inside)
            at += 3 + walk[1]


@triton.jit(do_not_specialize_on_alignment=["positions_ptr", "starts_ptr"])
def _back_convolve(
    parts_ptr: tl.tensor,
    taps_ptr: tl.tensor,
    positions_ptr: tl.tensor,
    starts_ptr: tl.tensor,
    out_ptr: tl.tensor,
    KEY_HEADS: tl.constexpr,
    HEADS: tl.constexpr,
    K: tl.constexpr,
    V: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """A channel's gradient comes from the next rows of its sequence, and from every head that reads it."""
    KEYS: tl.constexpr = KEY_HEADS * K
    row, column = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    inside, is_value, value = column < 2 * KEYS + HEADS * V, column >= 2 * KEYS, column - 2 * KEYS
    first_head = tl.where(is_value, value // V, column % KEYS // K * (HEADS // KEY_HEADS))
    place = tl.where(is_value, 2 * K + value % V, column // KEYS * K + column % K)
    total = tl.zeros((BLOCK,), tl.float32)
    for later in tl.static_range(WINDOW + 1):
        exists = row + later < tl.num_programs(0)
        follows = tl.load(starts_ptr + row + later, exists, -1) == tl.load(starts_ptr + row)
        follows &= tl.load(positions_ptr + row + later, exists, -1) >= 0
        tap = tl.load(taps_ptr + column * (WINDOW + 1) + WINDOW - later, inside, 0.0).to(tl.float32)
        for sharer in tl.static_range(HEADS // KEY_HEADS):
            reads = tl.where(follows, inside if sharer == 0 else column < 2 * KEYS, False)
            line = ((row + later) * HEADS + first_head + sharer) * (2 * K + 3 * V)
            total += tap * tl.load(parts_ptr + line + place, reads, 0.0)
    tl.store(out_ptr + row * (2 * KEYS + HEADS * (2 * V + 2)) + column, total, inside)


def back_delta(
    gradient: Tensor, projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout, target: Target
) -> Tensor:
    shape, rows, out = layer.shape, len(projected), torch.empty_like(projected)
    parts, sizes = out.new_empty(rows, shape.heads, 2 * shape.key_dim + 3 * shape.value_dim), inputs.sizes(shape)
    lines, grid = inputs.delta_inputs(projected, layer, snapshots, layout, target), inputs.grid(shape, rows)
    weights = layer.log_rates, layer.step_bias, layer.norm.weight, layer.norm.eps
    _back_delta[grid](projected, lines, *weights, layout.walks, snapshots, gradient, parts, out, **sizes, num_warps=8)
    _back_delta_inputs[grid](projected, layer.convolution, layout.walks, snapshots, parts, **sizes, ROWS=4)
    _back_convolve[rows, triton.cdiv(shape.channels, 512)](
        parts, layer.convolution, layout.positions, layout.starts, out, **sizes, BLOCK=512
    )
    return out
