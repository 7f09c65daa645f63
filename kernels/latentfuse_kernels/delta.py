"""Gated DeltaNet in plain, differentiable torch, a row at a time: the specification of its kernels."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from latentfuse_kernels.arguments import WINDOW, DeltaNet, DeltaShape

LENGTH_EPS = 1e-6  # under the root that scales q and k to unit length


def read_walks(words: list[int]) -> Iterator[tuple[int, int, list[int]]]:
    """Each walk of `Layout.walks`: the snapshot that it loads, the one that it saves, and its rows."""
    at, end = words[1], words[1 + words[0]]
    while at < end:
        load, save, count = words[at : at + 3]
        yield load, save, words[at + 3 : (at := at + 3 + count)]


def by_head(channels: Tensor, shape: DeltaShape) -> Tensor:
    """[..., channels] of the convolution to [..., heads, 2K + V]: the q, k and v that each head reads."""
    keys, repeat = shape.key_heads * shape.key_dim, shape.heads // shape.key_heads
    q, k, v = channels.tensor_split([keys, 2 * keys], -1)
    q, k = (it.unflatten(-1, (shape.key_heads, -1)).repeat_interleave(repeat, -2) for it in (q, k))
    return torch.cat([q, k, v.unflatten(-1, (shape.heads, -1))], -1)


def walk(projected: Tensor, layer: DeltaNet, state: Tensor) -> tuple[Tensor, Tensor]:
    """From the projections of a sequence's next rows and its state, to their outputs and the state after them."""
    shape, (window, matrix) = layer.shape, layer.shape.split_state(state)
    inputs, z, b, a = projected.split([shape.channels, shape.heads * shape.value_dim, shape.heads, shape.heads], 1)
    inputs = torch.cat([window.transpose(0, 1), by_head(inputs, shape)])
    taps = by_head(layer.convolution.float().T, shape)
    convolved = F.silu(sum(tap * inputs[at : at + len(projected)] for at, tap in enumerate(taps)))  # type: ignore[arg-type]
    q, k, v = convolved.tensor_split([shape.key_dim, 2 * shape.key_dim], -1)
    q, k = (it * torch.rsqrt(it.square().sum(-1, keepdim=True) + LENGTH_EPS) for it in (q, k))
    decays = torch.exp(-layer.log_rates.float().exp() * F.softplus(a + layer.step_bias.float()))
    outputs = []
    for row in range(len(projected)):
        matrix = matrix * decays[row, :, None, None]
        correction = (v[row] - (matrix * k[row, :, :, None]).sum(1)) * b[row, :, None].sigmoid()
        matrix = matrix + k[row, :, :, None] * correction[:, None]
        outputs.append((matrix * q[row, :, :, None]).sum(1) * shape.key_dim**-0.5)
    normed = F.rms_norm(torch.stack(outputs), [shape.value_dim], layer.norm.weight.float(), layer.norm.eps)
    after = torch.cat([inputs[-WINDOW:].transpose(0, 1).flatten(1), matrix.flatten(1)], 1)
    return normed.flatten(1) * F.silu(z), after


def loaded(snapshots: Tensor, index: int) -> Tensor:
    return snapshots[index] if index >= 0 else snapshots.new_zeros(snapshots.shape[1:])
