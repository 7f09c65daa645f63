"""Recurrent states as a caller holds them, among the keys and values of the other layers.

Where attention has keys and values, a DeltaNet has its convolution's [B, channels, WINDOW] last inputs, in the model's
dtype, and its heads' [B, heads, K, V] matrices, in fp32.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

from latentfuse.model.decoder import Decoder
from latentfuse_kernels.delta import by_head


def with_states(decoder: Decoder, keys_and_values: Sequence[Tensor], snapshots: Tensor) -> list[Tensor]:
    """Each layer's two tensors, in order. The states are copies of `snapshots`, which is [DeltaNets, B, ...]."""
    planes, states, tensors = iter(keys_and_values), iter(snapshots), list[Tensor]()
    for shape in (layer.delta_net for layer in decoder.spec.layers):
        if shape is None:
            tensors += next(planes), next(planes)
            continue
        window, matrix = shape.split_state(next(states))
        q, k, v = window.transpose(2, 3).tensor_split([shape.key_dim, 2 * shape.key_dim], 2)
        sharers = shape.heads // shape.key_heads
        channels = torch.cat([it.flatten(1, 2) for it in (q[:, ::sharers], k[:, ::sharers], v)], 1)
        tensors += channels.to(decoder.weights.dtype), matrix.clone(memory_format=torch.contiguous_format)
    return tensors


def take_states(decoder: Decoder, tensors: Sequence[Tensor], snapshots: Tensor) -> list[Tensor]:
    """The inverse: it fills `snapshots`, with zeros if there are no tensors, and returns the keys and values."""
    states, planes = iter(snapshots if tensors else snapshots.zero_()), list[Tensor]()
    for layer, first, second in zip(decoder.spec.layers, tensors[::2], tensors[1::2], strict=False):
        if layer.delta_net is None:
            planes += first, second
            continue
        window, matrix = layer.delta_net.split_state(next(states))
        window.copy_(by_head(first.transpose(1, 2), layer.delta_net).transpose(1, 2))
        matrix.copy_(second)
    return planes
