"""Whatever stops the engine from being set up, the model is left working. Its weights can be saved and loaded."""

import copy

import pytest
import tiny
import torch
from safetensors.torch import load_model, save_model
from twins import assert_agree, assert_same, ids, model, twins

from latentfuse import accelerate
from latentfuse.runtime.execute.runner import Runner
from latentfuse_kernels import ops_for


def outputs(model):
    return model(ids(12)).logits, model.generate(ids(12), max_new_tokens=4)


def failing(error, function=None, after=0):
    """It passes `after` calls on to `function`, and then raises."""

    def fail(*args, **kwargs):
        fail.calls += 1
        if fail.calls > after:
            raise error
        return function(*args, **kwargs)

    fail.calls = 0
    return fail


@pytest.mark.parametrize("error", [ValueError("sm_75 is too old"), ImportError("no triton"), RuntimeError("no driver")])
def test_a_device_that_the_kernels_refuse(error, monkeypatch):
    monkeypatch.setattr("latentfuse.acceleration.session.ops_for", refuse := failing(error))
    plain, fast = model(), model()
    addresses = [it.data_ptr() for it in fast.parameters()]
    assert_agree((plain, accelerate(fast)), outputs, fallback=str(error), tolerance=1e-6)
    assert [it.data_ptr() for it in fast.parameters()] == addresses and refuse.calls == 1


@pytest.mark.parametrize("after", [0, 5, 15])  # with none, some and all of the weights laid out
def test_too_little_memory_for_the_engine(after, monkeypatch):
    kind = type(ops_for(torch.device(tiny.DEVICE)))
    monkeypatch.setattr(kind, "allocate", allocate := failing(torch.OutOfMemoryError("full"), kind.allocate, after))
    pair = twins()
    assert_agree(pair, outputs, fallback="OutOfMemoryError: full", tolerance=1e-6)
    assert allocate.calls == after + 1
    monkeypatch.undo()
    assert_agree((pair[0], accelerate(pair[1])), outputs)


def test_a_model_that_is_partly_on_another_device():
    fast = model()
    fast.model.rotary_emb.to("meta")
    assert accelerate(fast).acceleration._session is None


def test_a_pool_that_cannot_grow_still_serves_short_calls(monkeypatch):
    monkeypatch.setattr("latentfuse.acceleration.session.FIRST_POSITIONS", 32)
    pair = twins()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "__init__", failing(MemoryError()))
        assert_agree(pair, lambda it: it(ids(50)), fallback="MemoryError")
    assert_agree(pair, outputs)


def test_too_little_memory_for_a_step(monkeypatch):
    pair = twins()
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", failing(torch.OutOfMemoryError("full")))
        assert_agree(pair, outputs, fallback="out of memory", tolerance=1e-6)
    assert_agree(pair, outputs)


SHARERS = {"accelerate": accelerate, "undo": lambda it: accelerate(it).acceleration.undo(), "Engine": tiny.engine}


@pytest.mark.parametrize("family", ["qwen2", "qwen3"])  # with biases; with a tied head
@pytest.mark.parametrize("sharer", SHARERS)
def test_saving_and_loading(sharer, family, tmp_path):
    shared, other, path = model(family), model(family, seed=1), tmp_path / "weights"
    user = SHARERS[sharer](shared)
    expected = outputs(shared)
    save_model(shared, path)
    load_model(other, path)
    assert_same(outputs(other), expected)
    shared.save_pretrained(tmp_path)
    torch.save(shared.state_dict(), path)
    (loaded := model(family, seed=1)).load_state_dict(torch.load(path))
    for each in (type(shared).from_pretrained(tmp_path), loaded, copy.deepcopy(shared)):
        assert_same(outputs(each.to(tiny.DEVICE)), expected)

    for seed in (2, 3):
        other = model(family, seed=seed)
        save_model(other, path)
        load_model(shared, path) if seed == 2 else shared.load_state_dict(other.state_dict())
        assert_same(outputs(shared), outputs(other))
        if sharer == "Engine":
            assert user.generate([tiny.ids(9)], 5)[0].token_ids == tiny.greedy(other, tiny.ids(9), 5)
