"""The least time that the machine needs for the rows that an engine really computed."""

import ctypes
import subprocess
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache, partial
from tempfile import TemporaryDirectory
from typing import Any
from unittest.mock import patch

import numpy as np
import torch
from measure import gpu_ceilings, race, seconds

from latentfuse.model.decoder import Decoder
from latentfuse.model.experts import Experts
from latentfuse.runtime.execute.gradient import GradientRunner
from latentfuse.runtime.execute.runner import Runner
from latentfuse.runtime.execute.walks import NONE
from latentfuse_kernels import ops_for
from latentfuse_kernels.cpu import instruction_sets

PROBES = r"""
#include <omp.h>
void read_all(const char* memory, long bytes) {  // as four streams a thread: one alone is slower
    #pragma omp parallel
    {
        long strip = bytes / omp_get_num_threads() / 4;
        const volatile char* own = memory + omp_get_thread_num() * 4 * strip;
        for (long i = 0; i < strip; i += 64) own[i], own[i + strip], own[i + 2 * strip], own[i + 3 * strip];
    }
}
#define PROBE(op, reg) void op##_##reg(long turns) { _Pragma("omp parallel") { __asm__("vzeroall"); \
    for (long i = 0; i < turns; ++i) __asm__ volatile( \
        ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" #op " %" #reg "14, %" #reg "15, %" #reg "\\n\n.endr"); } }
PROBE(vfmadd231ps, ymm) PROBE(vpmaddwd, ymm) PROBE(vfmadd231ps, zmm) PROBE(vdpbf16ps, zmm) PROBE(vpdpbusd, zmm)
"""
# The operations in one instruction. Without VNNI, exact sums of int8 are as slow as those of int16.
OPERATIONS = {"vfmadd231ps_ymm": 16, "vpmaddwd_ymm": 32}
OPERATIONS |= {"vfmadd231ps_zmm": 32, "vdpbf16ps_zmm": 64, "vpdpbusd_zmm": 128}
TURNS = 1_000_000


@cache
def _probes() -> tuple[ctypes.CDLL, torch.Tensor]:
    with TemporaryDirectory() as folder:
        command = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", "-xc", "-", "-o", f"{folder}/probes.so"]
        subprocess.run(command, input=PROBES, text=True, check=True)
        memory = ops_for(cpu := torch.device("cpu")).allocate([1 << 29], torch.uint8, cpu)
        return ctypes.CDLL(command[-1]), memory.fill_(1)


def ceilings(device: str, dtype: torch.dtype) -> tuple[float, float]:
    """Bytes and operations a second. An x86 CPU's are measured anew each time, as its neighbours change them."""
    if device == "cuda":
        return gpu_ceilings(dtype)
    (probes, memory), wide = _probes(), "avx512-bf16" in instruction_sets()
    probe = {torch.bfloat16: "vdpbf16ps_zmm", torch.int8: "vpdpbusd_zmm"}.get(dtype, "vfmadd231ps_zmm")
    probe = probe if wide else "vpmaddwd_ymm" if dtype == torch.int8 else "vfmadd231ps_ymm"
    read = partial(probes.read_all, ctypes.c_void_p(memory.data_ptr()), ctypes.c_long(memory.nbytes))
    times = race({"read": read, "multiply": partial(probes[probe], ctypes.c_long(TURNS))}, rounds=3, warm_up=False)
    return memory.nbytes / times["read"], torch.get_num_threads() * TURNS * 14 * OPERATIONS[probe] / times["multiply"]


