"""The CPU kernels at SmolLM2's shapes, on random bf16 weights, beside this machine's ceilings and llama.cpp."""

import ctypes
import subprocess
from functools import lru_cache

import pytest
import torch
from measure import race, random_ids

from latentfuse_kernels.arguments import Attention, Draws, Layout, Norm
from latentfuse_kernels.cpu import CpuOps, instruction_sets

SIZES = {"360M": (32, 960, 2560, 15, 5), "1.7B": (24, 2048, 8192, 32, 32)}  # layers, hidden, MLP, heads, KV heads
VOCABULARY, HEAD_DIM, CPU = 49152, 64, torch.device("cpu")
# Sequences, the rows of each, and the tokens before them. Prefill wants the last row's logits only.
STEPS = {
    **{f"{rows} rows": (1, rows, 128) for rows in (1, 2, 4, 6, 9, 16)},
    "1 row after 4096": (1, 1, 4096),
    "64 sequences": (64, 1, 128),
    "prefill 512": (1, 512, 0),
}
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
#define REPEAT(op, reg) _Pragma("omp parallel") for (long i = 0; i < turns; ++i) __asm__ volatile( \
    ".irp n,0,1,2,3,4,5,6,7,8,9,10,11,12,13\n" op " %" reg "14, %" reg "15, %" reg "\\n\n.endr")
