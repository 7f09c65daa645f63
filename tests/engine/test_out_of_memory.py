"""Running out of memory costs at most the requests that cannot run, and never the engine."""

import errno

import pytest
import tiny
import torch

PROMPTS = [tiny.ids(20, seed) for seed in range(5)]
ERRORS = [
    torch.OutOfMemoryError("CUDA out of memory"),
    RuntimeError("DefaultCPUAllocator: can't allocate memory"),
    OSError(errno.ENOMEM, "Cannot allocate memory"),
    MemoryError(),
]


def expected(prompts, count=12):
    return [tiny.greedy(tiny.model(), prompt, count, ()) for prompt in prompts]


def fail_steps(engine, when, error=ERRORS[0]):
    run = engine.scheduler.runner.run

    def limited(batch, previous):
        if when(batch):
            raise error
        return run(batch, previous)

    engine.scheduler.runner.run = limited


@pytest.mark.parametrize("error", ERRORS, ids=lambda error: type(error).__name__)
def test_a_step_is_tried_smaller(error):
    engine = tiny.engine()
    fail_steps(engine, lambda batch: len(batch) > 3, error)
    assert [output.token_ids for output in engine.generate(PROMPTS, 12, stop_ids=[])] == expected(PROMPTS)


def test_a_request_that_can_never_run_fails_alone():
    engine = tiny.engine()
    fail_steps(engine, lambda batch: max(batch.positions) > 50)
    *before, failed, after = engine.generate(
        [*PROMPTS, tiny.ids(60), PROMPTS[0]], 12, stop_ids=[], return_exceptions=True
    )
    assert isinstance(failed, MemoryError) and "one row" in str(failed)
    assert [output.token_ids for output in [*before, after]] == expected([*PROMPTS, PROMPTS[0]])
    assert engine.kv_tokens_used == 0


def test_a_pool_that_was_lent_comes_back_as_far_as_memory_does(monkeypatch):
    engine, most = tiny.engine(kv_tokens=200), [0]
    kept, ops = engine.prefill(PROMPTS[0]), engine.checkpoint.ops
    allocate = ops.allocate

    def limited(shape, *rest):
        if shape[3] > most[0]:
            raise ERRORS[0]
        return allocate(shape, *rest)

    monkeypatch.setattr(ops, "allocate", limited)
    monkeypatch.setattr("gc.collect", lambda: 0)
    engine.scheduler.drop_kv()
    engine.scheduler.runner.release_pool()
    with pytest.raises(MemoryError):
        engine.generate([kept], 12)
    most[0] = 100
    fits, too_long = engine.generate([kept, tiny.ids(80)], 12, stop_ids=[], return_exceptions=True)
    assert [fits.token_ids] == expected(PROMPTS[:1]) and "shrank to 84 slots" in str(too_long)
    assert engine.kv_tokens == 84
