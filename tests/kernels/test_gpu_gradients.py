"""What can be checked of the GPU's gradients with no GPU."""

import json
from pathlib import Path

import pytest
import tiny
import torch

from latentfuse import Tap

gpu = pytest.importorskip("latentfuse_kernels.gpu")

from compile_gradients_for_gpus import KERNELS  # noqa: E402
from test_gpu_builds import OnlyViewsAndAllocations, run_script  # noqa: E402


@pytest.mark.parametrize(
    "words",
    [
        "90 bfloat16 Qwen3.5-9B:9",
        "120 float16 OLMo-2-1124-7B+head_dim=256:64",
    ],
)
def test_the_backward_kernels_fit_without_spills(words):
    printed = run_script(Path(__file__).with_name("compile_gradients_for_gpus.py"), *words.split())
    builds = [json.loads(line) for line in printed.splitlines()]
    hybrid = set() if "Qwen3.5" in words else {"_back_delta", "_back_delta_inputs", "_back_convolve"}
    assert {build["kernel"] for build in builds} == KERNELS - hybrid
    assert [build for build in builds if build["stack"] or not build["fits"]] == []


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests run real graphs")
def test_both_passes_are_graphs_that_later_requests_replay(monkeypatch):
    """As a CUDA graph does, record each pass's launches with their arguments, and replay only those."""
    from triton.runtime.interpreter import GridExecutor

    def capture(_, step):
        graphs.append(launches := [])
        with monkeypatch.context() as patch, OnlyViewsAndAllocations():
            patch.setattr(GridExecutor, "__call__", lambda *given, **named: launches.append((given, named)))
            result = step()
        return lambda: [[GridExecutor.__call__(*given, **named) for given, named in launches], result][1]

    def request(model, seed):
        rows, taps = tiny.vectors(1, 2 - seed % 2, 64, seed=seed), [Tap.replace(0, tiny.vectors(64, seed=seed), 0)]
        taps = [*taps[: 1 - seed % 2], Tap.read(0)]
        return model.gradient([], rows, lambda it: it.confidence + it.readings[0].sin().sum(), taps=taps)

    def together(engine, seeds):
        return engine.run(lambda model: model.gather(request(model, seed) for seed in seeds))

    model, graphs = tiny.model("olmo2", num_hidden_layers=1, num_attention_heads=2, num_key_value_heads=1), []
    native, ops = tiny.engine(model), gpu.GpuOps(torch.device("cpu"), True, gpu.Target(80, 1, 1 << 17))
    monkeypatch.setattr(gpu.GpuOps, "capture", capture)
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    engine = tiny.engine(model)
    for seeds in (0, 1), (3, 2):  # three rows, and one of padding
        for found, expected in zip(together(engine, seeds), together(native, seeds), strict=True):
            assert max(map(tiny.error, found, expected)) < 1e-4
    assert len(graphs) == 2