def step_work(
    decoder: Decoder, positions: Any, shared: Any, outputs: int, walks: Any = ()
) -> list[tuple[float, float]]:
    """The bytes and operations of a step's layers, head and attention. Keys shared with the row before are free.

    Experts are left to `experts_work`, since their bytes depend on which ones the rows chose. Recurrent states are
    read once from each snapshot, and written once to each.
    """
    spec, head, seen = decoder.spec, decoder.weights.head, np.array(positions) + 1
    mlps, size = [layer.mlp for layer in decoder.weights.layers], decoder.weights.dtype.itemsize
    routed = sum(it.router.chosen * it.expert_bytes for it in mlps if isinstance(it, Experts))
    body = decoder.weights.step_bytes - head.nbytes - routed
    keys = np.minimum(seen, np.array([[it.window or spec.context_length] for it in decoder.weights.attentions]))
    state = np.prod(spec.state_shape)
    snapshots = len({it.load for it in walks} - {NONE}) + len({it.save for it in walks} - {NONE})
    fresh = np.minimum(keys, seen - shared).sum()
    attention = 2 * fresh * spec.kv_heads * spec.head_dim * size, 4 * keys.sum() * spec.heads * spec.head_dim
    return [
        (body, 2 * len(seen) * body / head.data.itemsize),
        (head.nbytes * bool(outputs), 2 * outputs * len(head) * head.inputs),
        attention,
        (4 * snapshots * state, 7 * len(seen) * state),
    ]


def experts_work(work: Callable[[], Any], runner: Runner) -> list[tuple[float, float]]:
    """Runs `work` uncaptured, to see its steps' routes. A product counts each expert that the rows chose, once."""
    original, parts = runner.ops.routed, []

    def routed(x, weight, routes, *rest):
        share = weight.nbytes / routes.expert_count
        operations = 2 * int(routes.starts[-1]) * share / weight.data.itemsize
        parts.append((int(routes.starts.diff().count_nonzero()) * share, operations))
        return original(x, weight, routes, *rest)

    with patch.object(runner.ops, "routed", routed), patch.object(runner, "graph_rows", 0):
        work()
    return parts


@contextmanager
def _metered(device: str) -> Iterator[list[tuple[int, Callable[[], list[tuple[float, float]]]]]]:
    """Lists the rows and the work of each step, each gradient's passes, and each product with the head outside them."""
    passes, depth = [], 0

    def watch(owner: Any, name: str, note: Callable[..., Any]) -> Any:
        def watched(*given: Any, **named: Any) -> Any:
            nonlocal depth
            passes.extend([] if depth else note(*given))
            depth += 1
            try:
                return original(*given, **named)
            finally:
                depth -= 1

        original = getattr(owner, name)
        return patch.object(owner, name, watched)

    def step(runner, batch, *_):
        rows = batch.positions, batch.shared, len(batch.outputs), batch.walks
        return [(len(batch), partial(step_work, runner.decoder, *rows))]

    def forward_and_back(gradients, batch, *_):
        return 2 * step(gradients.runner, batch)

    def head(_ops, _x, rows, weight):
        return [(0, lambda: [(weight.nbytes, 2 * len(rows) * len(weight) * weight.inputs)])]

    def back(ops, x, weight):
        return head(ops, x, x, weight)

    ops = type(ops_for(torch.empty(0, device=device).device))
    with (
        watch(Runner, "run", step),
        watch(GradientRunner, "run", forward_and_back),
        watch(ops, "logits", head),
        watch(ops, "back_project", back),
    ):
        yield passes


def beside_floor(
    work: Callable[[], Any], device: str, dtype: torch.dtype = torch.bfloat16, routing: Runner | None = None
) -> dict[str, float]:
    """The median of up to five runs, as many as fit in a second. The first is left out if there is time for more.

    For a model with experts, `routing` is the runner that `work` uses.
    """
    before, runs = ceilings(device, dtype), []
    # A GPU's first run compiles, and says nothing of the second's length.
    while len(runs) < 1 + (device == "cuda") or (len(runs) < 6 and sum(runs) < (0.2 if device == "cuda" else 0.7)):
        with _metered(device) as passes:
            runs.append(seconds(work))
    took, rates = float(np.median(runs[1:] or runs)), np.mean([before, ceilings(device, dtype)], 0)
    routed = experts_work(work, routing) if routing else []
    floor = float((np.array([part for _, parts in passes for part in parts()] + routed) / rates).max(1).sum())
    counts = {"steps": sum(rows > 0 for rows, _ in passes), "rows": sum(rows for rows, _ in passes)}
    machine = {"GB/s": rates[0] / 1e9, "GFLOP/s": rates[1] / 1e9}
    return {"gap": took / floor, "ms": 1e3 * took, "floor ms": 1e3 * floor, **counts, **machine}