void avx2(long turns) { __asm__("vzeroall"); REPEAT("vfmadd231ps", "ymm"); }
void avx512_bf16(long turns) { __asm__("vzeroall"); REPEAT("vdpbf16ps", "zmm"); }
"""
OPERATIONS = {"avx2": 16, "avx512-bf16": 64}  # in one of the probe's instructions

every_size = pytest.mark.parametrize("size", SIZES, scope="module")


@pytest.fixture(scope="session")
def probes(tmp_path_factory):
    library = tmp_path_factory.mktemp("probes") / "probes.so"
    command = ["cc", "-O2", "-fopenmp", "-shared", "-fPIC", "-xc", "-", "-o", library]
    subprocess.run(command, input=PROBES, text=True, check=True)
    return ctypes.CDLL(str(library))


class Model:
    def __init__(self, size):
        self.depth, hidden, mlp, heads, self.kv_heads = SIZES[size]
        shapes = [((heads + 2 * self.kv_heads) * HEAD_DIM, hidden), (hidden, hidden), (2 * mlp, hidden), (hidden, mlp)]
        shapes = [*shapes * self.depth, (VOCABULARY, hidden)]
        self.memory = random_memory([sum(rows * columns for rows, columns in shapes)])
        parts = self.memory.split([rows * columns for rows, columns in shapes])
        *weights, self.table = (part.view(shape) for part, shape in zip(parts, shapes, strict=True))
        self.norm, rotation = Norm(torch.ones(hidden).bfloat16(), 1e-5), torch.rand(8192, HEAD_DIM)
        self.layers = [
            (Attention(qkv, None, None, None, rotation, heads, self.kv_heads, HEAD_DIM, 0.125, None), *others)
            for qkv, *others in (weights[first : first + 4] for first in range(0, len(weights), 4))
        ]

    def step(self, ops, sequences, rows, before):
        """A function that runs the step, with the bytes that it must read and the operations that it must do."""
        count, length = sequences * rows, before + rows
        caches = random_memory([self.depth, 2, self.kv_heads, sequences * length, HEAD_DIM])
        positions = torch.arange(before, length).repeat(sequences).int()
        starts = (torch.arange(sequences) * length).repeat_interleave(rows).int()
        table = torch.arange(sequences * length).int()
        layout = Layout(positions, starts + positions, starts, positions * (positions > before), table)
        tokens, vectors = torch.tensor(random_ids(count)).int(), torch.zeros(0)
        picks = torch.arange(0 if before else count - 1, count).int()

        def run():
            residual = ops.embed(tokens, self.table, 1.0, vectors)
            x = ops.norm(residual, self.norm)
            for (layer, output, gate_up, down), cache in zip(self.layers, caches, strict=True):
                x = ops.attention(ops.qkv(x, layer, cache, layout), layer, cache, layout)
                x, residual = ops.add_norm(x, output, None, residual, self.norm)
                x, residual = ops.add_norm(ops.gated(x, gate_up, "silu"), down, None, residual, self.norm)
            return ops.logits(x, picks, self.table)

        products = count * (self.memory.numel() - self.table.numel()) + len(picks) * self.table.numel()
        products += int((positions + 1).sum()) * self.depth * 2 * self.table.shape[1]
        return run, self.memory.nbytes + caches.nbytes, 2 * products


def random_memory(shape):
    memory, noise = CpuOps().allocate(shape, torch.bfloat16, CPU), (torch.randn(1 << 20) / 50).bfloat16()
    for part in memory.view(-1).split(len(noise)):
        part.copy_(noise[: len(part)])
    return memory


model_of = lru_cache(1)(Model)


def as_run(ops, run, sequences, rows, _before):
    """As the engine runs a step of this size."""
    return ops.capture(run) if sequences * rows <= ops.graph_rows else run


@every_size
@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize("isa", [isa for isa in instruction_sets() if isa in OPERATIONS])
def test_step_beside_the_ceilings(figures, probes, size, isa, step):
    ops, model, turns = CpuOps(isa), model_of(size), 3_000_000
    run, read, operations = model.step(ops, *STEPS[step])
    address, length = ctypes.c_void_p(model.memory.data_ptr()), ctypes.c_long(model.memory.nbytes)
    contenders = {
        "step": as_run(ops, run, *STEPS[step]),
        "read": lambda: probes.read_all(address, length),
        "multiply": lambda: probes[isa.replace("-", "_")](ctypes.c_long(turns)),
    }

    def measure():
        times = race(contenders, rounds=1 if operations > 1e12 else 3 if operations > 3e10 else 7)
        bandwidth = model.memory.nbytes / times["read"]
        peak = torch.get_num_threads() * turns * 14 * OPERATIONS[isa] / times["multiply"]
        return {
            "ms": 1e3 * times["step"],
            "bandwidth_gb_s": bandwidth / 1e9,
            "share_of_bandwidth": read / bandwidth / times["step"],
            "peak_gflop_s": peak / 1e9,
            "share_of_peak": operations / peak / times["step"],
        }

    figures(measure)


@every_size
@pytest.mark.parametrize("step", ["1 rows", "9 rows", "1 row after 4096", "64 sequences", "prefill 512"])
def test_step_beside_llama_cpp(figures, size, step):
    pytest.importorskip("llama_cpp")
    from llama_cpp_peer import LlamaCpp

    ops, (sequences, rows, before) = CpuOps(), STEPS[step]
    if before > 1000 and size != "360M":
        pytest.skip("llama.cpp would spend minutes filling its cache")
    ids = random_ids(before or rows)
    contenders = {"ours": as_run(ops, model_of(size).step(ops, *STEPS[step])[0], *STEPS[step])}
    for flash in (True, False):
        peer = LlamaCpp(f"HuggingFaceTB/SmolLM2-{size}-Instruct", sequences, before + rows, flash)
        contenders[f"flash {flash}"] = peer.decode_step(ids, rows) if before else lambda peer=peer: peer.prefill(ids)

    def measure():
        times = race(contenders, rounds=7 if sequences * rows < 64 else 3 if before else 1)
        speedup = min(times["flash True"], times["flash False"]) / times["ours"]
        return {"speedup": speedup, **{f"{name} ms": 1e3 * time for name, time in times.items()}}

    figures(measure)


@pytest.mark.parametrize("isa", instruction_sets())
def test_work_around_a_step(figures, isa):
    ops, rows = CpuOps(isa), 16
    logits, latents, ones = 3 * torch.randn(rows, VOCABULARY), torch.randn(8, 960), torch.ones(rows)
    draws = Draws(torch.arange(rows), ones.int(), 0.7 * ones, 0 * ones.int(), 0.95 * ones)
    run = model_of("360M").step(ops, 1, rows, 128)[0]
    contenders = {
        "top 8 of 16 rows": lambda: ops.top_k(logits, 8),
        "top-p sample of 16 rows": lambda: ops.sample(logits, draws),
        "8 perturbations of 8 x 960": lambda: ops.perturb(latents, 1.0, 1, 0, 8),
        "capture of 32 layers": lambda: ops.capture(run),
    }
    figures(lambda: {f"{name} ms": 1e3 * time for name, time in race(contenders, rounds=21).items()})
