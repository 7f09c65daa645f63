"""How large the KV pool is when the caller does not say."""

from contextlib import suppress
from pathlib import Path

import psutil
import torch

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.runtime.scheduler import MAX_OUTPUTS

FULL_CONTEXTS = 256  # more than this many of the model's longest sequences would never be used


def default_kv_tokens(checkpoint: Checkpoint, gpu_memory_utilization: float) -> int:
    spec, device = checkpoint.decoder.spec, checkpoint.device
    token_bytes = len(spec.layers) * 2 * spec.kv_heads * spec.head_dim * checkpoint.dtype.itemsize
    if device.type == "cuda":
        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info(device)
        widest = max(len(layer.gate_up) for layer in checkpoint.decoder.weights.layers)
        # A step's logits (static, sampled from and copied), its activations and its attention scratch.
        workspace = 3 * MAX_OUTPUTS * spec.vocabulary * 4 + checkpoint.ops.step_rows * widest * 8
        workspace += 4 * checkpoint.ops.graph_partials * spec.heads * spec.head_dim * 4
        budget = free - total * (1 - gpu_memory_utilization) - workspace
    else:
        budget = available_host_memory() / 2  # pages are committed only as slots are first used
    if budget < 64 * token_bytes:
        way_out = "raise gpu_memory_utilization, or set kv_tokens" if device.type == "cuda" else "set kv_tokens"
        raise MemoryError(
            f"{max(budget, 0) / 2**20:,.0f} MiB is left on {device} for the KV pool; free some, {way_out}"
        )
    return min(int(budget // token_bytes), FULL_CONTEXTS * spec.context_length)


def available_host_memory() -> int:
    available: int = psutil.virtual_memory().available
    with suppress(OSError, ValueError):  # a container's limit, where there is one
        limit = int(Path("/sys/fs/cgroup/memory.max").read_text())
        return min(available, limit - psutil.Process().memory_info().rss)
    return available
