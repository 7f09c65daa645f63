"""Compiles the kernels that steps of the published shapes launch, with no GPU, and prints what each needs.

Run as `python compile_for_gpus.py CAPABILITY MODEL...`, in a process without Triton's interpreter.
"""

import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from latentfuse_kernels.arguments import Attention, Draws, Layout, Norm, Plan
from latentfuse_kernels.gpu import BUCKETS, GpuOps, Target

TARGETS = {80: Target(80, 108, 166_912), 90: Target(90, 132, 232_448)}
SHAPES = json.loads((Path(__file__).parents[2] / "bench" / "shapes.json").read_text())


def launch_everything(ops, shape, rows, dtype=torch.bfloat16):
    def empty(*size, dtype=dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    hidden, inner, dim, kind = shape["hidden_size"], shape["intermediate_size"], shape["head_dim"], shape["model_type"]
    heads, kv_heads, gemma = shape["num_attention_heads"], shape["num_key_value_heads"], kind == "gemma3_text"
    width, ints, reals = (heads + 2 * kv_heads) * dim, empty(rows, dtype=torch.int32), empty(rows, dtype=torch.float32)
    norm, head_norm = Norm(empty(hidden), 1e-6), Norm(empty(dim), 1e-6) if gemma or kind == "qwen3" else None
    weights = empty(width, hidden), empty(width) if kind == "qwen2" else None, head_norm, head_norm
    plan = Plan(partials=4096, long_runs=((0, rows, 0, rows),) if rows > BUCKETS[-1] else ())
    layout, cache = Layout(*[ints] * 5, plan, ints), empty(2, kv_heads, 1000, dim)
    table = empty(shape["vocab_size"], hidden)

    residual = ops.embed(ints, table, 2.0, reals)
    x = ops.norm(residual, norm)
    for window in {None, shape.get("sliding_window")}:
        layer = Attention(*weights, empty(4096, dim, dtype=torch.float32), heads, kv_heads, dim, 0.1, window)
        mixed = ops.attention(ops.qkv(x, layer, cache, layout), layer, cache, layout)
    ops.add_norm(mixed, empty(hidden, heads * dim), norm if gemma else None, residual, norm)
    gated = ops.gated(x, empty(2 * inner, hidden), "gelu_tanh" if gemma else "silu")
    ops.add_norm(gated, empty(hidden, inner), norm if gemma else None, residual, norm)
    logits = ops.logits(x, ints[: BUCKETS[-1]], table)
    ops.top_k(logits, 10)
    ops.sample(logits, Draws(empty(rows, dtype=torch.int64), ints, reals, ints, reals))
    ops.update(ops.perturb(residual, 1.0, 2**40, 0, 8)[0], reals, 2**40, 0)


def main(capability, models):
    target = GPUTarget("cuda", capability, 32)
    backend, seen = make_backend(target), set()

    def compile_instead(kernel, *arguments, grid, warmup, **named):
        """Specialises the arguments as a launch would."""
        bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *arguments, **named
        )
        options, signature, constants, attributes = kernel._pack_args(backend, named, bound, specialisation, options)
        if (key := (kernel.__name__, str(specialisation), str(options))) in seen:
            return
        seen.add(key)
        built = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
            Path(file.name).write_bytes(built.asm["cubin"])
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
        registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
        needs = {"shared": built.metadata.shared, "registers": registers, "stack": stack}
        blocks = {name: value for name, value in named.items() if name.isupper()}
        print(json.dumps({"kernel": kernel.__name__, **needs, "limit": TARGETS[capability].shared_bytes, **blocks}))

    JITFunction.run = compile_instead
    ops = GpuOps(torch.device("meta"), True, TARGETS[capability])
    for model in models:
        name, _, rows = model.partition(":")
        for count in map(int, rows.split(",")) if rows else (*BUCKETS, 2048):
            launch_everything(ops, SHAPES[name], count)


if __name__ == "__main__":
    main(int(sys.argv[1]), sys.argv[2:] or SHAPES)
