"""The methods' feedback rules as a GPU runs them: captured, padded, read late, and through the Triton kernels."""

import pytest
import tiny
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from latentfuse import Question
from latentfuse.methods import LatentMAS, SoftThinking, SwiReasoning
from latentfuse_kernels.cpu import CpuOps

QUESTIONS = [Question(f"{n}?", instruction="", max_new_tokens=12 - n) for n in range(3)]
SWITCHING = SwiReasoning(window=2, switches=1)
METHODS = [SWITCHING, SoftThinking(steps=5, cold_steps=2, cold_entropy=4.0), LatentMAS(2, realign=True)]


def answers(method, **options):
    engine = tiny.engine(device="cpu", tokenizer=tiny.thinking_tokenizer(), speculate=False, **options)
    return engine, lambda: [(it.token_ids, it.trace) for it in engine.solve(QUESTIONS, method)]


class Capturable(TorchDispatchMode):
    """Refuses what a CUDA graph cannot hold: reading a value, a shape that depends on values, or an upload."""

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        assert not {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & set(op.tags) or (
            op is torch.ops.aten.index.Tensor and arguments[1][0].dtype != torch.bool
        ), op
        assert op is not torch.ops.aten.lift_fresh.default, op
        return op(*arguments, **named or {})


class LikeGraphs(CpuOps):
    """Rows are padded, and a captured rule writes its results to the same memory each time."""

    captures = 0

    def bucket(self, rows, outputs):
        return (-(-rows // 4) * 4,) * 2

    def capture_apart(self, work):
        self.captures += 1
        with Capturable():
            results = work()
        return lambda: tuple(kept.copy_(new) for kept, new in zip(results, work(), strict=True))


@pytest.mark.parametrize("method", METHODS, ids=lambda it: type(it).__name__)
def test_captured_and_read_late(method, monkeypatch):
    expected, ops = answers(method)[1](), LikeGraphs()
    monkeypatch.setattr("latentfuse.model.checkpoint.ops_for", lambda *_: ops)
    engine, solve = answers(method)
    engine.scheduler.read_late = True
    assert solve() == expected
    assert ops.captures == (3 if method is SWITCHING else 1)  # its rule depends on the token cap


@pytest.mark.parametrize("at", [2, 5])
def test_a_step_that_runs_out_of_memory_loses_no_state(at, monkeypatch):
    expected, (engine, solve), calls = answers(SWITCHING)[1](), answers(SWITCHING), iter(range(999))
    engine.scheduler.read_late, softmax = True, engine.checkpoint.ops.softmax

    def failing(*arguments):
        if next(calls) == 3 * at + 2:  # the other two questions have had their answers for this step
            raise torch.OutOfMemoryError
        return softmax(*arguments)

    monkeypatch.setattr(engine.checkpoint.ops, "softmax", failing)
    assert solve() == expected and next(calls) > 3 * at + 3


@pytest.mark.skipif(tiny.DEVICE == "cuda", reason="the other tests run the kernels themselves")
@pytest.mark.parametrize("method", METHODS, ids=lambda it: type(it).__name__)
def test_through_tritons_interpreter(method, monkeypatch):
    """The rule alone runs on the GPU's ops, since a whole prompt would take the interpreter minutes."""
    gpu = pytest.importorskip("latentfuse_kernels.gpu")
    expected, (engine, solve) = answers(method)[1](), answers(method)
    ops = gpu.GpuOps(torch.device("cpu"), True, gpu.Target(80, 2, 1 << 17))
    engine.scheduler._feedback._inputs().ops = ops
    assert solve() == expected
