"""Gated DeltaNet's delta rule and gated norm. A program holds a strip of one head's matrix in its registers.

It takes a walk a row at a time or, for long walks in 16-bit models, a chunk at a time on the tensor cores. The two
round differently, so only the first is batch-invariant.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from latentfuse_kernels.arguments import DeltaNet, Layout
from latentfuse_kernels.gpu import delta_inputs as inputs
from latentfuse_kernels.gpu.delta_inputs import (
    TAIL,
    WINDOW,
    open_group,
    open_walk,
    own,
    places_of,
    row_of,
    silu,
    snapshot,
    throughout,
)
from latentfuse_kernels.gpu.target import Target, start_next, wait

CHUNK, STRIP_COLUMNS = 16, 32
SHORT_GROUP = 32  # words of walks, up to which rows are taken one at a time


@triton.jit
def _matrix_of(
    snapshots_ptr: tl.tensor, index: tl.tensor, columns: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    first = snapshot(snapshots_ptr, index, K, V) + WINDOW * (2 * K + V)
    return first + tl.arange(0, K)[:, None] * V + columns[None, :]


@triton.jit
def load_matrix(
    snapshots_ptr: tl.tensor, index: tl.tensor, columns: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tl.tensor:
    exists = throughout(index >= 0, tl.arange(0, K)[:, None] + columns[None, :])
    return tl.load(_matrix_of(snapshots_ptr, index, columns, K, V), exists, 0.0)


@triton.jit
def read_line(
    lines_ptr: tl.tensor, row: tl.tensor, inside: tl.tensor, columns: tl.tensor, K: tl.constexpr, V: tl.constexpr
) -> tl.tuple:
    """q, k, those columns of v, the strength and the log of the decay. All are 0 for a row outside its walk."""
    line, in_keys = lines_ptr + own(row, 2 * K + V + TAIL), throughout(inside, tl.arange(0, K))
    q, k = tl.load(line + places_of(0, K, V), in_keys, 0.0), tl.load(line + places_of(1, K, V), in_keys, 0.0)
    v = tl.load(line + 2 * K + columns, throughout(inside, columns), 0.0)
    return q, k, v, tl.load(line + 2 * K + V, inside, 0.0), tl.load(line + 2 * K + V + 1, inside, 0.0)


@triton.jit
def _take_chunk(
    matrix: tl.tensor,
    q: tl.tensor,
    k: tl.tensor,
    v: tl.tensor,
    strength: tl.tensor,
    log_decay: tl.tensor,
    ROWS: tl.constexpr,
) -> tl.tuple:
    """The state after the rows, and their outputs. The rows' corrections u solve (I + overlaps) u = errors."""
    i, j = tl.arange(0, ROWS)[:, None], tl.arange(0, ROWS)[None, :]
    logs = tl.sum(tl.where(j <= i, tl.trans(log_decay), 0.0), 1, keep_dims=True)  # from the chunk's start
    decays = tl.where(j <= i, tl.exp(tl.minimum(logs - tl.trans(logs), 0.0)), 0.0)
    # q and k have unit length, so fp16 holds them as well as tf32 does, in half the registers.
    half_q, half_k = q.to(tl.float16), k.to(tl.float16)
    outputs, shares = tl.exp(logs) * tl.dot(q, matrix), tl.dot(half_q, tl.trans(half_k)) * decays
    errors = (v - tl.exp(logs) * tl.dot(k, matrix)) * strength
    overlaps = tl.where(j < i, tl.dot(half_k, tl.trans(half_k)) * decays * strength, 0.0)
    inverse = tl.where(i == j, 1.0, 0.0) - tl.where(i // 2 == j // 2, overlaps, 0.0)
    for level in tl.static_range(1, 4):  # of the diagonal's blocks, whose size doubles from 2 to 16
        corners = tl.where((i ^ j) >> level == 1, overlaps, 0.0)
        inverse -= tl.dot(tl.dot(inverse, corners), inverse)
    corrections, whole = tl.dot(inverse, errors), tl.min(logs)
    outputs = tl.dot(shares, corrections, outputs)
    return tl.dot(tl.trans(k), corrections * tl.exp(whole - logs), matrix * tl.exp(whole)), outputs


@triton.jit(do_not_specialize=["least", "most"], do_not_specialize_on_alignment=["walks_ptr"])
def _delta(
    lines_ptr: tl.tensor,
    walks_ptr: tl.tensor,
    snapshots_ptr: tl.tensor,
    out_ptr: tl.tensor,
    least: tl.tensor,
    most: tl.tensor,
    K: tl.constexpr,
    V: tl.constexpr,
    STRIP: tl.constexpr,
    ROWS: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    start_next(PDL)
    columns = tl.program_id(2) * STRIP + tl.arange(0, STRIP)
    walks_ptr += wait(PDL)
    for group in range(tl.program_id(1), tl.load(walks_ptr), tl.num_programs(1)):
        at, end = open_group(walks_ptr, group, least, most)
        while at < end:
            walk = open_walk(walks_ptr + at)
            matrix = load_matrix(snapshots_ptr, walk[2], columns, K, V)
            for first in tl.range(0, walk[1], ROWS, num_stages=1):
                entry = first + (tl.zeros((), tl.int32) if ROWS == 1 else tl.arange(0, ROWS)[:, None])
                row, inside = row_of(walk, entry), entry < walk[1]
                q, k, v, strength, log_decay = read_line(lines_ptr, row, inside, columns, K, V)
                if ROWS == 1:
                    matrix *= tl.exp(log_decay)
                    matrix += k[:, None] * ((v - tl.sum(matrix * k[:, None], 0)) * strength)[None, :]
                    out = tl.sum(matrix * q[:, None], 0)
                else:
                    matrix, out = _take_chunk(matrix, q, k, v, strength, log_decay, ROWS)
                tl.store(out_ptr + own(row, V) + columns, out, throughout(inside, columns))
            if walk[3] >= 0:
                tl.store(_matrix_of(snapshots_ptr, walk[3], columns, K, V), matrix)
                tl.debug_barrier()  # the next walk may load it
            at += 3 + walk[1]


@triton.jit
def _delta_norm(
    x_ptr: tl.tensor,
    read_ptr: tl.tensor,
    norm_ptr: tl.tensor,
    eps: tl.tensor,
    out_ptr: tl.tensor,
    WIDTH: tl.constexpr,
    CHANNELS: tl.constexpr,
    HEADS: tl.constexpr,
    V: tl.constexpr,
    PDL: tl.constexpr,
) -> None:
    """For four heads of a row. The gates z follow the convolution's CHANNELS in its projection."""
    start_next(PDL)
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, V)[None, :]
    places = (tl.program_id(1) * 4 + tl.arange(0, 4)[:, None]) * V + columns
    inside, scale = places < HEADS * V, tl.load(norm_ptr + columns).to(tl.float32)
    wait(PDL)
    read = tl.load(read_ptr + row * (HEADS * V) + places, inside, 0.0)
    gate = silu(tl.load(x_ptr + row * WIDTH + CHANNELS + places, inside, 0.0))
    read *= tl.rsqrt(tl.sum(read * read, 1, keep_dims=True) / V + eps)
    tl.store(out_ptr + row * (HEADS * V) + places, read * scale * gate, inside)


def delta(
    projected: Tensor, layer: DeltaNet, snapshots: Tensor, layout: Layout, chunks: bool, target: Target
) -> Tensor:
    shape, norm, (least, most) = layer.shape, layer.norm, inputs.EVERY_GROUP
    read = projected.new_empty(len(projected), shape.heads * shape.value_dim)
    out, strip = torch.empty_like(read, dtype=norm.weight.dtype), min(shape.value_dim, STRIP_COLUMNS)
    chunks = chunks and out.itemsize == 2  # their products round to tf32
    ways = {1: (least, SHORT_GROUP), CHUNK: (SHORT_GROUP, most)} if chunks else {1: (least, most)}
    for rows, groups in ways.items():
        lines = inputs.delta_inputs(projected, layer, snapshots, layout, target, groups, max(rows, 4))
        _delta[(*inputs.grid(shape, len(out)), shape.value_dim // strip)](
            *(lines, layout.walks, snapshots, read, *groups),
            K=shape.key_dim,
            V=shape.value_dim,
            STRIP=strip,
            ROWS=rows,
            num_warps=4 if rows == 1 else 8,
            maxnreg=128 if rows == 1 else 255,
            **target.overlap,
        )
    _delta_norm[len(out), triton.cdiv(shape.heads, 4)](
        *(projected, read, norm.weight, norm.eps, out),
        WIDTH=shape.outputs,
        CHANNELS=shape.channels,
        HEADS=shape.heads,
        V=shape.value_dim,
        **target.overlap,
    )
    return out
