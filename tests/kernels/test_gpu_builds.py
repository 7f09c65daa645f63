"""What can be checked of the GPU path with no GPU."""

import json
import os
import re
import runpy
import subprocess
import sys
from pathlib import Path

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

gpu = pytest.importorskip("latentfuse_kernels.gpu")
# One shape for each head size, query group and kind of layer, and one count of rows for each tile.
MODELS = ["Qwen3-8B:1,32,64,80,128,256,2048", "Qwen2.5-7B-Instruct:16", "gemma-3-12b-it:16"]


@pytest.mark.parametrize("capability", [80, 90])
def test_kernels_fit_shared_memory_without_spills(capability):
    environment = {name: value for name, value in os.environ.items() if name != "TRITON_INTERPRET"}
    command = [sys.executable, Path(__file__).with_name("compile_for_gpus.py"), str(capability), *MODELS]
    builds = [json.loads(line) for line in subprocess.check_output(command, env=environment).splitlines()]
    sources = "".join(path.read_text() for path in Path(gpu.__file__).parent.glob("*.py"))
    launched = set(re.findall(r"^ +(_\w+)\[", sources, re.MULTILINE))
    assert {build["kernel"] for build in builds} == launched
    assert [build for build in builds if build["stack"] or build["shared"] > build["limit"]] == []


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
def test_a_graphed_step_reads_only_static_buffers_and_never_syncs(monkeypatch):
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
    model, prompts = tiny.model(num_hidden_layers=1), [tiny.ids(2), tiny.vectors(2, 64), tiny.ids(1, seed=1)]
    engine = tiny.engine(model, speculate=False)
    engine.scheduler.read_late = True
    assert [out.token_ids for out in engine.generate(prompts, 4)] == [tiny.greedy(model, it, 4) for it in prompts]
    assert len(captured) == 2
