"""Prints the kernel launches and library calls that an H100 would be given, with no GPU, as text to compare.

    python bench/launches.py > before.txt
    python bench/launches.py | diff before.txt -    # after a change that should leave the GPU's work as it was

An `Engine` runs two layers of a published shape on the GPU's ops, with CPU tensors. No kernel runs, and every token
that it picks is 0. A line holds a Triton kernel's name, grid, arguments and options, or a call to cuBLAS or
FlashAttention. Lines that begin with "graph" are replayed from a CUDA graph. The values in tensors are not shown.
"""

import argparse
import sys
from contextlib import ExitStack, contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from transformers import AutoConfig, AutoModelForCausalLM

import latentfuse_kernels
from latentfuse import Engine
from latentfuse.methods import LTPO

sys.path += [str(Path(__file__).parents[1] / folder) for folder in ("tests", "tests/kernels")]
import no_gpu
import tiny

PRODUCTS = ("mm", "addmm", "bmm", "baddbmm", "_int_mm")


def describe(value):
    if not isinstance(value, torch.Tensor):
        return f"{value:.6g}" if isinstance(value, float) else str(value)
    strides = "" if value.is_contiguous() else f"/{list(value.stride())}"
    return f"{str(value.dtype).removeprefix('torch.')}{list(value.shape)}{strides}".replace(" ", "")


class Recorder(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.lines = []

    def note(self, title, arguments):
        self.lines.append(" ".join([title, *(f"{name}={describe(value)}" for name, value in arguments.items())]))

    def launch(self, kernel, grid, arguments, named):
        given = dict(zip(kernel.arg_names, arguments, strict=False)) | named
        # Triton builds another kernel for a pointer that is not a multiple of 16, unless it is told not to look.
        checked = [it.name for it in kernel.params if not (it.do_not_specialize or it.do_not_specialize_on_alignment)]
        unaligned = [name for name in checked if torch.is_tensor(given[name]) and given[name].data_ptr() % 16]
        ordered = {name: given.pop(name) for name in kernel.arg_names} | dict(sorted(given.items()))
        self.note(f"{kernel.__name__} grid={list(grid)}", ordered | ({"unaligned": unaligned} if unaligned else {}))

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        name, named = op.overloadpacket.__name__, named or {}
        if name not in PRODUCTS and op.namespace != "torch_attn":
            return op(*arguments, **named)
        given = no_gpu.by_name(op, arguments, named)
        self.note(f"{'cuBLAS' if name in PRODUCTS else 'FlashAttention'} {name}", given)
        if name not in PRODUCTS:
            return torch.empty_like(arguments[0]), torch.empty(0), torch.empty(0)
        a, b = [it for it in arguments if torch.is_tensor(it)][-2:]
        return a.new_empty(*a.shape[:-1], b.shape[-1], dtype=given.get("out_dtype"))

    def capture(self, step):
        start = len(self.lines)
        result = step()
        recorded, self.lines[start:] = [f"graph {line}" for line in self.lines[start:]], []
        return lambda: self.lines.extend(recorded) or result


@contextmanager
def imagined_card(capability, recorder):
    """While it is open, an `Engine` on the CPU gets the card's ops, and what they launch goes to `recorder`."""

    def ops_for(device, batch_invariant=False):
        ops = no_gpu.gpu_ops(capability, device, batch_invariant)
        top_k, sample = ops.top_k, ops.sample  # the host reads these results, so they must not be left unset
        ops.top_k = lambda *arguments: tuple(result.zero_() for result in top_k(*arguments))
        ops.sample = lambda *arguments: sample(*arguments).zero_()
        ops.capture = recorder.capture
        return ops

    real = latentfuse_kernels.ops_for
    with ExitStack() as stack, no_gpu.launches_to(recorder.launch), no_gpu.as_on_cuda(recorder):
        for name, module in list(sys.modules.items()):
            if name.startswith("latentfuse") and vars(module).get("ops_for") is real:
                stack.enter_context(patch.object(module, "ops_for", ops_for))
        yield


def constant_model(shape, dtype):
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**shape | {"num_hidden_layers": 2}), dtype=dtype)
    values = {name: torch.tensor(1 / 64, dtype=dtype).expand(it.shape) for name, it in model.state_dict().items()}
    model.load_state_dict(values, assign=True)
    model.tie_weights()
    return model.eval().requires_grad_(False)


def workloads(model, batch_invariant):
    """Yields a title and a function to record. What comes between them is preparation."""

    def new_engine(speculate):
        options = {"kv_tokens": 32768, "speculate": speculate, "batch_invariant": batch_invariant}
        engine = Engine(model, device="cpu", tokenizer=tiny.tokenizer(), **options)
        engine.scheduler.read_late = True  # as on a GPU
        return engine

    engine = new_engine(speculate=False)
    for length in (64, 300, 2000, 5000):
        yield f"prefill of {length} tokens", lambda length=length: engine.prefill(tiny.ids(length, seed=length))
    contexts = [engine.prefill(tiny.ids(64, seed)) for seed in range(256)]
    for count in (1, 8, 256):
        yield f"decode step, batch of {count}", lambda count=count: engine.generate(contexts[:count], 1)
    yield "sampled decode step, batch of 8", lambda: engine.generate(contexts[:8], 1, temperature=0.7, top_p=0.9)
    candidates = tiny.vectors(8, 8, model.config.hidden_size)
    yield "score of 8 candidates of 8 rows", lambda: engine.score(contexts[0], candidates)
    yield "LTPO with one step", lambda: engine.solve(["What is 6 times 7?"], LTPO(steps=1), max_new_tokens=1)
    drafting = tiny.draft_freely(new_engine(speculate=True))
    yield "18 tokens with drafts", lambda: drafting.generate([[0] * 64], 18)


def record(shape, dtype=torch.bfloat16, capability=90):
    """Yields each workload's title and lines."""
    model, recorder = constant_model(shape, dtype), Recorder()
    with imagined_card(capability, recorder):
        for batch_invariant in (False, True):
            for title, work in workloads(model, batch_invariant):
                recorder.lines = []
                work()
                yield f"{title}, batch_invariant={batch_invariant}", recorder.lines.copy()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", choices=no_gpu.SHAPES, default="Qwen3-8B")
    parser.add_argument("--dtype", choices=["bfloat16", "float16", "float32"], default="bfloat16")
    parser.add_argument("--card", type=int, choices=no_gpu.CARDS, default=90, help="a compute capability")
    chosen = parser.parse_args()
    for title, lines in record(no_gpu.SHAPES[chosen.model], getattr(torch, chosen.dtype), chosen.card):
        print(f"# {title}", *lines, "", sep="\n")
