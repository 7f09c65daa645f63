"""Compiles the kernels that steps of the published shapes launch, with no GPU, and prints what each needs.

Run it in a process without Triton's interpreter. It exits with 1 if a kernel does not fit its card.

    python compile_for_gpus.py                                    # everything, which takes hours
    python compile_for_gpus.py --cards 86 --dtypes float32 --models Qwen3-8B:1,600 --kernels _matmul
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from itertools import product
from pathlib import Path

import numpy as np
import torch
import triton
from no_gpu import CARDS, SHAPES, gpu_ops, launches_to
from transformers import AutoConfig
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from latentfuse.model.blocks import build_weights
from latentfuse.model.decoder import Decoder
from latentfuse.model.experts import Experts
from latentfuse.model.mixers import mix
from latentfuse.model.spec import read_spec
from latentfuse_kernels.arguments import DeltaNet, Draws, Layout
from latentfuse_kernels.gpu import BUCKETS, drafts
from latentfuse_kernels.gpu.checksum import checksums
from latentfuse_kernels.gpu.delta import delta
from latentfuse_kernels.matrix import Matrix, PackedMatrix

TENSOR_MEMORY_COLUMNS = 512  # on sm_100, whose tensor cores keep their sums there


def meta_decoder(shape, dtype, store=lambda matrix, _: Matrix(matrix)):
    """Six layers, which hold every kind that a family has, with no memory behind their weights."""

    def take(shapes):
        return torch.cat([torch.empty(size, dtype=dtype, device="meta") for size in shapes.values()])

    spec = read_spec(AutoConfig.for_model(**shape | {"num_hidden_layers": 6}), torch.device("meta"))
    return Decoder(spec, build_weights(spec, take, True, store))


def meta_int8(matrix, parts):
    data = matrix.new_empty(len(matrix), matrix.shape[1] // 4, 1, 4, dtype=torch.int8)
    like = {"shape": matrix.shape, "part": len(matrix) // parts, "source_dtype": matrix.dtype, "source_signs": b""}
    return PackedMatrix(data, units=matrix.new_empty(len(matrix), dtype=torch.float32), **like)


def launch_everything(ops, decoder, rows):
    def empty(*size, dtype=decoder.weights.dtype):
        return torch.empty(size, dtype=dtype, device="meta")

    def attend(index, layer, x):
        plan = ops.plan(positions, 0 * positions, positions, weights.attentions[0], captured=rows <= BUCKETS[-1])
        layout = Layout(*[ints] * 5, plan, empty(len(plan.words), dtype=torch.int32), walks=ints)
        if isinstance(layer, DeltaNet):  # with chunks too, which a batch-invariant step never takes
            delta(empty(rows, layer.shape.outputs, dtype=torch.float32), layer, reals, layout, True, ops.target)
        return mix(ops, x, layer, reals if isinstance(layer, DeltaNet) else cache, layout)

    spec, weights, norm = decoder.spec, decoder.weights, decoder.weights.layers[0].attention_norm
    ints, reals = empty(rows, dtype=torch.int32), empty(rows, dtype=torch.float32)
    cache, positions = empty(2, spec.kv_heads, 1000, spec.head_dim), np.arange(rows, dtype=np.int32)
    residual = ops.embed(ints, weights.embedding, reals, spec.input_scale)
    x = decoder.forward(residual, ops, attend)
    if isinstance(experts := weights.layers[-1].mlp, Experts):
        routes = ops.route(x, experts.router, ints)
        ops.back_route(residual, ops.back_routed(residual, experts.down, routes), routes)
    ops.tap(residual, ints, reals, True, norm, x)
    ops.tap(x, ints, reals, False, None, x)
    logits = ops.logits(x, ints[: BUCKETS[-1]], weights.head)
    ops.top_k(logits, 10)
    ops.softmax(logits, 0.6)
    ops.sample(logits, Draws(empty(rows, dtype=torch.int64), ints, reals, ints, reals))
    ops.update(ops.perturb(residual, 1.0, 2**40, 0, 8)[0], reals, 2**40, 0)
    drafts.rehearse(drafts.Ngrams([1], [False], ints))
    checksums([torch.empty(size, dtype=weights.dtype) for size in (spec.hidden, 3)])  # not meta, as it reads the sums


def needs(built):
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        Path(file.name).write_bytes(built.asm["cubin"])
        usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    registers, stack = map(int, re.search(r"REG:(\d+) STACK:(\d+)", usage).groups())
    return {
        "shared": built.metadata.shared,
        "tensor_memory": built.metadata.tmem_size or 0,
        "registers": registers,
        "stack": stack,
        "overlaps": built.metadata.launch_pdl or bool(re.search("griddepcontrol|cp.async.bulk", built.asm["ptx"])),
    }


def compile_steps(capability, dtype, models, kernels):
    """Prints a line for each build, and returns whether they all fit."""
    target = GPUTarget("cuda", capability, 32)
    backend, ops, fitting = make_backend(target), gpu_ops(capability, "meta", dtype != "int8-default"), {}
    if in_int8 := dtype.startswith("int8"):
        ops.store(torch.ones(1, 1), 1, "int8")

    def compile_instead(kernel, grid, arguments, named):
        """Specialises the arguments as a launch would."""
        bound, specialisation, options = create_function_from_signature(kernel.signature, kernel.params, backend)(
            *arguments, **named
        )
        options, signature, constants, attributes = kernel._pack_args(backend, named, bound, specialisation, options)
        key = kernel.__name__, str(specialisation), str(options)
        if key in fitting or not re.search(kernels, kernel.__name__):
            return
        used = needs(triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__))
        fitting[key] = used["shared"] <= ops.target.shared_bytes and used["tensor_memory"] <= TENSOR_MEMORY_COLUMNS
        build = {"kernel": kernel.__name__, "card": capability, "dtype": dtype, "fits": fitting[key]}
        print(json.dumps(build | used | named, default=str), flush=True)

    with launches_to(compile_instead):
        for model in models:
            name, _, rows = model.partition(":")
            name, *changes = name.split("+")
            shape = SHAPES[name] | {key: int(value) for key, value in (change.split("=") for change in changes)}
            decoder = (
                meta_decoder(shape, torch.bfloat16, meta_int8)
                if in_int8
                else meta_decoder(shape, getattr(torch, dtype))
            )
            for count in map(int, rows.split(",")) if rows else (*BUCKETS, 2048):
                launch_everything(ops, decoder, count)
    return all(fitting.values())


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--cards", nargs="+", type=int, choices=CARDS, default=CARDS, help="compute capabilities")
    parser.add_argument("--dtypes", nargs="+", default=["bfloat16", "float16", "float32", "int8", "int8-default"])
    parser.add_argument("--models", nargs="+", default=SHAPES, help="NAME[+CONFIG_KEY=VALUE...][:ROWS,ROWS...]")
    parser.add_argument("--kernels", default="", help="a regular expression for the names of those to compile")
    chosen = parser.parse_args()
    fits = [compile_steps(*pair, chosen.models, chosen.kernels) for pair in product(chosen.cards, chosen.dtypes)]
    sys.exit(not all(fits))
