"""Which devices `ops_for` refuses, and what it says, with each card's properties mocked."""

import sys
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch

from latentfuse_kernels import ops_for

CUDA = torch.device("cuda", 1)


@pytest.fixture
def install(monkeypatch):
    """`install(name, major, minor)` puts that card at cuda:1, and returns Triton's driver, which works."""
    triton = pytest.importorskip("triton")
    pytest.importorskip("latentfuse_kernels.gpu")

    def install_card(name, major, minor, hip=None):
        sizes = {"multi_processor_count": 40, "shared_memory_per_block_optin": 101_376}
        card, driver = SimpleNamespace(name=name, major=major, minor=minor, **sizes), Mock()
        monkeypatch.setattr(torch.cuda, "get_device_properties", {CUDA: card}.__getitem__)
        monkeypatch.setattr(torch.cuda, "device", nullcontext)
        monkeypatch.setattr(torch.version, "hip", hip)
        monkeypatch.setattr(torch, "ones", Mock())
        monkeypatch.setattr(triton.runtime, "driver", SimpleNamespace(active=driver))
        return driver

    return install_card


@pytest.mark.parametrize(("major", "minor"), [(8, 0), (8, 6), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_a_card_from_sm_80_on_gets_the_kernels(install, major, minor):
    install("NVIDIA", major, minor)
    ops = ops_for(CUDA, batch_invariant=True)
    assert (ops.name, ops.batch_invariant, ops.target.capability) == ("triton", True, 10 * major + minor)


@pytest.mark.parametrize(
    ("card", "cause"),
    [
        (("Tesla T4", 7, 5), "sm_75.*bfloat16 need sm_80"),
        (("Tesla V100-SXM2-32GB", 7, 0), "sm_70.*sm_80"),
        (("AMD Instinct MI300X", 9, 4, "6.4"), "ROCm"),
        (("AMD Instinct MI250X", 9, 0, "6.4"), "ROCm"),  # the same numbers as an H100
    ],
)
def test_an_old_or_foreign_card_is_refused(install, card, cause):
    install(*card)
    with pytest.raises(ValueError, match=f"{card[0]}.*{cause}.*--device cpu"):
        ops_for(CUDA)


@pytest.mark.parametrize("batch_invariant", [False, True])
@pytest.mark.parametrize("name", ["mps", "xpu:0", "meta"])
def test_another_kind_of_device_is_refused(name, batch_invariant):
    with pytest.raises(ValueError, match=f"{name}.*NVIDIA.*--device cpu"):
        ops_for(torch.device(name), batch_invariant)


@pytest.mark.parametrize("missing", ["triton", "triton.language.extra.cuda"])
def test_a_missing_or_old_triton_is_named(install, monkeypatch, missing):
    install("NVIDIA A10G", 8, 6)
    for name in [name for name in sys.modules if name.startswith("latentfuse_kernels.gpu")]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setitem(sys.modules, missing, None)
    with pytest.raises(ValueError, match=r"A10G.*Triton 3\.6.*--device cpu"):
        ops_for(CUDA)


def test_a_machine_with_no_c_compiler_is_refused(install):
    install("NVIDIA L4", 8, 9).get_current_target.side_effect = RuntimeError("Failed to find C compiler.")
    with pytest.raises(ValueError, match=r"L4.*C compiler.*--device cpu"):
        ops_for(CUDA)


def test_a_torch_built_for_older_cards_is_refused(install):
    install("NVIDIA GeForce RTX 5090", 12, 0)
    torch.ones.side_effect = RuntimeError("CUDA error: no kernel image is available\nFor debugging consider")
    with pytest.raises(ValueError, match=r"RTX 5090.*no kernel image is available\).*--device cpu"):
        ops_for(CUDA)


def test_a_full_card_is_not_taken_for_an_unsupported_one(install):
    install("NVIDIA H100", 9, 0)
    torch.ones.side_effect = torch.OutOfMemoryError("CUDA out of memory")
    with pytest.raises(torch.OutOfMemoryError):
        ops_for(CUDA)
