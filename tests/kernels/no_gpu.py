"""Ways to run the GPU's code with no GPU: the cards' figures, and stand-ins for launches, cuBLAS and FlashAttention."""

import json
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
from torch.utils._python_dispatch import TorchDispatchMode

# By compute capability: multiprocessors, and the bytes of shared memory that one program can have.
CARDS = {
    80: (108, 166_912),  # A100
    86: (84, 101_376),  # RTX A6000, A40
    89: (128, 101_376),  # RTX 4090
    90: (132, 232_448),  # H100
    100: (148, 232_448),  # B200
    120: (170, 101_376),  # RTX 5090
}
SHAPES = json.loads((Path(__file__).parents[2] / "bench" / "shapes.json").read_text())


def gpu_ops(capability, device, batch_invariant):
    from latentfuse_kernels.gpu import GpuOps, Target

    return GpuOps(torch.device(device), batch_invariant, Target(capability, *CARDS[capability]))


def interpreted_target(capability):
    """The card without PDL, which the interpreter lacks. It has few multiprocessors, so that small shapes fill it."""
    from latentfuse_kernels.gpu import Target

    class WithoutOverlap(Target):
        overlap = property(lambda _: {"PDL": False, "launch_pdl": False})

    return WithoutOverlap(capability, 4, CARDS[capability][1])


def launches_to(receive):
    """While it is open, `receive(kernel, grid, arguments, named)` is called in place of each Triton launch.

    The process must not use Triton's interpreter.
    """

    def run(kernel, *arguments, grid, warmup, **named):
        receive(kernel, grid, arguments, named)

    return patch("triton.runtime.jit.JITFunction.run", run)


class CudaLibraries(TorchDispatchMode):
    """Computes, from their documented meaning, the two library calls that torch has only for CUDA."""

    def __torch_dispatch__(self, op, types, arguments=(), named=None):
        if op is torch.ops.aten.mm.dtype:
            a, b, dtype = arguments
            assert a.dtype == b.dtype != dtype == torch.float32, "cuBLAS widens only the result"
            return a.float() @ b.float()
        if op.namespace == "torch_attn":
            return _varlen_attention(**by_name(op, arguments, named)), torch.empty(0), torch.empty(0)
        return op(*arguments, **named or {})


def by_name(op, arguments, named):
    return dict(zip((it.name for it in op._schema.arguments), arguments, strict=False)) | (named or {})


def _varlen_attention(query, key, value, cu_seq_q, cu_seq_k, max_q, max_k, scale, window_size, **more):
    # cuDNN, which torch prefers where it can, would start the causal diagonal at the first key.
    assert more.get("backend") != torch.nn.attention.SDPBackend.CUDNN_ATTENTION.value
    assert (cu_seq_q.tolist(), cu_seq_k.tolist()) == ([0, len(query)], [0, len(key)])
    assert cu_seq_q.dtype == cu_seq_k.dtype == torch.int32 and max_q >= len(query) and max_k >= len(key)
    return flash_attention(query, key, value, scale, window_size)


def flash_attention(query, key, value, scale, window_size):
    """One sequence. A window is counted from the diagonal that ends at the last query and key; -1 means no bound."""
    assert query.dtype == key.dtype == value.dtype and query.itemsize == 2
    assert query.shape[2] % 8 == 0 and query.shape[2] <= 256 and all(t.stride(2) == 1 for t in (query, key, value))
    k, v = (t.double().repeat_interleave(query.shape[1] // key.shape[1], 1) for t in (key, value))
    ahead = torch.arange(len(key)) - torch.arange(len(key) - len(query), len(key))[:, None]
    left, right = (len(key) if size < 0 else size for size in window_size)
    scores = torch.einsum("qhd,khd->hqk", query.double(), k) * (scale or query.shape[2] ** -0.5)
    shares = scores.masked_fill((ahead < -left) | (ahead > right), -torch.inf).softmax(-1)
    return torch.einsum("hqk,khd->qhd", shares, v).to(query.dtype)


@contextmanager
def as_on_cuda(libraries=None):
    """Makes CPU tensors say that they are a GPU's, so that code takes its GPU branches."""
    with (
        patch.object(torch.Tensor, "is_cuda", True),
        patch.object(torch.Tensor, "is_cpu", False),
        patch("torch.cuda.device_of", lambda _: torch.cuda.device(-1)),
        patch("torch.cuda.get_device_capability", lambda _=None: (9, 0)),  # torch chooses an attention kernel by it
        libraries or CudaLibraries(),
    ):
        yield
