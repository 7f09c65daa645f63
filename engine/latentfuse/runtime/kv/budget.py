"""How much memory is free, and so how large the KV pool and a request's tensors can be."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

import psutil
import torch

from latentfuse.model.checkpoint import Checkpoint
from latentfuse.model.spec import Spec
from latentfuse.runtime.allowance import free_memory
from latentfuse.runtime.schedule.scheduler import MAX_OUTPUTS

FULL_CONTEXTS = 256  # more than this many of the model's longest sequences would never be used
SMALL = 256 << 20  # bytes that are not worth asking the system about

_sharers = ContextVar("sharers", default=1)


@contextmanager
def shared_among(engines: int) -> Iterator[None]:
    """In here, only an equal share of the host's memory is free: a pool's unused pages look free to other engines."""
    token = _sharers.set(engines)
    try:
        yield
    finally:
        _sharers.reset(token)


def free_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        torch.cuda.empty_cache()
        return torch.cuda.mem_get_info(device)[0]
    process, room = psutil.Process(), [free_memory() // _sharers.get()]
    if psutil.LINUX and (limit := process.rlimit(psutil.RLIMIT_AS)[0]) != psutil.RLIM_INFINITY:  # ulimit -v
        room.append(limit - process.memory_info().vms)
    return max(min(room), 0)


def require_memory(what: str, size: int, device: torch.device, way_out: str) -> None:
    """A host grants more than it has, and kills the process later. A GPU's allocator refuses by itself."""
    if size > SMALL and device.type == "cpu" and size > (free := free_bytes(device)):
        raise MemoryError(f"{what} would take {_gib(size)} but {_gib(free)} is free; {way_out}")


def pool_size(
    checkpoint: Checkpoint, kv_tokens: int | None, gpu_memory_utilization: float, drafter: Spec | None = None
) -> int:
    """The slots that were asked for, if they fit, or else as many as can be spared. A drafter has KV in each too."""
    spec, device = checkpoint.decoder.spec, checkpoint.device
    values = spec.kv_values + (drafter.kv_values if drafter else 0)
    token_bytes, free = values * checkpoint.dtype.itemsize, free_bytes(device)
    if state_slots := spec.state_slots(checkpoint.dtype):
        token_bytes += spec.kv_values * checkpoint.dtype.itemsize  # a slot's share of the snapshots
    least = f"one context's recurrent states need a pool of {state_slots:,} slots ({_mib(state_slots * token_bytes)})"
    if kv_tokens is not None:
        if kv_tokens < state_slots:
            raise ValueError(f"kv_tokens={kv_tokens:,} is too small, as {least}; raise it, or leave it out")
        if kv_tokens * token_bytes > free:
            need = f"kv_tokens={kv_tokens:,} would take {_gib(kv_tokens * token_bytes)} but {_gib(free)} is free"
            raise MemoryError(f"{need} on {device}; lower it, or leave it out")
        return kv_tokens
    budget, way_out = free / 2, "set kv_tokens"  # a host's pages are committed only as slots are first used
    if device.type == "cuda":
        # With experts, a row has an activation and a result for each of those that it chose.
        routings = [layer.routing for layer in spec.layers]
        widest = max(it.chosen * (it.intermediate + spec.hidden) if it else 2 * spec.intermediate for it in routings)
        # A step's logits (static, sampled from and copied), its activations and its attention scratch.
        workspace = (4 if drafter else 3) * MAX_OUTPUTS * spec.vocabulary * 4 + checkpoint.ops.step_rows * widest * 8
        workspace += 4 * checkpoint.ops.graph_partials * spec.heads * spec.head_dim * 4
        budget = free - torch.cuda.mem_get_info(device)[1] * (1 - gpu_memory_utilization) - workspace
        way_out = "raise gpu_memory_utilization, or set kv_tokens"
    if state_slots and budget < state_slots * token_bytes:
        raise MemoryError(f"{_mib(max(budget, 0))} is left on {device}, but {least}; free some, {way_out}")
    if budget < 64 * token_bytes:
        raise MemoryError(f"{_gib(max(budget, 0))} is left on {device} for the KV pool; free some, {way_out}")
    return min(int(budget // token_bytes), FULL_CONTEXTS * max(spec.context_length, state_slots))


def _mib(size: float) -> str:
    return f"{size / 2**20:,.2f} MiB"


def _gib(size: float) -> str:
    return f"{size / 2**30:,.1f} GiB"
