"""What can be checked of the GPU path with no GPU."""

import json
import os
import re
import runpy
import subprocess
import sys
from itertools import product
from pathlib import Path
from unittest.mock import Mock

import no_gpu
import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from latentfuse import Tap
from latentfuse_kernels import Ops

gpu = pytest.importorskip("latentfuse_kernels.gpu")
# The first sample reaches every kernel. The second has each head size and query group, and rows for each tile.
KINDS = ["Qwen3-8B:1,2048", "Qwen3-30B-A3B:1", "Qwen3.5-9B+vocab_size=151936:1"]
TILES = [*KINDS, "Qwen3-8B:32,64,80,128,256", "Qwen2.5-7B-Instruct:16", "gemma-3-12b-it:16"]
INT8, INT8_MODELS = "int8|quantise|embed|add_norm|merge", ["Qwen3-8B:1,2048"]
# What takes the most shared memory: heads of 256, alone and in a group of 32, and the tiles for 128 rows and more.
LARGEST = ["gemma-3-12b-it:600", "gemma-3-12b-it+num_attention_heads=32+num_key_value_heads=1:1"]


def run_script(path, *words):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    return subprocess.check_output([sys.executable, path, *map(str, words)], env=environment, text=True)


def builds_for(*words):
    """It raises if one does not fit its card."""
    printed = run_script(Path(__file__).with_name("compile_for_gpus.py"), *words)
    return [json.loads(line) for line in printed.splitlines()]


@pytest.mark.parametrize(
    ("capability", "models"), [(90, KINDS), (80, TILES), (90, TILES)], ids=["kinds-90", "tiles-80", "tiles-90"]
)
def test_kernels_fit_shared_memory_without_spills(capability, models):
    builds = builds_for("--cards", capability, "--dtypes", "bfloat16", "--models", *models)
    builds += builds_for("--cards", capability, "--dtypes", "int8-default", "--kernels", INT8, "--models", *INT8_MODELS)
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert {build["kernel"] for build in builds} == launched
    assert [build for build in builds if build["stack"] or not build["fits"]] == []
    assert any(build["overlaps"] for build in builds) == (capability == 90)


@pytest.mark.parametrize(
    ("cards", "dtype", "kernels", "models"),
    [
        ([86, 120], "bfloat16", "attend", [*LARGEST, "Phi-3-mini-4k:1"]),
        ([89], "float16", "attend_run|matmul", LARGEST[:1]),
        ([89], "float32", "attend", LARGEST[1:]),
        ([120], "int8-default", "int8", ["Qwen3-8B:2048"]),
        ([100], "int8", "routed", ["Qwen3-30B-A3B:1"]),
        ([100], "bfloat16", "attend|matmul", LARGEST[:1]),
        ([86, 100], "bfloat16", "routed", ["Qwen3-30B-A3B:2048"]),
        ([120], "bfloat16", "rope|add_norm|embed", ["Olmo-3-7B:1", "Phi-4-mini:1", "granite-3.3-8b:1", "SmolLM3-3B:1"]),
    ],
)
def test_the_largest_kernels_fit_the_other_cards(cards, dtype, kernels, models):
    builds = builds_for("--cards", *cards, "--dtypes", dtype, "--kernels", kernels, "--models", *models)
    assert {build["card"] for build in builds} == set(cards)
    assert [build for build in builds if build["overlaps"] or not build["fits"]] == []


@pytest.mark.parametrize("capability", no_gpu.CARDS)
def test_every_products_stages_fit_shared_memory(capability):
    target = no_gpu.gpu_ops(capability, "meta", True).target
    for shape, rows, itemsize in product(no_gpu.SHAPES.values(), [*gpu.BUCKETS, 513, 4096], [2, 4]):
        hidden, inner, dim = shape["hidden_size"], shape.get("intermediate_size", 512), shape["head_dim"]
        q, kv = shape["num_attention_heads"] * dim, shape["num_key_value_heads"] * dim
        for n, k in [
            (q + 2 * kv, hidden),
            (hidden, q),
            (2 * inner, hidden),
            (hidden, inner),
            (shape["vocab_size"], hidden),
        ]:
            for count in {1, gpu.matmul.segments(n, k, target)}:
                tile = gpu.matmul.choose_tile(rows, n, k, count, itemsize, target)
                held = tile.m + tile.stages * tile.n if tile.ahead else tile.stages * (tile.m + tile.n)
                assert held * tile.k * itemsize < target.shared_bytes


