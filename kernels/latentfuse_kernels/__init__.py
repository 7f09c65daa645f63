"""Tensors in, tensors out: the operations of a decoder step, on each kind of device."""

import torch

from latentfuse_kernels.reference import Ops


def ops_for(device: torch.device, batch_invariant: bool = False) -> Ops:
    """The fastest implementation of `Ops` on `device`. Raises ValueError for a device on which they cannot run."""
    if device.type == "cpu":
        from latentfuse_kernels.cpu import CpuOps

        return CpuOps()
    if device.type != "cuda":
        raise _refusal(str(device), "the kernels are for CPUs and NVIDIA GPUs only")

    card = torch.cuda.get_device_properties(device)
    name = f"{card.name} ({device})"
    if torch.version.hip:
        raise _refusal(name, "it is driven by ROCm, and the kernels are for CPUs and NVIDIA GPUs only")
    if card.major < 8:
        raise _refusal(name, f"it is sm_{card.major}{card.minor}, and the kernels and bfloat16 need sm_80 or newer")
    try:
        from latentfuse_kernels.gpu import GpuOps
    except ImportError as error:
        raise _refusal(name, f"the kernels need Triton 3.6 or newer ({error})", "Install it, or use") from error
    try:
        _try_out(device)
    except Exception as error:  # Triton raises many kinds, AssertionError among them
        if "out of memory" in str(error):  # the card is full, which may pass
            raise
        cause = str(error).strip().partition("\n")[0].rstrip(".") or type(error).__name__
        raise _refusal(name, f"torch or Triton cannot start a kernel on it ({cause})", "Repair that, or use") from error
    return GpuOps(device, batch_invariant)


def _try_out(device: torch.device) -> None:
    """Fails if torch was built without code for this card, or if Triton finds no C compiler or driver library."""
    import triton

    torch.ones(1, device=device)
    with torch.cuda.device(device):
        triton.runtime.driver.active.get_current_target()


def _refusal(name: str, cause: str, way_out: str = "Use") -> ValueError:
    return ValueError(f'latentfuse cannot run on {name}: {cause}. {way_out} --device cpu (device="cpu" in Python)')
