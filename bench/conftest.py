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


@pytest.hookimpl(trylast=True)
def pytest_terminal_summary(terminalreporter, config):
    """The sweep's rows come last, worst first."""
    rows = config.stash.get(TABLE, [])
    for name, found in rows:
        if "gap" not in found:
            terminalreporter.write_line(_lines(name, found))
    if swept := sorted(((found["gap"], name, found) for name, found in rows if "gap" in found), reverse=True):
        terminalreporter.write_line(f"{'gap':>6} {'ms':>9} {'floor ms':>9} {'steps':>6} {'rows':>7}")
    for gap, name, found in swept:
        times = f"{gap:6.2f} {found['ms']:9.1f} {found['floor ms']:9.1f}"
        work = f"{found['peer']:>14}" if "peer" in found else f"{found['steps']:6} {found['rows']:7}"
        terminalreporter.write_line(f"{times} {work}  {name.removeprefix('test_')}")


def _lines(name, found):
    return "\n  ".join([name, *(f"{k}: {v:.4g}" if isinstance(v, float) else f"{k}: {v}" for k, v in found.items())])
