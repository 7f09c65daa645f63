"""FlashAttention for long runs of prefill: flash-attn 2 if it is installed, else torch's own."""

import inspect
from importlib.util import find_spec
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention.varlen import varlen_attn

from latentfuse_kernels.arguments import Attention

PACKAGE = find_spec("flash_attn_2_cuda") is not None  # flash-attn-4 makes a `flash_attn` too, without this interface
# torch 2.11 takes grouped queries without being told.
_GROUPED: Any = {"enable_gqa": True} if "enable_gqa" in inspect.signature(varlen_attn).parameters else {}


def flash_attention(q: Tensor, layer: Attention, cache: Tensor, slots: Tensor) -> Tensor:
    """[n, heads * D] for the last n rows of the sequence in `slots`."""
    if layer.window:
        slots = slots[-(len(q) + layer.window - 1) :]
    k, v = cache.index_select(2, slots).transpose(1, 2)
    window = (layer.window - 1 if layer.window else -1, 0)
    if PACKAGE:
        from flash_attn import flash_attn_func

        [mixed] = flash_attn_func(q[None], k[None], v[None], softmax_scale=layer.scale, causal=True, window_size=window)
    else:
        q_ends, k_ends = (torch.arange(0, len(t) + 1, len(t), dtype=torch.int32, device=q.device) for t in (q, k))
        mixed = varlen_attn(q, k, v, q_ends, k_ends, len(q), len(k), scale=layer.scale, window_size=window, **_GROUPED)
    return mixed.flatten(1)
