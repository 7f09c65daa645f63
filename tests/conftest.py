"""Engine tests run on the GPU where there is one. Without one, Triton's kernels run in its interpreter."""

import gc
import os
import signal
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"
if "PYTEST_XDIST_WORKER" in os.environ:
    torch.set_num_threads(1)
signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job ignores the Ctrl-C that tests send


def pytest_sessionstart():
    if find_spec("triton"):
        import interpreter

        interpreter.quicken()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    slow = tuple(Path(__file__).with_name("slow.txt").read_text().splitlines())
    for item in items:
        if item.nodeid.startswith(slow):
            item.add_marker("slow")


@pytest.fixture(scope="session", autouse=True)
def lasting_imports():
    """Keeps the collector from searching torch, transformers and the list of tests each time that a test calls it."""
    gc.freeze()
    yield
    gc.unfreeze()


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True)
def restore_threads():
    threads = torch.get_num_threads()
    yield
    if torch.get_num_threads() != threads:
        torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def tiny_checkpoint(tmp_path_factory):
    """The folder of a tiny random Llama with a tokenizer and a chat template."""
    import tiny

    folder = tmp_path_factory.mktemp("tiny-llama")
    tiny.model().save_pretrained(folder)
    tiny.tokenizer().save_pretrained(folder)
    return str(folder)