def test_the_record_of_launches_shows_each_kind_of_step():
    printed = run_script(Path(__file__).parents[2] / "bench" / "launches.py", "--model", "SmolLM2-360M-Instruct")
    parts = dict(part.removeprefix("# ").split("\n", 1) for part in printed.strip().split("\n\n"))
    for title, lines in parts.items():
        assert "_matmul grid=" in lines and "launch_pdl=True" in lines
        assert "False" in title or ("cuBLAS" not in lines and "FlashAttention" not in lines)
    assert parts["prefill of 2000 tokens, batch_invariant=False"].count("FlashAttention") == 2
    assert parts["prefill of 2000 tokens, batch_invariant=True"].count("_attend_run") == 2
    assert parts["decode step, batch of 256, batch_invariant=False"].count("graph cuBLAS") == 6
    assert "graph _embed grid=[16, 1]" in parts["18 tokens with drafts, batch_invariant=False"]


def test_flash_attn_4_is_not_taken_for_flash_attn_2(tmp_path, monkeypatch):
    installed = runpy.run_path(gpu.flash.__file__)["PACKAGE"]
    (tmp_path / "flash_attn" / "cute").mkdir(parents=True)
    monkeypatch.syspath_prepend(tmp_path)
    assert runpy.run_path(gpu.flash.__file__)["PACKAGE"] == installed


class OnlyViewsAndAllocations(TorchDispatchMode):
    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        assert op.is_view or "empty" in op.__name__, f"{op} reads or writes data inside a captured step"
        return op(*arguments, **(named or {}))


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests run real graphs")
@pytest.mark.parametrize("changes", [{}, {"family": "qwen3_moe", "mlp_only_layers": []}], ids=["dense", "experts"])
def test_a_graphed_step_reads_only_static_buffers_and_never_syncs(monkeypatch, changes):
    """As a CUDA graph does, record a step's launches with their arguments, and replay only those."""
    from triton.runtime.interpreter import GridExecutor

    def capture(step):
        launches = []
        with monkeypatch.context() as patch, OnlyViewsAndAllocations():
            patch.setattr(GridExecutor, "__call__", lambda *arguments, **named: launches.append((arguments, named)))
            result = step()
        captured.append(len(launches))
        return lambda: [[GridExecutor.__call__(*arguments, **named) for arguments, named in launches], result][1]

    ops, captured = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 1, 1 << 17)), []
    monkeypatch.setattr(ops, "capture", capture)
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    model = tiny.model(num_hidden_layers=1, **changes)
    prompts = [tiny.ids(2), tiny.vectors(2, 64), tiny.ids(1, seed=1)]
    engine = tiny.engine(model, speculate=False)
    engine.scheduler.read_late = True
    assert [out.token_ids for out in engine.generate(prompts, 4)] == [tiny.greedy(model, it, 4) for it in prompts]
    assert len(captured) == 2


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests run real graphs")
def test_an_int8_step_quantises_in_the_kernels_that_make_its_activations(monkeypatch):
    def logits(taps):
        return tiny.engine(model, quantize="int8", enforce_eager=True).score([], rows, logits=True, taps=taps).logits

    model = tiny.model(num_hidden_layers=1, num_attention_heads=1, num_key_value_heads=1, vocab_size=64)
    rows, edits = tiny.vectors(1, 2, 64), ([], [Tap.add(0, 10 * tiny.vectors(64, seed=1))])
    native = list(map(logits, edits))
    ops = gpu.GpuOps(torch.device("cpu"), target=gpu.Target(80, 1, 1 << 17))
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    monkeypatch.setattr(gpu, "quantise", apart := Mock(wraps=gpu.quantise))
    monkeypatch.setattr("latentfuse_kernels.gpu.GpuOps.top_k", staticmethod(Ops().top_k))  # which is slow to interpret
    for taps, expected in zip(edits, native, strict=True):  # a tap changes what its kernel had quantised
        assert tiny.error(logits(taps), expected) < 0.02 and apart.call_count == len(taps)
