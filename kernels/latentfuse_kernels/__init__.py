"""Tensors in, tensors out: the operations of a decoder step, on each kind of device."""

import torch

from latentfuse_kernels.reference import Ops


def ops_for(device: torch.device, batch_invariant: bool = False) -> Ops:
    """The fastest implementation of `Ops` on `device`."""
    if device.type == "cuda":
        from latentfuse_kernels.gpu import GpuOps

        return GpuOps(device, batch_invariant)
    if device.type == "cpu":
        from latentfuse_kernels.cpu import CpuOps

        return CpuOps()
    if batch_invariant:
        raise ValueError(f"batch_invariant=True needs a cpu or cuda device, not {device.type}")
    return Ops()
