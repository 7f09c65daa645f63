"""Each benchmark hands its figures to `figures`. They go into pytest-benchmark's JSON, and are printed at the end."""

import pytest
import torch

from latentfuse.model.checkpoint import choose_device, hardware

TABLE = pytest.StashKey[list]()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture
def figures(benchmark, request):
    """`figures(measure)` calls `measure` once; it times its own contenders and returns a dict of figures."""

    def record(measure):
        found = benchmark.pedantic(measure, rounds=1)
        device = choose_device("cuda" if request.node.get_closest_marker("gpu") else "cpu")
        benchmark.extra_info.update(found, hardware=hardware(device), torch=torch.__version__)
        request.config.stash.setdefault(TABLE, []).append((request.node.name, benchmark.extra_info))
        print(f"\n{_lines(request.node.name, benchmark.extra_info)}", flush=True)

    return record


def pytest_terminal_summary(terminalreporter, config):
    for name, found in config.stash.get(TABLE, []):
        terminalreporter.write_line(_lines(name, found))


def _lines(name, found):
    return "\n  ".join([name, *(f"{k}: {v:.4g}" if isinstance(v, float) else f"{k}: {v}" for k, v in found.items())])
