"""Absurd input is refused before it takes memory or time, and the engine goes on."""

import re
import sys
from contextlib import contextmanager

import psutil
import pytest
import tiny
import torch

from latentfuse.methods import LTPO, CoT

pytestmark = pytest.mark.skipif(sys.platform != "linux" or tiny.DEVICE != "cpu", reason="caps the address space")


@contextmanager
def memory_to_spare(size):
    """As `ulimit -v`."""
    process = psutil.Process()
    usual = process.rlimit(psutil.RLIMIT_AS)
    process.rlimit(psutil.RLIMIT_AS, (process.memory_info().vms + size, usual[1]))
    try:
        yield
    finally:
        process.rlimit(psutil.RLIMIT_AS, usual)


@pytest.fixture(scope="module")
def engine():
    engine = tiny.engine()
    engine.gradient("Starts every thread", rows(1, 1))
    return engine


def rows(*shape):
    return torch.zeros(64).expand(*shape, 64)


def test_a_gigabyte_of_text(engine):
    text = "a" * 10**9
    with memory_to_spare(2**29):
        refusals = engine.generate([text], return_exceptions=True)
        refusals += engine.solve([text], LTPO(), return_exceptions=True)
        refusals += engine.solve(["Why?"], CoT(), system=text, return_exceptions=True)
    assert all(re.search(r"1,000,000,... characters exceeds the limit of 1,048,576", str(it)) for it in refusals)


@pytest.mark.parametrize(
    ("call", "named"),
    [
        (lambda engine: engine.prefill(range(10**12)), "1,000,000,000,000 positions exceeds"),
        (lambda engine: engine.prefill(torch.tensor(5).expand(1, 10**10)), "context length of 4,096"),
        (lambda engine: engine.prefill(torch.tensor(5).expand(2, 10**10)), "must be 1-D"),
        (lambda engine: engine.prefill(rows(10**9)), "context length of 4,096"),
        (lambda engine: engine.embed(torch.tensor(5).expand(10**10)), "10,000,000,000 embeddings"),
        (lambda engine: engine.generate([[5]], 10**18), "lower max_new_tokens"),
        (lambda engine: engine.score([5], rows(10**7, 1)), "10,000,000 rows (G * n) but a call takes 1,048,576"),
        (lambda engine: engine.score([5], rows(1, 10**6)), "context length of 4,096"),
        (lambda engine: engine.score([5], rows(1, 1), top_k=10**9), "top_k must be an integer from 1 to 272"),
        (lambda engine: engine.score([5], rows(10**5, 9), logits=True), "logits for 100,000 candidates of 9 rows"),
        (lambda engine: engine.gradient([5], rows(10**5, 9)), "gradients for 100,000 candidates"),
        (lambda engine: engine.gradient([5], rows(9, 4000)), "gradients for 9 candidates"),
        (lambda engine: tiny.engine(kv_tokens=10**9), "kv_tokens=1,000,000,000 would take 476.8 GiB"),
        (lambda engine: tiny.engine(kv_tokens=10**12), "kv_tokens must be"),
    ],
)
def test_refused_by_name(engine, call, named):
    with memory_to_spare(2**29), pytest.raises((ValueError, MemoryError), match=re.escape(named)):
        call(engine)
    assert engine.generate([tiny.ids(5)], 3)[0].token_ids == tiny.greedy(tiny.model(), tiny.ids(5), 3)


def test_the_default_pool_fits_under_ulimit(engine):
    with memory_to_spare(2**29):
        small = tiny.engine(kv_tokens=None)
        assert small.generate([tiny.ids(5)], 3)[0].token_ids == tiny.greedy(tiny.model(), tiny.ids(5), 3)
    assert 2**27 < small.scheduler.runner.kv.nbytes <= 2**28
